#include "host/zero_copy.h"
#include "host/rank.h"
#include "mem/allocation.h"
#include "mem/registration_cache.h"
#include "mem/shared.h"
#include "mem/window.h"

/* Peers keep this many of a rank's allocations mapped for each side, so one buffer never displaces the other. */
enum { SLOTS_EACH = 128, STEP_BYTES = 1024 * 1024 };
enum side { SEND, RECV, SIDES };

struct buffer_descriptor {
    uint64_t id[SIDES]; /* of the allocation; 0 if the buffer is not offered */
    size_t offset[SIDES];
    uint16_t slot[SIDES]; /* in the registration cache */
    const char *address;  /* of the input, if CMA may read it */
};
_Static_assert(sizeof(struct buffer_descriptor) <= CELL_BYTES, "a descriptor shares a cache line with its cell's flag");

/* A barrier follows each phase that reads. */
enum phase {
    PHASE_DESCRIPTORS,
    PHASE_READ,
    PHASE_READ_BARRIER,
    PHASE_SHARES,
    PHASE_SHARES_BARRIER,
    PHASE_END,
    PHASE_STAGED
};

struct zero_copy {
    struct host_rank *rank;
    struct zero_copy_shared *shared;
    struct registration_cache cache; /* every rank's has the same ids, since all see the same descriptors */
    unsigned next_slot;
    struct autotune autotunes[2]; /* of all-to-all and all-gather; only rank 0 holds them */

    /* The call in progress. */
    const struct call *call;
    struct call sync; /* the all-gather of descriptors, or a barrier */
    enum phase phase;
    bool split; /* each rank reduces a share, and then fetches the others */
    bool by_cma;
    uint64_t timed_from_ns; /* for autotuning, or 0 */
    bool offered[SIDES];
    size_t at;
    struct buffer_descriptor mine, descriptors[];
};

ncclResult_t zero_copy_open(struct host_rank *rank, struct zero_copy_shared *shared, struct zero_copy **opened)
{
    struct zero_copy *zc = TRY_ALLOC(calloc(1, sizeof *zc + rank->team->nranks * sizeof(struct buffer_descriptor)),
                                     "descriptors for %d ranks", rank->team->nranks);
    zc->rank = rank;
    zc->shared = shared;
    *opened = zc;
    return ncclSuccess;
}

void zero_copy_close(struct zero_copy *zc)
{
    if (zc)
        cache_close(&zc->cache);
    free(zc);
}

void zero_copy_abandon(struct zero_copy *zc)
{
    if (zc)
        zc->shared->abandoned = true;
}

static bool find_buffer(const struct call *call, enum side side, struct allocation *found)
{
    const struct team *team = call->host->team;
    size_t bytes = call_bytes(call) + (kind_sends_blocks(call->kind) ? (team->nranks - 1) * call->stride : 0);
    return (side == SEND ? call_reads(call, team->rank) : call->kind == CALL_ALL_REDUCE) &&
           allocation_find_registered(side == SEND ? call->send : call->recv, bytes, found);
}

static ncclResult_t describe_buffer(struct zero_copy *zc, enum side side)
{
    const struct call *call = zc->call;
    struct buffer_descriptor *mine = &zc->mine;
    struct allocation found;
    if (!find_buffer(call, side, &found))
        return ncclSuccess;
    mine->id[side] = found.id;
    mine->offset[side] = (const char *)(side == SEND ? call->send : call->recv) - found.base;
    if (side == RECV && found.id == mine->id[SEND]) {
        mine->slot[RECV] = mine->slot[SEND];
        return ncclSuccess;
    }
    const struct cache_entry *own = cache_at(&zc->cache, zc->rank->team->rank, 0);
    for (int slot = side * SLOTS_EACH, end = slot + SLOTS_EACH; slot < end; slot++) {
        mine->slot[side] = slot;
        if (own[slot].id == found.id)
            return ncclSuccess;
    }
    mine->slot[side] = side * SLOTS_EACH + zc->next_slot++ % SLOTS_EACH;
    zc->offered[side] = true;
    return cache_offer(&zc->cache, found.id, found.base, &(struct memory_extent){0});
}

