#include "gpu/registration.h"
#include "base/timing.h"
#include "gpu/rank.h"
#include "mem/registration_cache.h"
#include "mem/shared.h"
#include <sys/mman.h>

/* The kernel has a view for each window, and then for each rank's slots. */
enum { SLOTS = (GPU_MAX_WINDOWS - MAX_WINDOWS) / GPU_MAX_RANKS };

/* Memory that the ranks share. A registration is known by its owner's serial number. */
struct announcements {
    _Atomic uint64_t news; /* counts changes to any rank's `offered` */
    struct announcer {
        _Alignas(CACHE_LINE) _Atomic bool importing;
        _Atomic uint64_t offered[SLOTS], bytes[SLOTS];
        _Atomic uint64_t mapped[GPU_MAX_RANKS][SLOTS]; /* by owner */
    } ranks[GPU_MAX_RANKS];
};

struct own_registration {
    _Atomic uint64_t allocation; /* its id, or 0 once it is deregistered */
    char *base;
    _Atomic int users;
    _Atomic uint64_t serial;    /* 0 if the slot is free */
    _Atomic uint64_t last_call; /* that may use it; UINT64_MAX while it is registered */
};

struct registrations {
    struct announcements *shared;
    pthread_mutex_t lock; /* gpu_deregister does not wait for it, since its holder may be waiting for a peer */
    uint64_t serials;
    _Atomic uint64_t seen; /* the news that this rank has caught up with */
    _Atomic int ending;    /* slots that are deregistered, and not yet free */
    void *stream;
    struct registration_cache cache;
    struct own_registration own[SLOTS];
};

static int view_of(int owner, int slot)
{
    return MAX_WINDOWS + owner * SLOTS + slot;
}

ncclResult_t registrations_open(struct gpu_rank *rank)
{
    if (!rank->peers.direct || rank->reach == REACH_ALL || !rank->windows)
        return ncclSuccess;
    struct registrations *table = rank->registrations = calloc(1, sizeof *table);
    if (!table)
        return fail_errno("cannot allocate a table of registrations");
    pthread_mutex_init(&table->lock, NULL);
    TRY(shared_memory_map(rank->team, "tutti-registrations", sizeof *table->shared, (void **)&table->shared, NULL));
    if (windows_mapper(rank->team))
        return cache_open(&table->cache, (struct mapper){&gpu_virtual_memory, &rank->gpu}, rank->team, SLOTS);
    registrations_close(rank);
    return ncclSuccess;
}

void registrations_close(struct gpu_rank *rank)
{
    struct registrations *table = rank->registrations;
    if (!table)
        return;
    cache_close(&table->cache);
    runtime_stream_destroy(&rank->gpu, table->stream);
    if (table->shared)
        munmap(table->shared, sizeof *table->shared);
    free(table);
    rank->registrations = NULL;
}

/* The view is written now, not in stream order: a kernel that this rank has already enqueued may come to need it. */
static ncclResult_t import(struct gpu_rank *rank, int owner, int slot)
{
    struct registrations *table = rank->registrations;
    int me = rank->team->rank;
    struct announcer *mine = &table->shared->ranks[me], *theirs = &table->shared->ranks[owner];
    /* Either the owner sees that this rank is importing, and keeps its offer, or this rank sees that it has ended. */
    mine->importing = true;
    uint64_t serial = theirs->offered[slot];
    ncclResult_t result = cache_fill(&table->cache, owner, slot, serial, theirs->bytes[slot]);
    mine->importing = false;
    if (result != ncclSuccess || !serial)
        return result;

    struct window_view view = {owner == me ? table->own[slot].base
                                           : cache_at(&table->cache, owner, slot)->mapping.address};
    if (!table->stream)
        TRY(runtime_stream_create(&rank->gpu, &table->stream));
    TRY(runtime_copy(&rank->gpu, &rank_arena(rank, me)->windows[view_of(owner, slot)], &view, sizeof view,
                     table->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, table->stream));
    mine->mapped[owner][slot] = serial;
    return ncclSuccess;
}

static bool anyone_importing(const struct gpu_rank *rank)
{
    for (int peer = 0; peer < rank->team->nranks; peer++)
        if (rank->registrations->shared->ranks[peer].importing)
            return true;
    return false;
}

/* A peer that asked a departed rank for a handle would fail the team. */
void registrations_retract(struct gpu_rank *rank)
{
    struct registrations *table = rank->registrations;
    if (!table || !table->serials || rank->team->failure)
        return;
    for (int slot = 0; slot < SLOTS; slot++)
        table->shared->ranks[rank->team->rank].offered[slot] = 0;
    table->shared->news++;
    for (uint64_t since = now_ns(); anyone_importing(rank) && now_ns() - since < REPLY_TIME;)
        usleep(100);
}

