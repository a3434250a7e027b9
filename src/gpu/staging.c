/* Ranks that spin make do with the staging that they start with.
 * For ranks that take turns each round costs a switch of the GPU, so they add staging in sizes that are a factor of
 * four apart. Which one a call uses follows from its size alone, so the ranks agree without a message. */
#include "base/log.h"
#include "base/overlap.h"
#include "gpu/rank.h"
#include <stdlib.h>

struct growth {
    struct growth *next;
    struct region region;
    void *own;     /* memory for this rank alone, of which the region only gives the size */
    bool captured; /* a graph may use it */
};

static size_t transfer_slice(const struct gpu_rank *rank, const struct fifo_end *fifo, size_t bytes)
{
    return slice_for(bytes, MIN(BLOCK_BYTES, (size_t)FIFO_SLOTS * fifo->slot_bytes), rank->fifos.blocks);
}

/* Sizes that fall by a factor, from the largest. */
struct sizes {
    size_t largest, factor;
};

/* The smallest size that holds `wanted`, else the largest. */
static size_t size_to_use(const struct gpu_rank *rank, size_t wanted, size_t initial, struct sizes sizes)
{
    size_t chosen = initial;
    for (size_t size = sizes.largest; wanted > initial; size /= sizes.factor) {
        size -= size % rank->granularity;
        if (size <= initial || (size < wanted && chosen != initial))
            break;
        chosen = size;
    }
    return chosen;
}

static size_t owned_bytes(const struct gpu_rank *rank, const struct growth *growth)
{
    return growth->own || region_has_owner(&growth->region, rank->blank.rank) ? growth->region.part_bytes : 0;
}

static void count_growths(struct gpu_rank *rank)
{
    size_t all = 0, suspendable = 0;
    for (const struct growth *growth = rank->grown.list; growth; growth = growth->next) {
        all += owned_bytes(rank, growth);
        suspendable += growth->captured ? 0 : owned_bytes(rank, growth);
    }
    rank->grown.bytes = all;
    rank->grown.suspendable_bytes = suspendable;
}

static ncclResult_t grow(struct gpu_rank *rank, struct region wanted, struct growth **grown)
{
    struct growth *growth = malloc(sizeof *growth);
    if (!growth)
        return fail_errno("cannot allocate a record of staging");
    *growth = (struct growth){rank->grown.list, wanted};
    *grown = rank->grown.list = growth;
    TRY(wanted.nowners ? region_open(&growth->region, rank->team, &rank->gpu)
                       : gpu_memory_alloc(&rank->gpu, wanted.part_bytes, &growth->own));
    if (owned_bytes(rank, growth))
        log_info(LOG_ALLOC, "rank %d: %zu MiB more of GPU staging", rank->team->rank, wanted.part_bytes / MIB);
    return ncclSuccess;
}

static ncclResult_t use_growth(struct gpu_rank *rank, struct region wanted, bool attach, struct staging *staging)
{
    struct growth *growth = rank->grown.list;
    while (growth && growth->region.key != wanted.key)
        growth = growth->next;
    GPU_VISIT(&rank->gpu);
    TRY(visit.result);
    if (!growth)
        TRY(grow(rank, wanted, &growth));
    if (attach)
        TRY(region_attach(&growth->region, rank->team, &rank->gpu));
    growth->captured |= rank->share.capture.graph != NULL;
    count_growths(rank);
    *staging = (struct staging){growth->own ?: growth->region.base, wanted.part_bytes, wanted.part_bytes};
    return ncclSuccess;
}

/* `staging` starts as what the home has. */
static ncclResult_t grow_if_needed(struct gpu_rank *rank, size_t wanted, struct sizes sizes, struct region region,
                                   bool attach, struct staging *staging)
{
    if (rank->path != GPU_PATH_TIME_SLICED || rank->home.scattered)
        return ncclSuccess;
    region.part_bytes = size_to_use(rank, wanted, staging->bytes, sizes);
    region.key = hash_mix(hash_mix(hash_mix(rank->identity, rank->grown.shrinks), region.part_bytes), region.key) >> 1;
    return region.part_bytes == staging->bytes ? ncclSuccess : use_growth(rank, region, attach, staging);
}

/* Half of what may grow is for collectives, and half for sends. With all smaller sizes, this one fits its half. */
static size_t largest_growth(const struct gpu_rank *rank)
{
    size_t limit = rank->team->settings.gpu_staging;
    return (limit - MIN(limit, rank->staging_bytes / 4 * 11)) / 8 * 3;
}

