#include "mem/flat_map.h"

static bool share_reservation(const struct flat_map *a, const struct flat_map *b)
{
    return a && b && a->reservation == b->reservation;
}

/* Puts the map in the first gap that holds it, before or after one of the others. */
static bool take_gap(struct flat_space *space, struct flat_map *map)
{
    for (struct flat_map **link = &space->maps, *before = NULL, *other; (other = *link);
         before = other, link = &other->next) {
        bool fits_before = !share_reservation(before, other) && map->span <= other->start;
        size_t start = fits_before ? 0 : other->start + other->span;
        if (fits_before ||
            start + map->span <= (share_reservation(other, other->next) ? other->next->start : other->stride)) {
            link = fits_before ? link : &other->next;
            *map = (struct flat_map){NULL, other->stride, *link, other->reservation, start, map->span};
            *link = map;
            return true;
        }
    }
    return false;
}

static ncclResult_t place(struct flat_space *space, struct flat_map *map)
{
    pthread_mutex_lock(&space->lock);
    bool placed = !space->apart && take_gap(space, map);
    pthread_mutex_unlock(&space->lock);
    if (placed)
        return ncclSuccess;
    map->stride = round_up(map->span, 4 * GIB);
    TRY(space->mapper.methods->reserve(space->mapper.context, space->nlocal * map->stride, (void **)&map->reservation));
    pthread_mutex_lock(&space->lock);
    map->next = space->maps;
    space->maps = map;
    pthread_mutex_unlock(&space->lock);
    return ncclSuccess;
}

/* Whole allocations are mapped, each placed so that its buffer starts `lead` bytes into the span. */
ncclResult_t flat_map_open(struct flat_space *space, struct team *team, uint64_t key, const union memory_handle *own,
                           const struct memory_extent *extents, struct flat_map **opened)
{
    size_t lead = 0, rest = 0;
    for (int peer = 0; peer < space->nlocal; peer++) {
        size_t granularity = MAX(extents[0].granularity, extents[peer].granularity);
        if ((extents[peer].offset - extents[0].offset) % granularity)
            return fail(ncclInvalidArgument,
                        "The window starts %zu bytes into its allocation on rank %d, and %zu on rank %d. These must "
                        "be equal, or differ by a multiple of %zu",
                        extents[0].offset, team->local_ranks[0], extents[peer].offset, team->local_ranks[peer],
                        granularity);
        lead = MAX(lead, extents[peer].offset);
        rest = MAX(rest, extents[peer].bytes - extents[peer].offset);
    }
    struct flat_map *map = TRY_ALLOC(calloc(1, sizeof *map + space->nlocal * sizeof *map->mappings), "a window");
    map->span = lead + rest;
    ncclResult_t result = place(space, map);
    if (result != ncclSuccess) {
        free(map);
        return result;
    }
    *opened = map;
    map->flat = map->reservation + map->start + lead;
    for (int peer = 0; peer < space->nlocal; peer++) {
        char *at = map->flat + peer * map->stride - extents[peer].offset;
        size_t bytes = extents[peer].bytes;
        if (peer == team->local_rank)
            TRY(space->mapper.methods->map(space->mapper.context, own, at, bytes, &map->mappings[peer]));
        else
            TRY(memory_import(space->mapper, team, team->local_ranks[peer], key, at, bytes, &map->mappings[peer]));
    }
    return ncclSuccess;
}

void flat_map_close(struct flat_space *space, struct flat_map *map)
{
    if (!map)
        return;
    for (int peer = 0; peer < space->nlocal; peer++)
        memory_unmap(space->mapper, &map->mappings[peer]);
    pthread_mutex_lock(&space->lock);
    struct flat_map **link = &space->maps, *before = NULL;
    for (; *link != map; link = &before->next)
        before = *link;
    *link = map->next;
    bool last = !share_reservation(before, map) && !share_reservation(map, map->next);
    pthread_mutex_unlock(&space->lock);
    if (last)
        space->mapper.methods->unreserve(space->mapper.context, map->reservation, space->nlocal * map->stride);
    free(map);
}
