/* To register a window, the ranks describe their buffers, each maps all of its host's, and they compare outcomes.
 *
 * An application may deregister a window while its calls wait for a dead peer, so that never waits: a thread, the
 * reaper, unmaps each window when the last rank is done with it. */
#include "mem/window.h"
#include "base/log.h"
#include "base/timing.h"
#include "mem/allocation.h"
#include "mem/flat_map.h"
#include "mem/shared.h"
#include <sys/mman.h>

#define WINDOW_KEY(serial) ((uint64_t)'W' << 48 | (serial))

struct window_slot {
    struct window window;
    enum { SLOT_FREE, SLOT_JOINING, SLOT_LIVE, SLOT_RETIRED, SLOT_RELEASED } state;
    uint64_t serial; /* counts registrations, from 1 */
    struct flat_map *map;
    uint64_t last_call, last_one_sided; /* that may use a retired window */
};

struct windows {
    struct window_mapper *mapper;
    struct flat_space space;
    struct signals signals;
    /* Shared, after the signals. By local rank and slot: the last window that the rank needs no more. */
    _Atomic uint64_t (*released)[MAX_WINDOWS];
    uint64_t registrations;
    _Atomic uint64_t first_made_at; /* the calls issued by then */

    /* What window_holding reads: the live windows' ranges, by slot. */
    _Atomic int slots_used;
    struct window_range {
        _Atomic uintptr_t base;
        _Atomic size_t bytes;
    } ranges[MAX_WINDOWS];

    pthread_mutex_t lock; /* guards the rest but `next`, and is never held while a window is mapped or unmapped */
    pthread_cond_t changed;
    struct team *team; /* NULL once closed */
    int holds;
    bool has_reaper; /* from the first registration */
    pthread_t reaper;
    struct window_slot slots[MAX_WINDOWS];

    struct windows *next; /* among the process's */
};

static pthread_mutex_t list_lock = PTHREAD_MUTEX_INITIALIZER;
static struct windows *list;

static void forget_parents_windows(void)
{
    pthread_mutex_init(&list_lock, NULL);
    list = NULL;
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_windows);
}

static size_t shared_bytes(const struct windows *windows)
{
    return windows->signals.bytes + windows->signals.nlocal * sizeof *windows->released;
}

/* A proxy would not survive the destructors of UCX, of a plug-in or of a GPU's driver. */
static void leave_links(void)
{
    LOCK_GUARD(&list_lock);
    for (const struct windows *windows = list; windows; windows = windows->next)
        rma_leave_links(windows->signals.rma);
}

static void leave_links_at_exit(void)
{
    atexit(leave_links);
}

static ncclResult_t start_proxy(struct team *team)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, leave_links_at_exit);
    return rma_start(team->windows->signals.rma);
}

ncclResult_t windows_serve_queues(struct team *team, struct rma_queues *queues)
{
    return start_proxy(team) ?: rma_add_queues(team->windows->signals.rma, queues);
}

ncclResult_t windows_open(struct team *team, struct window_mapper *mapper, struct rma_copier *copier)
{
    struct windows *windows = calloc(1, sizeof *windows);
    struct rma *rma = windows ? rma_create(team, copier) : NULL;
    if (!rma) {
        free(windows);
        if (mapper && mapper->close)
            mapper->close(mapper);
        return fail_errno("cannot allocate a rank's windows");
    }
    windows->mapper = mapper;
    windows->space =
        (struct flat_space){mapper ? *mapper->memory : (struct mapper){0}, team->nlocal, PTHREAD_MUTEX_INITIALIZER};
    windows->space.apart = mapper && mapper->apart;
    windows->signals =
        (struct signals){NULL, signals_bytes(team), team->nranks, team->nlocal, team->local_rank, .rma = rma};
    windows->first_made_at = UINT64_MAX;
    pthread_mutex_init(&windows->lock, NULL);
    pthread_cond_init(&windows->changed, NULL);
    windows->team = team;
    windows->holds = 1;
    pthread_mutex_lock(&list_lock);
    windows->next = list;
    list = team->windows = windows;
    pthread_mutex_unlock(&list_lock);
    if (team->settings.shm_disable)
        return ncclSuccess;
    TRY(shared_memory_map(team, "tutti-windows", shared_bytes(windows), (void **)&windows->signals.memory, NULL));
    windows->released = (void *)(windows->signals.memory + windows->signals.bytes);
    signals_expose(&windows->signals, team);
    team_on_one_sided_link(team, start_proxy);
    return ncclSuccess;
}

