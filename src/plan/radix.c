/* Exact mixed-radix exchange, as in UCC's all-gather. In phase i a member swaps all it holds with radix[i] - 1 peers,
 * at a stride of the earlier radices' product; reduce-scatter runs the phases backwards. Rounds: one a phase, up to
 * radix FANOUT + 1. Parts sent: size - 1. Needs the radices to multiply to the size. */
#include "plan/generator.h"

/* A phase is a direct exchange, in which each member's part is all that it gathered in the earlier phases. */
static struct scope phase_scope(const struct scope *scope, int phase)
{
    int stride = radices_stride(&scope->radices, phase);
    struct scope members = phase_members(scope, phase);
    members.nparts = members.size;
    members.first_chunk += (scope->me - scope->me % (stride * members.size)) * scope->part_chunks;
    members.part_chunks *= stride;
    return members;
}

static void all_gather(const struct scope *scope, int k, struct round *round)
{
    int phase = phase_of_round(&scope->radices, false, &k);
    struct scope members = phase_scope(scope, phase);
    if (phase > 0)
        members.input = scope->output;
    direct_all_gather.round(&members, k, round);
}

static void reduce_scatter(const struct scope *scope, int k, struct round *round)
{
    int phase = phase_of_round(&scope->radices, true, &k);
    struct scope members = phase_scope(scope, phase);
    if (phase < scope->radices.count - 1)
        members.input = scope->partial;
    if (phase > 0) {
        members.output = scope->partial;
        members.completes = false;
    }
    direct_reduce_scatter.round(&members, k, round);
}

static struct needs all_gather_needs(const struct scope *scope)
{
    return (struct needs){.rounds = phased_rounds(&scope->radices)};
}

static struct needs reduce_scatter_needs(const struct scope *scope)
{
    const struct radices *radices = &scope->radices;
    return (struct needs){.rounds = phased_rounds(radices),
                          .inbox_parts = scope->size - radices_stride(radices, radices->count - 1),
                          .partial = radices->count > 1};
}

const struct generator radix_all_gather = {all_gather_needs, all_gather};
const struct generator radix_reduce_scatter = {reduce_scatter_needs, reduce_scatter};