/* Where each rank stages as much as it fetches. With more ranks, one staged block of an all-gather serves many. */
static bool suits_cma(const struct zero_copy *zc, const struct call *call)
{
    return zc->rank->allows_cma && zc->rank->team->nranks == 2 && call_bytes(call) >= CMA_FROM_BYTES &&
           (call->kind == CALL_ALL_TO_ALL || call->kind == CALL_ALL_GATHER) && !zc->shared->cma_refused;
}

static struct autotune *autotune_of(struct zero_copy *zc)
{
    return &zc->autotunes[zc->call->kind == CALL_ALL_GATHER];
}

static bool must_be_staged(const struct call *call)
{
    return call->premultiplier.present || (call->kind == CALL_ALL_TO_ALL && call->send == call->recv);
}

static ncclResult_t write_descriptor(struct zero_copy *zc)
{
    const struct call *call = zc->call;
    zc->mine = (struct buffer_descriptor){0};
    if (!zc->cache.entries)
        TRY(cache_open(&zc->cache, host_memory_read_only, zc->rank->team, SIDES * SLOTS_EACH));
    if (must_be_staged(call))
        return ncclSuccess;
    if (suits_cma(zc, call) && (zc->rank->team->rank || rank_favours_cma(zc->rank, autotune_of(zc), call_bytes(call))))
        zc->mine.address = call->send;
    return describe_buffer(zc, SEND) ?: describe_buffer(zc, RECV);
}

/* The step's signature follows from the call's, so a rank that is in another call is noticed. It is not the same, since
 * a rank that made its window on the other side of this call posts data, not a descriptor. */
static void synchronize(struct zero_copy *zc, enum phase phase)
{
    const struct call *call = zc->call;
    size_t bytes = phase == PHASE_DESCRIPTORS ? sizeof(struct buffer_descriptor) : 0;
    zc->phase = phase;
    zc->sync = (struct call){.kind = bytes ? CALL_ALL_GATHER : CALL_BARRIER,
                             .type = ELEMENT_UINT8,
                             .count = bytes,
                             .stride = bytes,
                             .send = &zc->mine,
                             .recv = zc->descriptors,
                             .host = call->host,
                             .index = call->index,
                             .signature = ~call->signature};
    shm_collective_start(zc->rank, &zc->sync);
}

static bool worth_trying(const struct team *team, const struct call *call)
{
    /* Oversubscribed ranks pay dearly for a barrier, and save little of a copy that all of them read. */
    if (team->oversubscribed)
        return call_bytes(call) >= 8 * ZERO_COPY_FROM_BYTES && call->kind != CALL_BROADCAST &&
               call->kind != CALL_ALL_GATHER;
    /* One reader is slower than staging, in which all ranks share the work. */
    if (call->kind == CALL_REDUCE)
        return team->nranks == 2;
    /* Staging already reduces in its slots, so there is less to gain, and it takes a further barrier. */
    return call->kind != CALL_ALL_REDUCE || call_bytes(call) >= 4 * ZERO_COPY_FROM_BYTES;
}

/* A window is made by all ranks together. A rank that registers alone must name a step that no other has reached. */
static bool descriptors_agreed(const struct zero_copy *zc, const struct call *call)
{
    if (windows_made_before(zc->rank->team, call->index))
        return true;
    /* Relaxed: no rank gets a whole ring ahead of the writer before it has acquired the writer's next step. */
    uint64_t steps = zc->rank->shm.steps, from = atomic_load_explicit(&zc->shared->from_step, memory_order_relaxed);
    struct allocation found;
    if (!from && find_buffer(call, SEND, &found))
        atomic_compare_exchange_strong(&zc->shared->from_step, &(uint64_t){0}, steps + RING_CELLS + 1);
    return from && steps >= from;
}

