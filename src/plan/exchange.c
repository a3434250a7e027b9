/* All-reduce for small data: recursive doubling with mixed radices. In each phase a member sends its whole sum to
 * radix - 1 peers, and all of them reduce the same sources in the same order, so they get the same bits.
 * Rounds: one a phase. If the radices multiply to less than the size, but at least half of it, the members left over
 * go through partners, in two more rounds. */
#include "plan/generator.h"

static int core_size(const struct scope *scope)
{
    return radices_stride(&scope->radices, scope->radices.count);
}

static void exchange_with_partner(const struct scope *scope, bool before, struct round *round)
{
    int core = core_size(scope), me = scope->me;
    struct span input = parts(scope, scope->input, 0, 1), output = parts(scope, scope->output, 0, 1);
    if (me >= core && before) {
        send_to(round, scope, me - core, input);
    } else if (me >= core) {
        recv_from(round, scope, me - core, output);
    } else if (me + core < scope->size && before) {
        recv_from(round, scope, me + core, inbox(scope, 0, 0, 1));
        reduce_pair(round, input, output, false);
    } else if (me + core < scope->size) {
        send_to(round, scope, me + core, output);
    }
}

static void all_reduce(const struct scope *scope, int k, struct round *round)
{
    int core = core_size(scope);
    k -= core < scope->size;
    if (k < 0 || k == phased_rounds(&scope->radices)) {
        exchange_with_partner(scope, k < 0, round);
    } else if (scope->me < core) {
        int phase = phase_of_round(&scope->radices, false, &k);
        struct scope members = phase_members(scope, phase);
        if (phase > 0 || scope->me + core < scope->size)
            members.input = scope->output;
        members.completes &= phase == scope->radices.count - 1;
        direct_all_reduce.round(&members, k, round);
    }
}

static struct needs needs(const struct scope *scope)
{
    struct needs needs = {.rounds = phased_rounds(&scope->radices) + (core_size(scope) < scope->size ? 2 : 0)};
    for (int phase = 0; phase < scope->radices.count; phase++)
        needs.inbox_parts = MAX(needs.inbox_parts, scope->radices.at[phase] - 1);
    return needs;
}

const struct generator exchange_all_reduce = {needs, all_reduce};
