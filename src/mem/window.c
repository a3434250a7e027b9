/* The life of windows after registration. An application may deregister a window while its calls wait for a dead peer,
 * so nothing here waits: a thread, the reaper, unmaps each window when the last rank is done with it. */
#include "mem/allocation.h"
#include "mem/shared.h"
#include "mem/window_state.h"
#include <stdlib.h>
#include <sys/mman.h>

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

ncclResult_t windows_open(struct team *team, struct window_mapper *mapper)
{
    struct windows *windows = malloc(sizeof *windows);
    if (!windows) {
        if (mapper && mapper->close)
            mapper->close(mapper);
        return fail_errno("cannot allocate a rank's windows");
    }
    size_t signal_bytes = (size_t)team->nlocal * SIGNAL_CHANNELS * sizeof(struct signal);
    *windows = (struct windows){.nlocal = team->nlocal,
                                .local_rank = team->local_rank,
                                .mapper = mapper,
                                .first_made_at = UINT64_MAX,
                                .seat_bytes = round_up(sizeof(struct window_seat) + signal_bytes, 4 * KIB),
                                .lock = PTHREAD_MUTEX_INITIALIZER,
                                .changed = PTHREAD_COND_INITIALIZER,
                                .team = team,
                                .holds = 1};
    team->windows = windows;
    if (team->settings.shm_disable)
        return ncclSuccess;
    return shared_memory_map(team, "tutti-windows", team->nlocal * windows->seat_bytes, (void **)&windows->seats, NULL);
}

static void destroy(struct windows *windows)
{
    for (int slot = 0; slot < windows->slots_used; slot++)
        window_slot_clear(windows, &windows->slots[slot]);
    if (windows->mapper && windows->mapper->close)
        windows->mapper->close(windows->mapper);
    if (windows->seats)
        munmap(windows->seats, windows->nlocal * windows->seat_bytes);
    free(windows->slots);
    free(windows->ranges);
    free(windows);
}

static bool peers_have_released(const struct windows *windows, const struct window_slot *slot)
{
    const struct team *team = windows->team;
    for (int peer = 0; peer < team->nlocal; peer++)
        if (window_seat_of(windows, peer)->released[slot->window.slot] < slot->serial &&
            recorder_at(team->recorders, team->nranks, peer)->state != RANK_LEFT)
            return false;
    return true;
}

/* A retired window that no rank of the host needs any more, or NULL. Counts those that are still needed. */
static struct window_slot *find_unneeded(struct windows *windows, int *needed)
{
    struct window_seat *seat = window_seat_of(windows, windows->local_rank);
    bool ticked = false;
    for (struct window_slot *slot = windows->slots; slot < windows->slots + windows->slots_used; slot++) {
        if (slot->state == SLOT_RETIRED && !ticked) {
            team_tick(windows->team);
            ticked = true;
        }
        if (slot->state == SLOT_RETIRED && windows->team->recorder->completed >= slot->last_call &&
            seat->one_sided_done >= slot->last_one_sided) {
            seat->released[slot->window.slot] = slot->serial;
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
            window_slot_clear(windows, slot);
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

ncclResult_t windows_prepare(struct windows *windows)
{
    if (windows->slots)
        return ncclSuccess;
    pthread_mutex_lock(&windows->lock);
    windows->slots = calloc(MAX_WINDOWS, sizeof *windows->slots);
    windows->ranges = calloc(MAX_WINDOWS, sizeof *windows->ranges);
    ncclResult_t result = windows->slots && windows->ranges
                              ? thread_start(&windows->reaper, "tutti-windows", reap, windows)
                              : fail_errno("cannot allocate a table of windows");
    if (result != ncclSuccess) {
        free(windows->slots);
        free(windows->ranges);
        windows->slots = NULL;
        windows->ranges = NULL;
    }
    pthread_mutex_unlock(&windows->lock);
    TRY(result);

    pthread_mutex_lock(&list_lock);
    windows->next = list;
    list = windows;
    pthread_mutex_unlock(&list_lock);
    return ncclSuccess;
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
    bool mine_to_destroy = --windows->holds == 0 && !windows->slots;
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
    for (struct windows **link = &list; *link; link = &(*link)->next) {
        if (*link == windows) {
            *link = windows->next;
            break;
        }
    }
    pthread_mutex_unlock(&list_lock);
    for (int slot = 0; slot < windows->slots_used; slot++)
        windows_deregister(team, window_at(team, slot));

    pthread_mutex_lock(&windows->lock);
    windows->team = NULL;
    bool has_reaper = windows->slots, held = windows->holds > 1;
    pthread_t reaper = windows->reaper;
    pthread_mutex_unlock(&windows->lock);
    team->windows = NULL;
    windows_release(windows);
    if (has_reaper)
        thread_join_within(reaper, held ? 0 : 100 * MILLISECOND);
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
    pthread_mutex_lock(&windows->lock);
    struct window_slot *slot = &windows->slots[window->slot];
    if (slot->state == SLOT_LIVE) {
        /* First, so that any call that still finds the window is among those counted here. */
        windows->ranges[window->slot].bytes = 0;
        slot->last_call = team->recorder->issued;
        slot->last_one_sided = windows->one_sided_issued;
        slot->state = SLOT_RETIRED;
        if (windows->mapper->unshare)
            windows->mapper->unshare(window->base);
        pthread_cond_signal(&windows->changed);
    }
    pthread_mutex_unlock(&windows->lock);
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
    pthread_mutex_lock(&list_lock);
    for (const struct windows *windows = list; windows && !window; windows = windows->next)
        if ((window = window_with_handle(windows, handle)))
            *team = windows->team;
    pthread_mutex_unlock(&list_lock);
    return window;
}