/* Once the owner's call has ended, no peer is using its buffers. */
static void free_ended(struct gpu_rank *rank)
{
    struct registrations *table = rank->registrations;
    struct team *team = rank->team;
    team_tick(team);
    for (int slot = 0; slot < SLOTS && !team->failure; slot++) {
        struct own_registration *own = &table->own[slot];
        if (!own->serial || team->recorder->completed < own->last_call)
            continue;
        if (atomic_exchange(&table->shared->ranks[team->rank].offered[slot], 0))
            table->shared->news++;
        if (anyone_importing(rank))
            continue;
        cache_withdraw(&table->cache, own->serial);
        own->serial = 0;
        table->ending--;
    }
}

/* What cannot be mapped is never acknowledged, and so its owner goes on staging it. */
static void follow_news(struct gpu_rank *rank)
{
    struct registrations *table = rank->registrations;
    GPU_VISIT(&rank->gpu);
    uint64_t news = table->shared->news;
    for (int owner = 0; owner < rank->team->nranks && visit.result == ncclSuccess; owner++) {
        for (int slot = 0; slot < SLOTS; slot++) {
            if (table->shared->ranks[owner].offered[slot] == cache_at(&table->cache, owner, slot)->id)
                continue;
            cache_fill(&table->cache, owner, slot, 0, 0); /* first, so that no owner waits for the unmapping */
            import(rank, owner, slot);
        }
    }
    table->seen = news;
}

void registrations_update(struct gpu_rank *rank)
{
    struct registrations *table = rank->registrations;
    if (!table || (table->seen == table->shared->news && !table->ending))
        return;
    LOCK_GUARD(&table->lock);
    if (table->ending)
        free_ended(rank);
    if (table->seen != table->shared->news)
        follow_news(rank);
}

static int slot_of(const struct registrations *table, const struct allocation *allocation)
{
    for (int slot = 0; slot < SLOTS; slot++)
        if (table->own[slot].allocation == allocation->id)
            return slot;
    return -1;
}

int registrations_find(const struct gpu_rank *rank, const void *address, size_t bytes, size_t *offset)
{
    const struct registrations *table = rank->registrations;
    struct allocation found;
    int slot = table && table->seen && allocation_find(address, bytes, &found) ? slot_of(table, &found) : -1;
    if (slot < 0)
        return -1;
    for (int peer = 0; peer < rank->team->nranks; peer++)
        if (table->shared->ranks[peer].mapped[rank->team->rank][slot] != table->own[slot].serial)
            return -1;
    *offset = (const char *)address - found.base;
    return view_of(rank->team->rank, slot);
}

static ncclResult_t announce(struct gpu_rank *rank, const struct allocation *allocation, void **handle)
{
    struct registrations *table = rank->registrations;
    int slot = slot_of(table, allocation);
    if (slot >= 0) {
        table->own[slot].users++;
        *handle = &table->own[slot];
        return ncclSuccess;
    }
    if (table->ending)
        free_ended(rank);
    for (slot = 0; slot < SLOTS && table->own[slot].serial;)
        slot++;
    if (slot == SLOTS)
        return ncclSuccess;

    struct memory_extent extent;
    TRY(cache_offer(&table->cache, ++table->serials, allocation->base, &extent));
    struct own_registration *own = *handle = &table->own[slot];
    own->base = allocation->base;
    own->users = 1;
    own->last_call = UINT64_MAX;
    own->serial = table->serials;
    own->allocation = allocation->id;
    struct announcer *mine = &table->shared->ranks[rank->team->rank];
    mine->bytes[slot] = extent.bytes;
    mine->offered[slot] = own->serial;
    table->shared->news++;
    return ncclSuccess;
}

ncclResult_t gpu_register(struct gpu_rank *rank, void *buffer, size_t bytes, void **handle)
{
    struct allocation found;
    *handle = NULL;
    if (!rank->registrations || !allocation_find(buffer, bytes, &found) || found.device != rank->gpu.kind)
        return ncclSuccess;
    LOCK_GUARD(&rank->registrations->lock);
    return announce(rank, &found, handle);
}

bool gpu_deregister(struct gpu_rank *rank, void *handle)
{
    struct registrations *table = rank->registrations;
    struct own_registration *own = NULL;
    for (int slot = 0; table && slot < SLOTS; slot++)
        own = handle == &table->own[slot] && table->own[slot].users > 0 ? handle : own;
    if (!own || --own->users > 0)
        return own != NULL;
    /* First, so that any call that still finds the registration is among those counted here. */
    own->allocation = 0;
    own->last_call = rank->team->recorder->issued;
    table->ending++;
    if (pthread_mutex_trylock(&table->lock) == 0) {
        free_ended(rank);
        pthread_mutex_unlock(&table->lock);
    }
    return true;
}