/* Unmaps whatever a slot has mapped, and frees it. Called without the lock. */
static void clear_slot(struct windows *windows, struct window_slot *slot)
{
    rma_conceal(windows->signals.rma, &slot->window.region);
    flat_map_close(&windows->space, slot->map);
    free(slot->window.sizes);
    LOCK_GUARD(&windows->lock);
    *slot = (struct window_slot){.state = SLOT_FREE};
}

static void destroy(struct windows *windows)
{
    for (int slot = 0; slot < windows->slots_used; slot++)
        clear_slot(windows, &windows->slots[slot]);
    rma_destroy(windows->signals.rma);
    if (windows->mapper && windows->mapper->close)
        windows->mapper->close(windows->mapper);
    if (windows->signals.memory)
        munmap(windows->signals.memory, shared_bytes(windows));
    free(windows);
}

static bool peers_have_released(const struct windows *windows, const struct window_slot *slot)
{
    const struct team *team = windows->team;
    for (int peer = 0; peer < team->nlocal; peer++)
        if (windows->released[peer][slot->window.slot] < slot->serial &&
            recorder_at(team->recorders, team->nranks, peer)->state != RANK_LEFT)
            return false;
    return true;
}

/* A retired window that no rank of the host needs any more, or NULL. Counts those that are still needed. */
static struct window_slot *find_unneeded(struct windows *windows, int *needed)
{
    bool ticked = false;
    for (struct window_slot *slot = windows->slots; slot < windows->slots + windows->slots_used; slot++) {
        if (slot->state == SLOT_RETIRED && !ticked) {
            team_tick(windows->team);
            ticked = true;
        }
        if (slot->state == SLOT_RETIRED && windows->team->recorder->completed >= slot->last_call &&
            signals_done(&windows->signals) >= slot->last_one_sided) {
            windows->released[windows->team->local_rank][slot->window.slot] = slot->serial;
            slot->state = SLOT_RELEASED;
        }
        if (slot->state == SLOT_RELEASED && peers_have_released(windows, slot))
            return slot;
        *needed += slot->state >= SLOT_RETIRED;
    }
    return NULL;
}

static void *reap(void *argument)
{
    struct windows *windows = argument;
    uint64_t pause = MILLISECOND;
    pthread_mutex_lock(&windows->lock);
    while (windows->holds) {
        int needed = 0;
        struct window_slot *slot = windows->team && !windows->team->failure ? find_unneeded(windows, &needed) : NULL;
        if (slot) {
            pthread_mutex_unlock(&windows->lock);
            rma_flush(windows->signals.rma); /* a kernel that has ended may have posted a put from it */
            clear_slot(windows, slot);
            pthread_mutex_lock(&windows->lock);
        } else if (needed) {
            bool woken = condition_wait_for(&windows->changed, &windows->lock, pause);
            pause = woken ? MILLISECOND : MIN(2 * pause, SECOND);
        } else {
            pthread_cond_wait(&windows->changed, &windows->lock);
            pause = MILLISECOND;
        }
    }
    pthread_mutex_unlock(&windows->lock);
    destroy(windows);
    return NULL;
}

struct windows *windows_hold(const struct team *team)
{
    struct windows *windows = team->windows;
    if (windows) {
        pthread_mutex_lock(&windows->lock);
        windows->holds++;
        pthread_mutex_unlock(&windows->lock);
    }
    return windows;
}

void windows_release(struct windows *windows)
{
    if (!windows)
        return;
    pthread_mutex_lock(&windows->lock);
    bool mine_to_destroy = --windows->holds == 0 && !windows->has_reaper;
    pthread_cond_signal(&windows->changed);
    pthread_mutex_unlock(&windows->lock);
    if (mine_to_destroy)
        destroy(windows);
}

