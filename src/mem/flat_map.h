/* A buffer of each of a host's ranks, mapped side by side: local rank r's is at flat + r * stride. */
#pragma once

#include "mem/handle.h"

struct flat_map {
    char *flat;
    size_t stride; /* a multiple of 4 GiB. Maps share reservations, since each would otherwise take that much a rank */
    struct flat_map *next;
    char *reservation;
    size_t start, span;        /* within each stride */
    struct mapping mappings[]; /* by local rank */
};

struct flat_space {
    struct mapper mapper;
    int nlocal;
    pthread_mutex_t lock;  /* never held while memory is mapped or unmapped */
    struct flat_map *maps; /* those of a reservation together, by their starts */
    bool apart;            /* each map takes a reservation of its own */
};

/* Maps this rank's handle, and those that its peers offer under `key`. `extents` is by local rank.
 * If it sets *map, that needs closing, even after a failure. */
ncclResult_t flat_map_open(struct flat_space *space, struct team *team, uint64_t key, const union memory_handle *own,
                           const struct memory_extent *extents, struct flat_map **map);
/* Takes NULL. */
void flat_map_close(struct flat_space *space, struct flat_map *map);