ncclResult_t staging_for_collective(struct gpu_rank *rank, const struct call *call, bool attach,
                                    struct staging *staging)
{
    int nranks = rank->blank.nranks;
    *staging = (struct staging){rank->blank.staging, rank->home.stride, rank->staging_bytes};
    return grow_if_needed(rank, call_bytes(call) * staged_pieces(call->kind, nranks),
                          (struct sizes){largest_growth(rank), 4}, (struct region){.nowners = nranks}, attach, staging);
}

ncclResult_t staging_for_transfer(struct gpu_rank *rank, const struct call *call, enum lane lane, bool attach,
                                  struct p2p_work *transfer)
{
    struct fifo_end *fifo = &transfer->fifo;
    int nranks = rank->team->nranks, self = rank->team->rank;
    TRY(fifo_connect(rank, call->peer, lane, call->kind == CALL_SEND, fifo));
    transfer->slice = transfer_slice(rank, fifo, call_bytes(call));
    if (call->peer == self || call_bytes(call) <= RUN_AHEAD_BYTES)
        return ncclSuccess;

    int sender = fifo->sends ? self : call->peer, receiver = fifo->sends ? call->peer : self;
    size_t slots = (size_t)rank->fifos.blocks * FIFO_SLOTS;
    /* A pair's two lanes take every other size. */
    struct sizes sizes = {largest_growth(rank) / (nranks - 1) / (lane == LANE_ALL_TO_ALL ? 4 : 1), 16};
    struct region region = {
        .first_owner = sender, .nowners = 1, .key = LANES * ((uint64_t)sender * nranks + receiver) + lane};
    struct staging staging = {fifo->slots, 0, slots * fifo->slot_bytes};
    TRY(grow_if_needed(rank, transfer->slice * rank->fifos.blocks, sizes, region, attach, &staging));
    transfer->needs_receipt = staging.base != fifo->slots;
    fifo->slots = staging.base;
    fifo->slot_bytes = MIN(staging.bytes / rank->fifos.blocks, GIB) / GRAIN * GRAIN / FIFO_SLOTS;
    return ncclSuccess;
}

ncclResult_t staging_copy_overwritten(struct gpu_rank *rank, void *stream)
{
    struct call *calls = rank->share.calls, *end = rank->share.end;
    size_t room;
    TRY(overlaps_mark(calls, end - calls, &room));
    if (!room)
        return ncclSuccess;
    /* Earlier calls may still use a smaller one, so it stays. Doubling bounds their sum. */
    struct region wanted = {.part_bytes = 2 * MIB};
    while (wanted.part_bytes < room)
        wanted.part_bytes *= 2;
    for (const struct growth *growth = rank->grown.list; growth; growth = growth->next)
        if (growth->own)
            wanted.part_bytes = MAX(wanted.part_bytes, growth->region.part_bytes);
    wanted.key = wanted.part_bytes;
    struct staging staging;
    ncclResult_t result = use_growth(rank, wanted, false, &staging);
    if (result != ncclSuccess)
        return fail(result, "a group overwrites %zu bytes of its own inputs, and there is no room to copy them: %s",
                    room, error_text());
    for (struct call *call = calls; call < end; staging.base += overlap_room(call++)) {
        if (!call->is_overwritten)
            continue;
        TRY(runtime_copy(&rank->gpu, staging.base, *overlap_input(call), call_bytes(call), stream));
        *overlap_input(call) = staging.base;
    }
    return ncclSuccess;
}

void staging_withdraw(const struct gpu_rank *rank)
{
    for (const struct growth *growth = rank->grown.list; growth; growth = growth->next)
        region_withdraw(&growth->region, rank->team);
}

void staging_shrink(struct gpu_rank *rank, bool all)
{
    for (struct growth **place = &rank->grown.list, *growth; (growth = *place);) {
        if (growth->captured && !all) {
            place = &growth->next;
            continue;
        }
        *place = growth->next;
        if (rank->team)
            region_withdraw(&growth->region, rank->team);
        region_close(&growth->region, &rank->gpu);
        gpu_memory_free(growth->own);
        free(growth);
    }
    /* A peer that has yet to shrink must not hand out its old part for a new region. */
    rank->grown.shrinks++;
    count_growths(rank);
}
