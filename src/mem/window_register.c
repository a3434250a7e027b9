/* Registers a window: the ranks describe their buffers, each maps all of its host's, and they compare outcomes. */
#include "base/log.h"
#include "mem/allocation.h"
#include "mem/window_state.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STRIDE_UNIT (4 * GIB)
#define WINDOW_KEY(serial) ((uint64_t)'W' << 48 | (serial))

struct proposal {
    ncclResult_t result;
    int can_map;
    size_t bytes;
    struct window_piece piece;
    uint8_t slots_taken[MAX_WINDOWS / 8];
};

struct registration {
    struct team *team;
    struct windows *windows;
    struct proposal mine, *proposals; /* by rank */
    struct window_slot *slot;
    bool shared;
    char text[ERROR_TEXT_BYTES]; /* of this rank's own failure */
};

static const struct window_piece *piece_of(const struct registration *registration, int local_rank)
{
    return &registration->proposals[registration->team->local_ranks[local_rank]].piece;
}

static bool region_has_room(const struct windows *windows, const struct window_region *region, size_t span,
                            size_t *start)
{
    *start = 0;
    for (bool moved = true; moved;) {
        moved = false;
        for (const struct window_slot *slot = windows->slots; slot < windows->slots + windows->slots_used; slot++) {
            if (slot->region == region && slot->start < *start + span && *start < slot->start + slot->span) {
                *start = slot->start + slot->span;
                moved = true;
            }
        }
    }
    return *start + span <= region->stride;
}

static ncclResult_t find_addresses(struct windows *windows, struct window_slot *slot, size_t span)
{
    pthread_mutex_lock(&windows->lock);
    slot->span = span;
    struct window_region *region = windows->regions;
    while (region && !region_has_room(windows, region, span, &slot->start))
        region = region->next;
    slot->region = region;
    pthread_mutex_unlock(&windows->lock);
    if (region)
        return ncclSuccess;

    if (!(region = malloc(sizeof *region)))
        return fail_errno("cannot allocate a window");
    region->stride = round_up(span, STRIDE_UNIT);
    ncclResult_t result =
        windows->mapper->reserve(windows->mapper, windows->nlocal * region->stride, (void **)&region->base);
    if (result != ncclSuccess) {
        free(region);
        return result;
    }
    pthread_mutex_lock(&windows->lock);
    region->next = windows->regions;
    windows->regions = slot->region = region;
    slot->start = 0;
    pthread_mutex_unlock(&windows->lock);
    return ncclSuccess;
}

/* Unlinks a region that no window uses. */
static bool region_dropped(struct windows *windows, const struct window_region *region)
{
    for (int slot = 0; slot < windows->slots_used; slot++)
        if (windows->slots[slot].region == region)
            return false;
    struct window_region **link = &windows->regions;
    while (*link != region)
        link = &(*link)->next;
    *link = region->next;
    return true;
}

void window_slot_clear(struct windows *windows, struct window_slot *slot)
{
    struct window_mapper *mapper = windows->mapper;
    for (int peer = 0; slot->mappings && peer < windows->nlocal; peer++)
        if (slot->mappings[peer].address)
            mapper->unmap(mapper, slot->mappings[peer].address, slot->mappings[peer].bytes);
    free(slot->mappings);
    free(slot->window.sizes);

    pthread_mutex_lock(&windows->lock);
    struct window_region *region = slot->region;
    *slot = (struct window_slot){.state = SLOT_FREE};
    bool dropped = region && region_dropped(windows, region);
    pthread_mutex_unlock(&windows->lock);
    if (dropped) {
        mapper->unreserve(mapper, region->base, windows->nlocal * region->stride);
        free(region);
    }
}

