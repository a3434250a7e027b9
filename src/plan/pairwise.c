/* Pairwise all-to-all. At turn t the members whose numbers add up to t swap parts, FANOUT turns a round. A part leaves
 * in the round that its replacement arrives, so it works in place with FANOUT parts of scratch.
 * Rounds: size / FANOUT, rounded up. Parts sent: size - 1. Any size. */
#include "plan/generator.h"

static void all_to_all(const struct scope *scope, int k, struct round *round)
{
    for (int slot = 0; slot < MIN(FANOUT, scope->size - k * FANOUT); slot++) {
        int peer = around(scope, k * FANOUT + slot - scope->me);
        struct span leaving = parts(scope, scope->input, peer, 1), place = parts(scope, scope->output, peer, 1);
        if (peer == scope->me) {
            copy_span(round, leaving, place);
            continue;
        }
        struct span arriving = scope->in_place ? inbox(scope, slot, peer, 1) : place;
        send_to(round, scope, peer, leaving);
        recv_from(round, scope, peer, arriving);
        copy_span(round, arriving, place);
    }
}

static struct needs needs(const struct scope *scope)
{
    return (struct needs){.rounds = windows(scope->size + 1), .inbox_parts = MIN(FANOUT, scope->size)};
}

const struct generator pairwise_all_to_all = {needs, all_to_all};
