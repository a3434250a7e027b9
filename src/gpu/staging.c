/* Ranks that spin make do with the staging that they start with.
 * For ranks that take turns each round costs a switch of the GPU, so they add staging in sizes that are a factor of
 * four apart. Which one a call uses follows from its size alone, so the ranks agree without a message. */
#include "base/log.h"
#include "gpu/rank.h"
#include <stdlib.h>

struct growth {
    struct growth *next;
    struct region region;
    bool captured; /* a graph may use it */
};

size_t transfer_slice(const struct gpu_rank *rank, size_t bytes)
{
    size_t first_slot = rank->staging_bytes / rank->blank.nranks / rank->max_blocks / GRAIN * GRAIN;
    return slice_for(bytes, MIN(BLOCK_BYTES, first_slot), rank->max_blocks);
}

/* The smallest size that holds `wanted`, else the largest. Together the sizes stay within `budget`. */
static size_t size_to_use(const struct gpu_rank *rank, size_t wanted, size_t initial, size_t budget)
{
    size_t chosen = initial;
    for (size_t size = budget / 4 * 3; wanted > initial; size /= 4) {
        size -= size % rank->granularity;
        if (size <= initial || (size < wanted && chosen != initial))
            break;
        chosen = size;
    }
    return chosen;
}

static size_t owned_bytes(const struct gpu_rank *rank, const struct growth *growth)
{
    return region_has_owner(&growth->region, rank->blank.rank) ? growth->region.part_bytes : 0;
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
    TRY(region_open(&growth->region, rank->team, &rank->gpu));
    if (owned_bytes(rank, growth))
        log_info(LOG_ALLOC, "rank %d: %zu MiB more of GPU staging", rank->team->rank, wanted.part_bytes / MIB);
    return ncclSuccess;
}

static ncclResult_t use_growth(struct gpu_rank *rank, struct region wanted, bool attach, struct staging *staging)
{
    struct growth *growth = rank->grown.list;
    while (growth && growth->region.key != wanted.key)
        growth = growth->next;
    struct visit visit;
    TRY(visit_begin(&rank->gpu, &visit));
    ncclResult_t result = growth ? ncclSuccess : grow(rank, wanted, &growth);
    if (result == ncclSuccess && attach)
        result = region_attach(&growth->region, rank->team, &rank->gpu);
    visit_end(&rank->gpu, visit);
    TRY(result);
    growth->captured |= rank->share.capture.graph != NULL;
    count_growths(rank);
    *staging = (struct staging){growth->region.base, wanted.part_bytes, wanted.part_bytes};
    return ncclSuccess;
}

ncclResult_t staging_for(struct gpu_rank *rank, const struct call *call, bool attach, struct staging *staging)
{
    int nranks = rank->blank.nranks, self = rank->blank.rank;
    bool transfer = kind_is_transfer(call->kind);
    int sender = call->kind == CALL_RECV ? call->peer : self, receiver = call->kind == CALL_SEND ? call->peer : self;
    *staging = (struct staging){rank->blank.staging, rank->home.stride, rank->staging_bytes};
    if (transfer) {
        /* No collective runs beside an all-to-all-v, so its parts can have the collectives' staging. */
        size_t area = call->is_part ? 0 : rank->staging_bytes;
        staging->bytes = rank->staging_bytes / nranks / GRAIN * GRAIN;
        staging->base =
            (char *)rank_arena(rank, sender) + (staging->base - rank->home.base) + area + receiver * staging->bytes;
    }
    if (rank->path != GPU_PATH_TIME_SLICED || rank->home.scattered || (transfer && sender == receiver))
        return ncclSuccess;

    size_t half = rank->team->settings.gpu_staging / 2, budget = half - MIN(half, rank->staging_bytes);
    size_t wanted = transfer ? transfer_slice(rank, call_bytes(call)) * rank->max_blocks
                             : call_bytes(call) * staged_pieces(call->kind, nranks);
    size_t pair_budget = budget / (nranks - 1 ?: 1) / 4 * (call->is_part ? 1 : 3);
    size_t size = size_to_use(rank, wanted, staging->bytes, transfer ? pair_budget : budget);
    if (size == staging->bytes)
        return ncclSuccess;
    uint64_t name = transfer ? LANES * (sender * nranks + receiver) + call_lane(call) : 0;
    uint64_t key = hash_mix(hash_mix(hash_mix(rank->identity, rank->grown.shrinks), size), name) >> 1;
    struct region region = {
        .part_bytes = size, .first_owner = transfer ? sender : 0, .nowners = transfer ? 1 : nranks, .key = key};
    return use_growth(rank, region, attach, staging);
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
        free(growth);
    }
    /* A peer that has yet to shrink must not hand out its old part for a new region. */
    rank->grown.shrinks++;
    count_growths(rank);
}
