/* The algorithms of Bruck, Ho, Kipnis, Upfal and Weathersby, for any size.
 * All-gather with one radix k, which for empty chunks is the dissemination barrier: log_k(size) phases, rounded up, and
 * size - 1 parts sent.
 * All-to-all with radix 2: log2(size) rounds of messages, rounded up, each with up to half of the parts. */
#include "plan/generator.h"

/* A member holds `stride` parts from its own onwards, and fetches those that follow. */
static void all_gather(const struct scope *scope, int k, struct round *round)
{
    int radix = scope->radices.at[0], phase = k / windows(radix), first = 1 + k % windows(radix) * FANOUT;
    int stride = radix_power(radix, phase), me = scope->me;
    for (int digit = first; digit < MIN(radix, first + FANOUT) && digit <= (scope->size - 1) / stride; digit++) {
        int distance = digit * stride, count = MIN(stride, scope->size - distance), from = around(scope, me + distance);
        send_to(round, scope, around(scope, me - distance),
                parts(scope, phase == 0 ? scope->input : scope->output, me, count));
        recv_from(round, scope, from, parts(scope, scope->output, from, count));
    }
    if (k == 0)
        copy_part(round, scope, scope->input, scope->output, me);
}

/* A part lies at the index of its distance, and moves on by each bit that is set in that distance. */
static void all_to_all(const struct scope *scope, int k, struct round *round)
{
    int size = scope->size, me = scope->me;
    struct span by_distance = parts(scope, scope->partial, 0, size);
    if (k == 0) {
        copy_span(round, parts(scope, scope->input, me, size), by_distance);
        return;
    }
    int bit = 1 << (k - 1), count = size / (2 * bit) * bit + MAX(0, size % (2 * bit) - bit);
    struct span moving = parts(scope, scope->partial, bit, count), arrived = inbox(scope, 0, bit, count);
    moving.run = arrived.run = bit;
    send_to(round, scope, around(scope, me + bit), moving);
    recv_from(round, scope, around(scope, me - bit), arrived);
    copy_span(round, arrived, moving);
    if (2 * bit >= size) {
        struct span by_sender = parts(scope, scope->output, me, size);
        by_sender.backward = true;
        copy_span(round, by_distance, by_sender);
    }
}

static struct needs all_gather_needs(const struct scope *scope)
{
    int radix = scope->radices.at[0], earlier = phases_to_reach(scope->size, radix) - 1;
    int last_radix = (scope->size - 1) / radix_power(radix, earlier) + 1;
    return (struct needs){.rounds = earlier * windows(radix) + windows(last_radix)};
}

static struct needs all_to_all_needs(const struct scope *scope)
{
    return (struct needs){
        .rounds = 1 + phases_to_reach(scope->size, 2), .inbox_parts = scope->size / 2, .partial = true};
}

const struct generator bruck_all_gather = {all_gather_needs, all_gather};
const struct generator bruck_all_to_all = {all_to_all_needs, all_to_all};
