/* K-nomial trees. Counting from the root, a member's parent is the member with its lowest non-zero digit cleared.
 * Rounds: log_k(size), rounded up, with at most k - 1 messages each. Any size; k is at most FANOUT + 1. */
#include "plan/generator.h"

/* A member's edges at one height of the tree, where subtrees have up to `stride` members. */
struct branch {
    int stride, nchildren;
    int parent; /* -1 if it does not meet its parent at this height */
    bool is_root, is_leaf;
};

static int height(const struct scope *scope)
{
    return phases_to_reach(scope->size, scope->radices.at[0]);
}

static struct branch branch_at(const struct scope *scope, int level)
{
    int radix = scope->radices.at[0], stride = radix_power(radix, level),
        place = around(scope, scope->me - scope->root);
    int offset = place % (stride * radix), after = scope->size - 1 - place;
    return (struct branch){.stride = stride,
                           .nchildren = offset ? 0 : MIN(radix - 1, after / stride),
                           .parent = offset && offset % stride == 0 ? around(scope, scope->me - offset) : -1,
                           .is_root = place == 0,
                           .is_leaf = place % radix || after == 0};
}

static int child(const struct scope *scope, const struct branch *branch, int i)
{
    return around(scope, scope->me + (i + 1) * branch->stride);
}

/* What travels between a member and its parent: the one part, or the parts of the member's subtree. */
static struct span payload(const struct scope *scope, const struct branch *branch, enum buffer buffer, int member)
{
    if (scope->nparts == 1)
        return parts(scope, buffer, 0, 1);
    return parts(scope, buffer, member, MIN(branch->stride, scope->size - around(scope, member - scope->root)));
}

/* Broadcast, or with a part for each member, scatter. */
static void descend(const struct scope *scope, int k, struct round *round)
{
    struct branch branch = branch_at(scope, height(scope) - 1 - k);
    enum buffer held = branch.is_root                         ? scope->input
                       : branch.is_leaf || scope->nparts == 1 ? scope->output
                                                              : scope->partial;
    if (branch.parent >= 0)
        recv_from(round, scope, branch.parent, payload(scope, &branch, held, scope->me));
    for (int i = branch.nchildren - 1; i >= 0; i--)
        send_to(round, scope, child(scope, &branch, i), payload(scope, &branch, held, child(scope, &branch, i)));
    if (branch.stride == 1)
        copy_span(round, payload(scope, &branch, held, scope->me), payload(scope, &branch, scope->output, scope->me));
}

static void gather(const struct scope *scope, int k, struct round *round)
{
    struct branch branch = branch_at(scope, k);
    enum buffer held = branch.is_root ? scope->output : branch.is_leaf ? scope->input : scope->partial;
    if (branch.parent >= 0)
        send_to(round, scope, branch.parent, payload(scope, &branch, held, scope->me));
    for (int i = 0; i < branch.nchildren; i++)
        recv_from(round, scope, child(scope, &branch, i), payload(scope, &branch, held, child(scope, &branch, i)));
    if (k == 0)
        copy_part(round, scope, scope->input, held, scope->me);
}

static void reduce(const struct scope *scope, int k, struct round *round)
{
    struct branch branch = branch_at(scope, k);
    struct span sum = parts(scope, k == 0 || branch.is_leaf ? scope->input : scope->partial, 0, 1);
    bool last = k == height(scope) - 1;
    if (branch.parent >= 0)
        send_to(round, scope, branch.parent, sum);
    for (int i = 0; i < branch.nchildren; i++)
        recv_from(round, scope, child(scope, &branch, i), inbox(scope, i, 0, 1));
    if (branch.nchildren)
        round->reduce = (struct reduce_step){.nsources = branch.nchildren + 1,
                                             .completes = last && scope->completes,
                                             .own = sum,
                                             .out = parts(scope, last ? scope->output : scope->partial, 0, 1)};
}

static struct needs copying_needs(const struct scope *scope)
{
    return (struct needs){.rounds = height(scope), .partial = scope->nparts > 1};
}

static struct needs reduce_needs(const struct scope *scope)
{
    return (struct needs){.rounds = height(scope), .inbox_parts = scope->radices.at[0] - 1, .partial = true};
}

const struct generator knomial_reduce = {reduce_needs, reduce};
const struct generator knomial_broadcast = {copying_needs, descend};
const struct generator knomial_gather = {copying_needs, gather};
const struct generator knomial_scatter = {copying_needs, descend};
