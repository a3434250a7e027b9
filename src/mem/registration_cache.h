/* The registration cache: peers' allocations that a rank keeps mapped from one call to the next.
 *
 * Each rank has the same number of slots. An owner chooses the slot for an allocation, and an id that is never 0 and
 * never names another. How peers learn of these is up to the engine. The caller keeps threads apart. */
#pragma once

#include "mem/handle.h"

struct cache_entry {
    uint64_t id;            /* 0 if the slot is empty */
    struct mapping mapping; /* of nothing for this rank's own, or if the import failed */
};

struct registration_cache {
    struct mapper mapper;
    struct team *team;
    int nranks, slots;
    struct cache_entry *entries; /* NULL until opened */
};

ncclResult_t cache_open(struct registration_cache *cache, struct mapper mapper, struct team *team, int slots);
/* It does not need the team. */
void cache_close(struct registration_cache *cache);

/* Lets peers import the allocation that holds `buffer`, until it is withdrawn. */
ncclResult_t cache_offer(const struct registration_cache *cache, uint64_t id, void *buffer,
                         struct memory_extent *extent);
void cache_withdraw(const struct registration_cache *cache, uint64_t id);
/* Unless the slot has that id already, unmaps what it holds, and imports what the id names. */
ncclResult_t cache_fill(struct registration_cache *cache, int owner, int slot, uint64_t id, size_t bytes);

static inline struct cache_entry *cache_at(const struct registration_cache *cache, int owner, int slot)
{
    return &cache->entries[owner * cache->slots + slot];
}