void windows_close(struct team *team)
{
    struct windows *windows = team->windows;
    if (!windows)
        return;
    pthread_mutex_lock(&list_lock);
    struct windows **link = &list;
    while (*link && *link != windows)
        link = &(*link)->next;
    if (*link)
        *link = windows->next;
    pthread_mutex_unlock(&list_lock);
    team_on_one_sided_link(team, NULL);
    rma_stop(windows->signals.rma);
    for (int slot = 0; slot < windows->slots_used; slot++)
        windows_deregister(team, window_at(team, slot));

    pthread_mutex_lock(&windows->lock);
    windows->team = NULL;
    bool has_reaper = windows->has_reaper, held = windows->holds > 1;
    pthread_t reaper = windows->reaper;
    pthread_mutex_unlock(&windows->lock);
    team->windows = NULL;
    windows_release(windows);
    if (has_reaper)
        thread_join_within(reaper, held ? 0 : SETTLE_TIME);
}

struct window_mapper *windows_mapper(const struct team *team)
{
    return team->windows->mapper;
}

void windows_deregister(struct team *team, const struct window *window)
{
    if (!window)
        return;
    struct windows *windows = team->windows;
    LOCK_GUARD(&windows->lock);
    struct window_slot *slot = &windows->slots[window->slot];
    if (slot->state == SLOT_LIVE) {
        /* First, so that any call that still finds the window is among those counted here. */
        windows->ranges[window->slot].bytes = 0;
        slot->last_call = team->recorder->issued;
        slot->last_one_sided = windows->signals.issued;
        slot->state = SLOT_RETIRED;
        allocation_register(window->base, 1, -1);
        pthread_cond_signal(&windows->changed);
    }
}

/* Other memory may since have been given its address, while the peers still map the old. */
static bool was_freed(const struct window *window)
{
    struct allocation found;
    return window->allocation && (!allocation_find(window->base, 1, &found) || found.id != window->allocation);
}

const struct window *window_holding(const struct team *team, const void *address, size_t bytes)
{
    const struct windows *windows = team->windows;
    for (int slot = 0, used = windows ? windows->slots_used : 0; slot < used; slot++) {
        size_t size = windows->ranges[slot].bytes, offset = (uintptr_t)address - windows->ranges[slot].base;
        if (offset < size && bytes <= size - offset && !was_freed(&windows->slots[slot].window))
            return &windows->slots[slot].window;
    }
    return NULL;
}

bool windows_made_before(const struct team *team, uint64_t index)
{
    return team->windows && team->windows->first_made_at < index;
}

const struct window *window_at(const struct team *team, int slot)
{
    const struct windows *windows = team->windows;
    return slot < windows->slots_used && windows->ranges[slot].bytes ? &windows->slots[slot].window : NULL;
}

const struct window *window_with_handle(const struct windows *windows, ncclWindow_t handle)
{
    for (int slot = 0; slot < windows->slots_used; slot++)
        if (windows->ranges[slot].bytes && windows->slots[slot].window.handle == handle)
            return &windows->slots[slot].window;
    return NULL;
}

const struct window *window_find(ncclWindow_t handle, struct team **team)
{
    const struct window *window = NULL;
    LOCK_GUARD(&list_lock);
    for (const struct windows *windows = list; windows && !window; windows = windows->next)
        if ((window = window_with_handle(windows, handle)))
            *team = windows->team;
    return window;
}

struct signals *windows_signals(struct windows *windows)
{
    return &windows->signals;
}

static ncclResult_t find_target(const struct windows *windows, struct one_sided *call)
{
    const struct window *window = window_with_handle(windows, call->window);
    if (!window)
        return fail(ncclInvalidArgument, "ncclPutSignal: %p is not a window of this communicator",
                    (void *)call->window);
    size_t size = window->sizes[call->peer];
    if (call->offset > size || call->bytes > size - call->offset)
        return fail(ncclInvalidArgument,
                    "ncclPutSignal: %zu bytes at offset %zu do not fit the %zu of rank %d's window", call->bytes,
                    call->offset, size, call->peer);
    int local_rank = local_rank_of(windows->team, call->peer);
    call->to = local_rank < 0 ? NULL : window->flat + local_rank * window->stride + call->offset;
    call->descriptor.toWindow = window->region.key;
    return ncclSuccess;
}

