#include "plan/program.h"
#include "base/log.h"
#include "gpu/rank.h"
#include "plan/compression.h"
#include "plan/predict.h"
#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 256 };
/* In a larger team, a plan that meets every rank takes the lane whose FIFOs are sized for that. */
enum { FEW_RANKS = 17 };

struct compiled {
    struct compiled *next;
    struct program_key key;
    struct pinned_range steps;
    size_t bytes;
};

struct programs {
    struct selector selector;
    struct compiled *buckets[BUCKETS];
    bool has_given_notice;
};

struct fifo_request {
    struct gpu_rank *rank;
    enum lane lane;
};

ncclResult_t programs_open(struct gpu_rank *rank, struct programs **opened)
{
    const struct team *team = rank->team;
    if (team->nranks == 1 || rank->path != GPU_PATH_SPIN)
        return ncclSuccess;
    struct programs *programs = calloc(1, sizeof *programs);
    if (!programs)
        return fail_errno("cannot allocate a communicator's plans");
    ncclResult_t result = selector_open_on(&programs->selector, &team->settings, team->nranks, &rank->peers.shape);
    if (result == ncclSuccess)
        *opened = programs;
    else
        free(programs);
    return result;
}

void programs_close(struct programs *programs)
{
    if (!programs)
        return;
    for (int i = 0; i < BUCKETS; i++)
        for (struct compiled *compiled; (compiled = programs->buckets[i]); free(compiled))
            programs->buckets[i] = compiled->next;
    selector_close(&programs->selector);
    free(programs);
}

bool runs_as_program(const struct gpu_rank *rank, enum call_kind kind)
{
    return rank->programs && (!rank->peers.direct || selector_is_forced(&rank->programs->selector, kind));
}

static enum lane lane_for(const struct plan *plan)
{
    bool meets_all = plan->algorithm == ALGORITHM_PAIRWISE || plan->algorithm == ALGORITHM_DIRECT;
    return meets_all && plan->layout->nranks > FEW_RANKS ? LANE_ALL_TO_ALL : LANE_COLLECTIVE;
}

static ncclResult_t connect_port(void *context, int peer, bool sends, struct fifo_end *end)
{
    const struct fifo_request *request = context;
    return fifo_connect(request->rank, peer, request->lane, sends, end);
}

static ncclResult_t compile(struct gpu_rank *rank, struct compiled *compiled)
{
    char *steps;
    struct pinned_range range;
    struct fifo_request request = {rank, lane_for(compiled->key.plan)};
    TRY(program_compile(&compiled->key, connect_port, &request, &steps, &compiled->bytes));
    ncclResult_t result = pinned_take(&rank->pinned, &rank->gpu, compiled->bytes, &range);
    if (result == ncclSuccess) {
        memcpy(range.host, steps, compiled->bytes);
        compiled->steps = range;
    }
    free(steps);
    return result;
}

static bool same_key(const struct program_key *a, const struct program_key *b)
{
    return a->plan == b->plan && a->role.root == b->role.root && a->role.in_place == b->role.in_place &&
           a->packed == b->packed && a->scaled == b->scaled && a->biased == b->biased;
}

static ncclResult_t find_program(struct gpu_rank *rank, const struct program_key *key, const struct compiled **found)
{
    struct compiled **bucket = &rank->programs->buckets[hash_mix((uintptr_t)key->plan, key->role.root) % BUCKETS];
    for (*found = *bucket; *found; *found = (*found)->next)
        if (same_key(&(*found)->key, key))
            return ncclSuccess;
    struct compiled made = {*bucket, *key};
    TRY(compile(rank, &made));
    struct compiled *kept = malloc(sizeof made);
    if (!kept)
        return fail_errno("cannot allocate a plan");
    *kept = made;
    *found = *bucket = kept;
    return ncclSuccess;
}

ncclResult_t program_describe(struct gpu_rank *rank, const struct call *call, struct work *work, struct p2p_work *room)
{
    const struct plan *plan;
    TRY(selector_choose(&rank->programs->selector, call, &plan));
    int headroom = plan_headroom(plan, call), nranks = rank->team->nranks;
    bool scaled = kind_reduces(call->kind) && (call->premultiplier.present || headroom);
    work->compresses = has_slow_links(rank) && decide_to_compress(rank->team, call, &rank->programs->has_given_notice);
    /* The kernel's lists of sources come before its scratch. */
    size_t lists = round_up((size_t)rank->fifos.blocks * nranks * sizeof(void *), GRAIN);
    struct program_limits limits = {rank->fifos.blocks, fifos_shortest_slot(rank, lane_for(plan)),
                                    rank->staging_bytes - MIN(rank->staging_bytes, lists),
                                    work->compresses ? COMPRESSED_BLOCK * element_bytes(call->type) : 0};
    struct program_cut cut = program_cut(plan, work->bytes, scaled, limits);
    if (!cut.piece || cut.nsegments > INT32_MAX)
        return fail(ncclInvalidUsage, "%s of %zu bytes on %d ranks needs more staging than TUTTI_GPU_STAGING allows",
                    kind_name(call->kind), work->bytes, nranks);
    struct program_key key = {
        plan, {rank->team->rank, call->peer, call->send == call->recv}, cut.packed, scaled, call->bias != NULL};
    const struct compiled *compiled;
    TRY(find_program(rank, &key, &compiled));

    size_t chunk_bytes = cut.blocks * cut.piece;
    bool sliced = kind_is_sliced(call->kind);
    work->task = TASK_PROGRAM;
    work->signature = hash_mix(call->signature, chunk_bytes);
    work->blocks = cut.blocks;
    work->piece = cut.piece;
    work->stride = sliced ? chunk_bytes : call->stride;
    work->staging = own_staging(rank) + lists;
    work->program = (typeof(work->program)){compiled->steps.device, chunk_bytes * (sliced ? plan->nchunks : 1),
                                            compiled->bytes,        cut.nsegments,
                                            cut.scratch_chunks,     headroom};
    if (room && compiled->bytes <= INLINE_TRANSFERS * sizeof *room) {
        memcpy(room, compiled->steps.host, compiled->bytes);
        work->inline_transfers = divide_up(compiled->bytes, sizeof *room);
    }
    char text[PLAN_TEXT_BYTES];
    log_info(LOG_TUNING, "%s of %zu bytes: %s%s; rounds %d, segments %zu, blocks %d", kind_name(call->kind),
             work->bytes, plan_describe(plan, text), work->compresses ? "; compressed" : "", plan->nrounds,
             cut.nsegments, cut.blocks);
    return ncclSuccess;
}
