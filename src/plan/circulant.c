/* Träff's circulant reduce-scatter and all-gather. A member is in charge of the parts from its own onwards; each round
 * it hands the farther half of them to the member that owns the first of that half. All-gather runs it backwards.
 * Rounds: log2(size), rounded up. Parts sent: size - 1. Any size, and parts may be uneven. */
#include "plan/generator.h"

/* How many parts a member is in charge of after some halvings. */
static int held(const struct scope *scope, int halvings)
{
    return ((scope->size - 1) >> halvings) + 1;
}

static void reduce_scatter(const struct scope *scope, int k, struct round *round)
{
    int me = scope->me, kept = held(scope, k + 1), count = held(scope, k) - kept, to = around(scope, me + kept);
    enum buffer from = k == 0 ? scope->input : scope->partial;
    bool last = kept == 1;
    send_to(round, scope, to, parts(scope, from, to, count));
    recv_from(round, scope, around(scope, me - kept), inbox(scope, 0, me, count));
    reduce_pair(round, parts(scope, from, me, count), parts(scope, last ? scope->output : scope->partial, me, count),
                last && scope->completes);
    /* The middle one of an odd number is neither sent nor reduced. */
    if (count < kept)
        copy_part(round, scope, from, scope->partial, around(scope, me + count));
}

static void all_gather(const struct scope *scope, int k, struct round *round)
{
    int halvings = phases_to_reach(scope->size, 2) - k, me = scope->me;
    int have = held(scope, halvings), count = held(scope, halvings - 1) - have, from = around(scope, me + have);
    send_to(round, scope, around(scope, me - have), parts(scope, k == 0 ? scope->input : scope->output, me, count));
    recv_from(round, scope, from, parts(scope, scope->output, from, count));
    if (k == 0)
        copy_part(round, scope, scope->input, scope->output, me);
}

static struct needs all_gather_needs(const struct scope *scope)
{
    return (struct needs){.rounds = phases_to_reach(scope->size, 2)};
}

static struct needs reduce_scatter_needs(const struct scope *scope)
{
    return (struct needs){
        .rounds = phases_to_reach(scope->size, 2), .inbox_parts = scope->size / 2, .partial = scope->size > 2};
}

const struct generator circulant_reduce_scatter = {reduce_scatter_needs, reduce_scatter};
const struct generator circulant_all_gather = {all_gather_needs, all_gather};