bool zero_copy_start(struct zero_copy *zc, const struct call *call)
{
    struct team *team = zc->rank->team;
    if (!worth_trying(team, call) || !(descriptors_agreed(zc, call) || suits_cma(zc, call)))
        return false;
    zc->call = call;
    ncclResult_t result = write_descriptor(zc);
    if (result != ncclSuccess)
        team_fail(team, result, "%s", error_text());
    synchronize(zc, PHASE_DESCRIPTORS);
    return true;
}

static ncclResult_t import(struct zero_copy *zc, int peer, enum side side)
{
    const struct buffer_descriptor *descriptor = &zc->descriptors[peer];
    return descriptor->id[side] ? cache_fill(&zc->cache, peer, descriptor->slot[side], descriptor->id[side], 0)
                                : ncclSuccess;
}

static void withdraw_offers(struct zero_copy *zc)
{
    for (enum side side = 0; side < SIDES; side++) {
        if (zc->offered[side])
            cache_withdraw(&zc->cache, zc->mine.id[side]);
        zc->offered[side] = false;
    }
}

static void fall_back_to_staging(struct zero_copy *zc)
{
    withdraw_offers(zc);
    zc->phase = PHASE_STAGED;
    shm_collective_start(zc->rank, zc->call);
}

static ncclResult_t read_descriptors(struct zero_copy *zc)
{
    const struct call *call = zc->call;
    int nranks = zc->rank->team->nranks;
    const struct buffer_descriptor *descriptors = zc->descriptors;
    zc->split = call->kind == CALL_ALL_REDUCE;
    bool registered = true, addressed = true;
    for (int peer = 0; peer < nranks; peer++) {
        registered &=
            (!call_reads(call, peer) || descriptors[peer].id[SEND]) && (!zc->split || descriptors[peer].id[RECV]);
        addressed &= descriptors[peer].address != NULL;
    }
    /* Rank 1 gives its address whenever it can, and rank 0 chooses. */
    bool timed = !registered && zc->rank->team->rank == 0 && descriptors[1].address && !must_be_staged(call);
    zc->timed_from_ns = timed ? now_ns() : 0;
    if (!registered && !addressed) {
        fall_back_to_staging(zc);
        return ncclSuccess;
    }
    zc->by_cma = !registered;
    for (int peer = 0; registered && peer < nranks; peer++)
        TRY(import(zc, peer, SEND) ?: import(zc, peer, RECV));
    zc->phase = PHASE_READ;
    zc->at = 0;
    return ncclSuccess;
}

static const char *buffer_of(const struct zero_copy *zc, int peer, enum side side)
{
    const struct buffer_descriptor *descriptor = &zc->descriptors[peer];
    if (peer == zc->rank->team->rank)
        return side == SEND ? zc->call->send : zc->call->recv;
    return cache_at(&zc->cache, peer, descriptor->slot[side])->mapping.address + descriptor->offset[side];
}

static size_t share_bytes(const struct zero_copy *zc)
{
    size_t bytes = call_bytes(zc->call);
    return zc->split ? round_up(divide_up(bytes, zc->rank->team->nranks), CACHE_LINE) : bytes;
}

/* The current step's part of a block, or of the share that `owner` reduces. */
static size_t step_bytes(const struct zero_copy *zc, int owner, size_t *offset)
{
    size_t bytes = call_bytes(zc->call), share = share_bytes(zc);
    *offset = MIN((zc->split ? owner * share : 0) + zc->at, bytes);
    return MIN(MIN(share - zc->at, STEP_BYTES), bytes - *offset);
}