/* Whole allocations are mapped, each placed so that its buffer starts `lead` bytes into the slot's addresses. */
static ncclResult_t map_pieces(struct registration *registration)
{
    struct team *team = registration->team;
    struct windows *windows = registration->windows;
    struct window_slot *slot = registration->slot;
    slot->mappings = calloc(team->nlocal, sizeof *slot->mappings);
    slot->window.sizes = calloc(team->nlocal, sizeof *slot->window.sizes);
    if (!slot->mappings || !slot->window.sizes)
        return fail_errno("cannot allocate a window");
    size_t lead = 0, rest = 0;
    for (int peer = 0; peer < team->nlocal; peer++) {
        const struct window_piece *piece = piece_of(registration, peer);
        lead = MAX(lead, piece->offset);
        rest = MAX(rest, piece->bytes - piece->offset);
        slot->window.sizes[peer] = registration->proposals[team->local_ranks[peer]].bytes;
    }
    TRY(find_addresses(windows, slot, lead + rest));
    slot->window.flat = slot->region->base + slot->start + lead;
    slot->window.stride = slot->region->stride;

    for (int peer = 0; peer < team->nlocal; peer++) {
        const struct window_piece *piece = piece_of(registration, peer);
        char *address = slot->window.flat + peer * slot->window.stride - piece->offset;
        int descriptor = piece->descriptor;
        if (peer != team->local_rank)
            TRY(team_fetch_fd(team, team->local_ranks[peer], WINDOW_KEY(slot->serial), &descriptor));
        ncclResult_t result = windows->mapper->map(windows->mapper, address, piece->bytes, descriptor);
        if (peer != team->local_rank)
            close(descriptor);
        TRY(result);
        slot->mappings[peer] = (struct window_mapping){address, piece->bytes};
    }
    return windows->mapper->publish ? windows->mapper->publish(windows->mapper, team, &slot->window) : ncclSuccess;
}

static ncclResult_t propose(struct registration *registration, void *buffer)
{
    struct windows *windows = registration->windows;
    struct proposal *mine = &registration->mine;
    if ((uintptr_t)buffer % NCCL_WIN_REQUIRED_ALIGNMENT)
        return fail(ncclInvalidArgument, "A window must start at a multiple of %d bytes, and %p is not one",
                    NCCL_WIN_REQUIRED_ALIGNMENT, buffer);
    TRY(windows_prepare(windows));
    TRY(windows->mapper->share(windows->mapper, buffer, mine->bytes, &mine->piece));
    registration->shared = true;
    pthread_mutex_lock(&windows->lock);
    for (int slot = 0; slot < windows->slots_used; slot++)
        mine->slots_taken[slot / 8] |= (windows->slots[slot].state != SLOT_FREE) << slot % 8;
    pthread_mutex_unlock(&windows->lock);
    return team_offer_fd(registration->team, WINDOW_KEY(windows->registrations), mine->piece.descriptor);
}

/* Tells every rank this one's result, with the rest of its proposal. */
static ncclResult_t exchange(struct registration *registration, ncclResult_t result)
{
    registration->mine.result = result;
    if (result != ncclSuccess)
        snprintf(registration->text, sizeof registration->text, "%s", error_text());
    return bootstrap_allgather(registration->team, &registration->mine, registration->proposals,
                               sizeof(struct proposal));
}

static ncclResult_t first_failure(const struct registration *registration)
{
    char who[RANK_TEXT_BYTES];
    if (registration->mine.result != ncclSuccess)
        return fail(registration->mine.result, "%s", registration->text);
    for (int rank = 0; rank < registration->team->nranks; rank++)
        if (registration->proposals[rank].result != ncclSuccess)
            return fail(ncclRemoteError, "%s could not register its part of the window",
                        team_describe(registration->team, rank, who));
    return ncclSuccess;
}

static ncclResult_t check_offsets(const struct registration *registration)
{
    const struct team *team = registration->team;
    for (int peer = 1; peer < team->nlocal; peer++) {
        const struct window_piece *first = piece_of(registration, 0), *piece = piece_of(registration, peer);
        size_t granularity = MAX(first->granularity, piece->granularity);
        if ((piece->offset - first->offset) % granularity)
            return fail(ncclInvalidArgument,
                        "The window starts %zu bytes into its allocation on rank %d, and %zu on rank %d. These must "
                        "be equal, or differ by a multiple of %zu",
                        first->offset, team->local_ranks[0], piece->offset, team->local_ranks[peer], granularity);
    }
    return ncclSuccess;
}

