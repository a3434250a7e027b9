#include "plan/plan.h"

/* Large enough to hide the cost of a message, and small enough to be reduced while it is still in the cache. */
#define LARGEST_CHUNK (512 * KIB)
/* Where nothing is reduced or passed on, cutting only adds messages. */
#define LARGEST_PLAIN_CHUNK (2 * MIB)

/* Completes a stage's scope for one rank. False if the rank sits the stage out. */
static bool place_rank(const struct plan *plan, const struct stage *stage, const struct role *role, struct scope *scope)
{
    const struct layout *layout = plan->layout;
    int host = layout->host[role->rank], local = layout->local[role->rank];
    /* On every host, the rank with the root's local number stands for it; a smaller host counts round. */
    int root = stage->rooted ? role->root : 0, leader = layout->local[root] % layout->host_size[host];
    scope->in_place = role->in_place;
    scope->host = host;
    switch (scope->level) {
    case LEVEL_WORLD:
        scope->me = role->rank;
        scope->root = root;
        break;
    case LEVEL_HOST:
        scope->size = layout->host_size[host];
        scope->me = local;
        scope->root = leader;
        break;
    case LEVEL_GROUP: {
        const int *start = &layout->group_start[layout_group(layout, host, local)];
        scope->size = scope->nparts = start[1] - start[0];
        scope->me = local / layout->nrails;
        scope->first_member = local % layout->nrails;
        scope->member_step = layout->nrails;
        scope->first_chunk = start[0];
        break;
    }
    case LEVEL_RAIL:
        scope->me = host;
        scope->root = stage->rooted ? layout->host[root] : 0;
        scope->local = stage->rooted ? layout->local[root] : local;
        scope->first_chunk = stage->rooted ? 0 : local * stage->rail_chunks;
        return stage->rooted ? local == leader : local < plan->nrails;
    }
    return true;
}

void plan_round(const struct plan *plan, const struct role *role, int k, struct round *round)
{
    const struct stage *stage = plan->stages;
    for (; k >= stage->nrounds; stage++)
        k -= stage->nrounds;
    round->nsends = round->nrecvs = round->ncopies = round->reduce.nsources = round->skip = 0;
    struct scope scope = stage->scope;
    if (place_rank(plan, stage, role, &scope))
        stage->generator->round(&scope, k, round);
    else
        round->skip = stage->nrounds - 1 - k;
}

static int largest_part(const struct plan *plan, const struct scope *scope)
{
    if (!scope->edges)
        return scope->part_chunks;
    int largest = 0;
    for (int at = 0; at < plan->layout->nrails * plan->layout->nhosts; at += scope->part_chunks)
        largest = MAX(largest, scope->edges[at + scope->part_chunks] - scope->edges[at]);
    return largest;
}

void plan_add_stage(struct plan *plan, struct stage stage)
{
    struct scope *scope = &stage.scope;
    scope->layout = plan->layout;
    scope->radices = plan->radices;
    scope->member_step = 1;
    scope->part_chunks = MAX(1, scope->part_chunks);
    struct needs needs = stage.generator->needs(scope);
    stage.nrounds = needs.rounds;
    plan->nrounds += needs.rounds;
    plan->inbox_chunks = MAX(plan->inbox_chunks, (long)needs.inbox_parts * largest_part(plan, scope));
    if (scope->output == BUFFER_WORK || (needs.partial && scope->partial == BUFFER_WORK))
        plan->work_chunks = plan->nchunks;
    plan->stages[plan->nstages++] = stage;
}

/* It goes by bytes alone, since the ranks of a call that only copies may name different types. */
struct cut plan_cut(const struct plan *plan, size_t bytes, bool staged)
{
    if (bytes == 0)
        return (struct cut){.nsegments = 1};
    size_t scratch_chunks = plan->work_chunks + plan->inbox_chunks + (staged ? plan->nchunks : 0);
    size_t largest = plan->nrounds == 1 && !kind_reduces(plan->kind) ? LARGEST_PLAIN_CHUNK : LARGEST_CHUNK;
    size_t most = MIN(largest, SEGMENT_SCRATCH / MAX(1, scratch_chunks));
    size_t share = kind_is_sliced(plan->kind) ? divide_up(bytes, plan->nchunks) : bytes;
    /* Masks, since the divisions would show in a short call's time. */
    size_t mask = (MIN(most, share) >= KIB ? CACHE_LINE : WIDEST_ELEMENT) - 1, longest = most & ~mask;
    if (share <= longest)
        return (struct cut){.nsegments = 1, .chunk_bytes = (share + mask) & ~mask};
    size_t chunk_bytes = (divide_up(share, divide_up(share, longest)) + mask) & ~mask;
    return (struct cut){.nsegments = divide_up(share, chunk_bytes), .chunk_bytes = chunk_bytes};
}

int plan_headroom(const struct plan *plan, const struct call *call)
{
    bool narrow = !element_is_integer(call->type) && element_bytes(call->type) < sizeof(float);
    if (!kind_reduces(call->kind) || call->op != OP_AVG || !narrow || call->type == ELEMENT_BFLOAT16 ||
        plan->in_rank_order)
        return 0;
    return phases_to_reach(plan->layout->nranks, 2);
}
