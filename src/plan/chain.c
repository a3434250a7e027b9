/* Pipelined broadcast and reduce: the data passes along the ring, from the root or towards it. A member is free for the
 * next segment once it has passed one on, so for large data every link is busy at once.
 * Rounds: size - 1, of which a member takes part in two. Parts sent: 1. Any size. */
#include "plan/generator.h"

/* The member at this place in the chain receives in round place - 1, and sends in round `place`. */
static void skip_idle(const struct scope *scope, int place, int k, struct round *round)
{
    round->skip = k >= place ? scope->size - 2 - k : MAX(0, place - 2 - k);
}

static void broadcast(const struct scope *scope, int k, struct round *round)
{
    int place = around(scope, scope->me - scope->root);
    if (k == place - 1)
        recv_from(round, scope, around(scope, scope->me - 1), parts(scope, scope->output, 0, 1));
    if (k == place)
        send_to(round, scope, around(scope, scope->me + 1), parts(scope, k ? scope->output : scope->input, 0, 1));
    if (k == 0 && place == 0)
        copy_part(round, scope, scope->input, scope->output, 0);
    skip_idle(scope, place, k, round);
}

static void reduce(const struct scope *scope, int k, struct round *round)
{
    int place = around(scope, scope->me - scope->root - 1);
    struct span input = parts(scope, scope->input, 0, 1), slot = inbox(scope, 0, 0, 1);
    bool is_root = scope->me == scope->root;
    if (k == place - 1) {
        recv_from(round, scope, around(scope, scope->me - 1), slot);
        reduce_pair(round, input, is_root ? parts(scope, scope->output, 0, 1) : slot, is_root && scope->completes);
    }
    if (k == place)
        send_to(round, scope, around(scope, scope->me + 1), k ? slot : input);
    skip_idle(scope, place, k, round);
}

static struct needs needs(const struct scope *scope)
{
    return (struct needs){.rounds = scope->size - 1, .inbox_parts = 1};
}

const struct generator chain_reduce = {needs, reduce};
const struct generator chain_broadcast = {needs, broadcast};