static void fetch(const struct zero_copy *zc, char *to, int peer, enum side side, size_t offset, size_t bytes)
{
    const struct host_rank *rank = zc->rank;
    if (zc->by_cma && peer != rank->team->rank) {
        if (!zc->shared->cma_refused &&
            !cma_read(&rank->cma_peers[peer], to, zc->descriptors[peer].address + offset, bytes))
            zc->shared->cma_refused = true;
        return;
    }
    const char *from = buffer_of(zc, peer, side) + offset;
    if (to != from && rank_bypasses_cache(zc->rank, zc->call))
        rank->kernels->copy_uncached(to, from, bytes);
    else if (to != from)
        memcpy(to, from, bytes);
}

static void read_inputs(const struct zero_copy *zc)
{
    const struct call *call = zc->call;
    int me = zc->rank->team->rank, nranks = zc->rank->team->nranks;
    size_t offset, bytes = step_bytes(zc, me, &offset);
    size_t from = offset + (kind_sends_blocks(call->kind) ? me * call->stride : 0);
    char *to = (char *)call->recv + offset;
    if (kind_reduces(call->kind)) {
        const void **sources = zc->rank->shm.sources;
        for (int peer = 0; peer < nranks; peer++)
            sources[peer] = buffer_of(zc, peer, SEND) + from;
        zc->rank->kernels->reduce((struct reduction){call->type, call->op, nranks}, sources, nranks, to, NULL,
                                  bytes / element_bytes(call->type),
                                  !zc->split && rank_bypasses_cache(zc->rank, zc->call));
        return;
    }
    /* Each rank starts at itself, so that they do not all read one cache at once. */
    for (int i = 0; i < nranks; i++) {
        int peer = (me + i) % nranks;
        if (call_reads(call, peer))
            fetch(zc, to + (kind_receives_blocks(call->kind) ? peer * call->stride : 0), peer, SEND, from, bytes);
    }
}

static void read_shares(const struct zero_copy *zc)
{
    int me = zc->rank->team->rank, nranks = zc->rank->team->nranks;
    for (int i = 1; i < nranks; i++) {
        int owner = (me + i) % nranks;
        size_t offset, bytes = step_bytes(zc, owner, &offset);
        fetch(zc, (char *)zc->call->recv + offset, owner, RECV, offset, bytes);
    }
}

static enum host_progress finish(struct zero_copy *zc)
{
    if (zc->timed_from_ns)
        autotune_record(autotune_of(zc), call_bytes(zc->call), now_ns() - zc->timed_from_ns);
    return PROGRESS_DONE;
}

enum host_progress zero_copy_advance(struct zero_copy *zc)
{
    struct team *team = zc->rank->team;
    enum phase phase = zc->phase;
    if (phase == PHASE_READ || phase == PHASE_SHARES) {
        bool writes = call_writes(zc->call, team->rank);
        if (writes)
            (phase == PHASE_READ ? read_inputs : read_shares)(zc);
        if (!writes || (zc->at += STEP_BYTES) >= share_bytes(zc))
            synchronize(zc, phase + 1);
        return PROGRESS_MOVED;
    }

    /* If a rank has taken its buffer back, what was read may be wrong, and the team's failure is on its way. The
     * barrier's release and acquire put all ranks' reads before this load. */
    if (phase == PHASE_END)
        return zc->shared->abandoned ? PROGRESS_STALLED : finish(zc);

    enum host_progress progress = shm_collective_advance(zc->rank);
    if (progress != PROGRESS_DONE)
        return progress;
    if (phase == PHASE_STAGED)
        return finish(zc);
    if (phase == PHASE_DESCRIPTORS) {
        ncclResult_t result = read_descriptors(zc);
        if (result != ncclSuccess) {
            team_fail(team, result, "%s", error_text());
            return PROGRESS_FAILED;
        }
    } else if (phase == PHASE_READ_BARRIER && zc->split) {
        zc->phase = PHASE_SHARES;
        zc->at = 0;
    } else if (zc->by_cma && zc->shared->cma_refused) {
        fall_back_to_staging(zc);
    } else {
        withdraw_offers(zc);
        zc->phase = PHASE_END;
    }
    return PROGRESS_MOVED;
}