static ncclResult_t take_slot(struct registration *registration, void *buffer, int flags)
{
    struct windows *windows = registration->windows;
    for (int number = 0; number < MAX_WINDOWS; number++) {
        bool taken = false;
        for (int rank = 0; rank < registration->team->nranks && !taken; rank++)
            taken = registration->proposals[rank].slots_taken[number / 8] >> number % 8 & 1;
        if (taken)
            continue;
        pthread_mutex_lock(&windows->lock);
        struct window_slot *slot = registration->slot = &windows->slots[number];
        slot->window = (struct window){.slot = number,
                                       .base = buffer,
                                       .bytes = registration->mine.bytes,
                                       .flags = flags,
                                       .handle = (ncclWindow_t)slot};
        struct allocation found;
        slot->window.allocation = allocation_find(buffer, 1, &found) ? found.id : 0;
        slot->state = SLOT_JOINING;
        slot->serial = windows->registrations;
        windows->slots_used = MAX(windows->slots_used, number + 1);
        pthread_mutex_unlock(&windows->lock);
        return ncclSuccess;
    }
    return fail(ncclInvalidUsage, "A communicator has at most %d windows. Deregister some, on every rank", MAX_WINDOWS);
}

static bool all_can_map(const struct registration *registration)
{
    const struct team *team = registration->team;
    for (int rank = 0; rank < team->nranks; rank++)
        if (!registration->proposals[rank].can_map || team->members[rank].device != team->device)
            return false;
    return true;
}

static ncclResult_t join(struct registration *registration, void *buffer, int flags, const struct window **window)
{
    struct windows *windows = registration->windows;
    registration->mine.can_map = windows->mapper && windows->seats;
    TRY(exchange(registration, registration->mine.can_map ? propose(registration, buffer) : ncclSuccess));
    if (all_can_map(registration)) {
        TRY(first_failure(registration));
        TRY(take_slot(registration, buffer, flags));
        ncclResult_t result = check_offsets(registration);
        if (result == ncclSuccess && (result = map_pieces(registration)) == ncclUnhandledCudaError) {
            /* GPUs that cannot reach each other. */
            registration->mine.can_map = false;
        }
        /* No rank uses the window before all have it. */
        TRY(exchange(registration, result));
    }
    if (!all_can_map(registration)) {
        log_warn("The ranks cannot map each other's memory, so the window is NULL. %s", registration->text);
        return ncclSuccess;
    }
    TRY(first_failure(registration));

    struct window_slot *slot = registration->slot;
    pthread_mutex_lock(&windows->lock);
    slot->state = SLOT_LIVE;
    windows->first_made_at = MIN(windows->first_made_at, registration->team->recorder->issued);
    windows->ranges[slot->window.slot].base = (uintptr_t)buffer;
    windows->ranges[slot->window.slot].bytes = slot->window.bytes;
    pthread_mutex_unlock(&windows->lock);
    *window = &slot->window;
    return ncclSuccess;
}

ncclResult_t windows_register(struct team *team, void *buffer, size_t bytes, int flags, const struct window **window)
{
    struct windows *windows = team->windows;
    struct registration registration = {team, windows, {.bytes = bytes}, calloc(team->nranks, sizeof(struct proposal))};
    *window = NULL;
    if (!registration.proposals)
        return team_fail(team, ncclSystemError, "Out of host memory for a window of %d ranks", team->nranks);
    windows->registrations++;
    ncclResult_t result = join(&registration, buffer, flags, window);

    if (registration.shared) {
        team_withdraw_fd(team, WINDOW_KEY(windows->registrations));
        close(registration.mine.piece.descriptor);
        if (!*window && windows->mapper->unshare)
            windows->mapper->unshare(buffer);
    }
    if (registration.slot && !*window)
        window_slot_clear(windows, registration.slot);
    free(registration.proposals);
    return result;
}
