/* The ring: each round, a member passes one part to the next member.
 * Rounds: size - 1. Parts sent: size - 1, to one peer. Any size; the parts of a reduction must be even. */
#include "plan/generator.h"

/* Partial sums arrive in slot 0 and leave from slot 1, so scratch does not grow with the size. */
static void reduce_scatter(const struct scope *scope, int k, struct round *round)
{
    int me = scope->me, leaving = around(scope, me - 1 - k), arriving = around(scope, leaving - 1);
    bool last = arriving == me;
    send_to(round, scope, around(scope, me + 1),
            k == 0 ? parts(scope, scope->input, leaving, 1) : inbox(scope, 1, leaving, 1));
    recv_from(round, scope, around(scope, me - 1), inbox(scope, 0, arriving, 1));
    reduce_pair(round, parts(scope, scope->input, arriving, 1),
                last ? parts(scope, scope->output, me, 1) : inbox(scope, 1, arriving, 1), last && scope->completes);
}

static void all_gather(const struct scope *scope, int k, struct round *round)
{
    int me = scope->me, leaving = around(scope, me - k);
    send_to(round, scope, around(scope, me + 1), parts(scope, k == 0 ? scope->input : scope->output, leaving, 1));
    recv_from(round, scope, around(scope, me - 1), parts(scope, scope->output, around(scope, leaving - 1), 1));
    if (k == 0)
        copy_part(round, scope, scope->input, scope->output, me);
}

static struct needs all_gather_needs(const struct scope *scope)
{
    return (struct needs){.rounds = scope->size - 1};
}

static struct needs reduce_scatter_needs(const struct scope *scope)
{
    return (struct needs){.rounds = scope->size - 1, .inbox_parts = 2};
}

const struct generator ring_reduce_scatter = {reduce_scatter_needs, reduce_scatter};
const struct generator ring_all_gather = {all_gather_needs, all_gather};