ncclResult_t one_sided_begin(struct windows *windows, struct one_sided *call, bool counted)
{
    LOCK_GUARD(&windows->lock);
    ncclResult_t result = call->window ? find_target(windows, call) : ncclSuccess;
    if (result == ncclSuccess)
        signals_begin(&windows->signals, windows->team, call, counted);
    return result;
}

bool windows_watch_signals(struct windows *windows, struct signal_watch *watch)
{
    LOCK_GUARD(&windows->lock);
    if (windows->team)
        signals_watch(&windows->signals, windows->team, watch);
    return windows->team && !windows->team->failure;
}

/* What each rank tells the others of a registration, before it maps the window and again afterwards. */
struct proposal {
    ncclResult_t result;
    int can_map;
    size_t bytes;
    struct memory_extent extent;
    uint8_t slots_taken[MAX_WINDOWS / 8];
};

struct registration {
    struct team *team;
    struct window window;
    struct proposal mine, *proposals; /* by rank */
    struct memory_extent *extents;    /* by local rank */
    struct window_slot *slot;
    bool exported, all_can_map;
    union memory_handle handle;
};

static ncclResult_t propose(struct windows *windows, struct registration *registration)
{
    struct proposal *mine = &registration->mine;
    struct mapper memory = windows->space.mapper;
    void *buffer = registration->window.base;
    if ((uintptr_t)buffer % NCCL_WIN_REQUIRED_ALIGNMENT)
        return fail(ncclInvalidArgument, "A window must start at a multiple of %d bytes, and %p is not one",
                    NCCL_WIN_REQUIRED_ALIGNMENT, buffer);
    pthread_mutex_lock(&windows->lock);
    ncclResult_t started =
        windows->has_reaper ? ncclSuccess : thread_start(&windows->reaper, "tutti-windows", reap, windows);
    windows->has_reaper = started == ncclSuccess;
    for (int slot = 0; slot < windows->slots_used; slot++)
        mine->slots_taken[slot / 8] |= (windows->slots[slot].state != SLOT_FREE) << slot % 8;
    pthread_mutex_unlock(&windows->lock);
    TRY(started);
    TRY(memory.methods->export(memory.context, buffer, mine->bytes, &registration->handle, &mine->extent));
    registration->exported = true;
    return memory_offer(memory, registration->team, WINDOW_KEY(windows->registrations), &registration->handle);
}

