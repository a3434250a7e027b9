#include "mem/registration_cache.h"

#define CACHE_KEY(id) ((uint64_t)'R' << 48 | (id))

ncclResult_t cache_open(struct registration_cache *cache, struct mapper mapper, struct team *team, int slots)
{
    *cache = (struct registration_cache){mapper, team, team->nranks, slots,
                                         calloc((size_t)team->nranks * slots, sizeof *cache->entries)};
    return cache->entries ? ncclSuccess : fail_errno("cannot allocate a registration cache");
}

void cache_close(struct registration_cache *cache)
{
    for (int i = 0; cache->entries && i < cache->nranks * cache->slots; i++)
        memory_unmap(cache->mapper, &cache->entries[i].mapping);
    free(cache->entries);
}

ncclResult_t cache_offer(const struct registration_cache *cache, uint64_t id, void *buffer,
                         struct memory_extent *extent)
{
    union memory_handle handle;
    TRY(cache->mapper.methods->export(cache->mapper.context, buffer, 1, &handle, extent));
    ncclResult_t result = memory_offer(cache->mapper, cache->team, CACHE_KEY(id), &handle);
    memory_handle_close(cache->mapper, &handle);
    return result;
}

void cache_withdraw(const struct registration_cache *cache, uint64_t id)
{
    memory_withdraw(cache->team, CACHE_KEY(id));
}

ncclResult_t cache_fill(struct registration_cache *cache, int owner, int slot, uint64_t id, size_t bytes)
{
    struct cache_entry *entry = cache_at(cache, owner, slot);
    if (entry->id == id)
        return ncclSuccess;
    memory_unmap(cache->mapper, &entry->mapping);
    entry->id = id;
    if (!id || owner == cache->team->rank)
        return ncclSuccess;
    return memory_import(cache->mapper, cache->team, owner, CACHE_KEY(id), NULL, bytes, &entry->mapping);
}