/* Tells every rank this one's proposal and result. If all can map, it fails when any rank has. */
static ncclResult_t agree(struct registration *registration, ncclResult_t result)
{
    struct team *team = registration->team;
    char text[ERROR_TEXT_BYTES], who[RANK_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", result == ncclSuccess ? "" : error_text());
    registration->mine.result = result;
    TRY(bootstrap_allgather(team, &registration->mine, registration->proposals, sizeof(struct proposal)));
    for (int rank = 0; rank < team->nranks; rank++)
        registration->all_can_map &=
            registration->proposals[rank].can_map && team->members[rank].device == team->device;
    if (!registration->all_can_map) {
        log_warn("The ranks cannot map each other's memory, so the window is NULL. %s", text);
        return ncclSuccess;
    }
    if (result != ncclSuccess)
        return fail(result, "%s", text);
    for (int rank = 0; rank < team->nranks; rank++)
        if (registration->proposals[rank].result != ncclSuccess)
            return fail(ncclRemoteError, "%s could not register its part of the window",
                        team_describe(team, rank, who));
    return ncclSuccess;
}

static ncclResult_t take_slot(struct windows *windows, struct registration *registration)
{
    for (int number = 0; number < MAX_WINDOWS; number++) {
        bool taken = false;
        for (int rank = 0; rank < registration->team->nranks && !taken; rank++)
            taken = registration->proposals[rank].slots_taken[number / 8] >> number % 8 & 1;
        if (taken)
            continue;
        struct window_slot *slot = registration->slot = &windows->slots[number];
        registration->window.slot = number;
        registration->window.handle = (ncclWindow_t)slot;
        pthread_mutex_lock(&windows->lock);
        *slot = (struct window_slot){registration->window, SLOT_JOINING, windows->registrations};
        windows->slots_used = MAX(windows->slots_used, number + 1);
        pthread_mutex_unlock(&windows->lock);
        return ncclSuccess;
    }
    return fail(ncclInvalidUsage, "A communicator has at most %d windows. Deregister some, on every rank", MAX_WINDOWS);
}

static ncclResult_t map_window(struct windows *windows, struct registration *registration)
{
    struct team *team = registration->team;
    struct window_slot *slot = registration->slot;
    slot->window.sizes = TRY_ALLOC(calloc(team->nranks, sizeof *slot->window.sizes), "a window");
    for (int rank = 0; rank < team->nranks; rank++)
        slot->window.sizes[rank] = registration->proposals[rank].bytes;
    for (int peer = 0; peer < team->nlocal; peer++)
        registration->extents[peer] = registration->proposals[team->local_ranks[peer]].extent;
    TRY(flat_map_open(&windows->space, team, WINDOW_KEY(slot->serial), &registration->handle, registration->extents,
                      &slot->map));
    slot->window.flat = slot->map->flat;
    slot->window.stride = slot->map->stride;
    /* By this mapping, which outlasts an application's early ncclMemFree. */
    slot->window.region = (struct rma_region){
        rma_key(RMA_WINDOW, slot->serial), slot->map->flat + team->local_rank * slot->map->stride, slot->window.bytes};
    rma_expose(windows->signals.rma, &slot->window.region);
    return windows->mapper->publish ? windows->mapper->publish(windows->mapper, team, &slot->window) : ncclSuccess;
}

static ncclResult_t join(struct windows *windows, struct registration *registration, const struct window **joined)
{
    registration->mine.can_map = windows->mapper && windows->signals.memory;
    TRY(agree(registration, registration->mine.can_map ? propose(windows, registration) : ncclSuccess));
    if (!registration->all_can_map)
        return ncclSuccess;
    TRY(take_slot(windows, registration));
    ncclResult_t result = map_window(windows, registration);
    registration->mine.can_map = result != ncclUnhandledCudaError; /* GPUs that cannot reach each other */
    /* No rank uses the window before all have it. */
    TRY(agree(registration, result));
    if (!registration->all_can_map)
        return ncclSuccess;

    const struct window *window = *joined = &registration->slot->window;
    allocation_register(window->base, window->bytes, 1);
    LOCK_GUARD(&windows->lock);
    registration->slot->state = SLOT_LIVE;
    windows->first_made_at = MIN(windows->first_made_at, registration->team->recorder->issued);
    windows->ranges[window->slot].base = (uintptr_t)window->base;
    windows->ranges[window->slot].bytes = window->bytes;
    return ncclSuccess;
}

ncclResult_t windows_register(struct team *team, void *buffer, size_t bytes, int flags, const struct window **window)
{
    struct windows *windows = team->windows;
    struct allocation found;
    struct registration registration = {
        .team = team,
        .window = {.base = buffer, bytes, .flags = flags, allocation_find(buffer, 1, &found) ? found.id : 0},
        .mine.bytes = bytes,
        .proposals = calloc(team->nranks, sizeof(struct proposal)),
        .extents = calloc(team->nlocal, sizeof(struct memory_extent)),
        .all_can_map = true};
    *window = NULL;
    windows->registrations++;
    ncclResult_t result =
        registration.proposals && registration.extents
            ? join(windows, &registration, window)
            : team_fail(team, ncclSystemError, "Out of host memory for a window of %d ranks", team->nranks);
    if (registration.exported) {
        memory_withdraw(team, WINDOW_KEY(windows->registrations));
        memory_handle_close(windows->space.mapper, &registration.handle);
    }
    if (registration.slot && !*window)
        clear_slot(windows, registration.slot);
    free(registration.proposals);
    free(registration.extents);
    return result;
}
