/* Every chunk goes straight to the member that needs it, FANOUT peers at a time. An owner reduces all contributions at
 * once and in member order, so over the whole job the bits depend on the inputs alone.
 * Rounds: (size - 1) / FANOUT, rounded up. Messages: size - 1. Any size; hosts of different sizes may run it side by
 * side. */
#include "plan/generator.h"

/* Round k reaches the members at these distances. */
static int nearest(int k)
{
    return 1 + k * FANOUT;
}

static int beyond(const struct scope *scope, int k)
{
    return MIN(scope->size, nearest(k + 1));
}

static bool is_last(const struct scope *scope, int k)
{
    return k == windows(scope->size) - 1;
}

static int part_of(const struct scope *scope, int member)
{
    return around(scope, member - scope->root);
}

static bool owns(const struct scope *scope, int member)
{
    return part_of(scope, member) < scope->nparts;
}

/* Receives this round's contributions to a part, and reduces them all after the last. */
static void reduce_from_all(const struct scope *scope, int k, int part, struct round *round)
{
    for (int distance = nearest(k); distance < beyond(scope, k); distance++) {
        int from = around(scope, scope->me - distance);
        recv_from(round, scope, from, inbox(scope, from - (from > scope->me), part, 1));
    }
    if (is_last(scope, k) && scope->size == 1)
        copy_part(round, scope, scope->input, scope->output, part);
    else if (is_last(scope, k))
        round->reduce = (struct reduce_step){.nsources = scope->size,
                                             .own_at = scope->me,
                                             .completes = scope->completes,
                                             .own = parts(scope, scope->input, part, 1),
                                             .out = parts(scope, scope->output, part, 1)};
}

static void send_to_all(const struct scope *scope, int k, int part, struct round *round)
{
    for (int distance = nearest(k); distance < beyond(scope, k); distance++)
        send_to(round, scope, around(scope, scope->me + distance), parts(scope, scope->input, part, 1));
}

static void reduce_scatter(const struct scope *scope, int k, struct round *round)
{
    for (int distance = nearest(k); distance < beyond(scope, k); distance++) {
        int to = around(scope, scope->me + distance);
        if (owns(scope, to))
            send_to(round, scope, to, parts(scope, scope->input, part_of(scope, to), 1));
    }
    if (owns(scope, scope->me))
        reduce_from_all(scope, k, part_of(scope, scope->me), round);
}

static void all_gather(const struct scope *scope, int k, struct round *round)
{
    for (int distance = nearest(k); distance < beyond(scope, k); distance++) {
        int from = around(scope, scope->me - distance);
        if (owns(scope, from))
            recv_from(round, scope, from, parts(scope, scope->output, part_of(scope, from), 1));
    }
    if (!owns(scope, scope->me))
        return;
    send_to_all(scope, k, part_of(scope, scope->me), round);
    if (is_last(scope, k))
        copy_part(round, scope, scope->input, scope->output, part_of(scope, scope->me));
}

static void all_reduce(const struct scope *scope, int k, struct round *round)
{
    send_to_all(scope, k, 0, round);
    reduce_from_all(scope, k, 0, round);
}

/* Part m travels between member m and the root. */
static void gather_or_scatter(const struct scope *scope, int k, bool gathering, struct round *round)
{
    bool is_root = scope->me == scope->root;
    for (int distance = nearest(k); distance < beyond(scope, k); distance++) {
        int member = around(scope, scope->root + distance), peer = is_root ? member : scope->root;
        if (!is_root && member != scope->me)
            continue;
        if (gathering == is_root)
            recv_from(round, scope, peer, parts(scope, scope->output, member, 1));
        else
            send_to(round, scope, peer, parts(scope, scope->input, member, 1));
    }
    if (is_root && is_last(scope, k))
        copy_part(round, scope, scope->input, scope->output, scope->me);
}

static void gather(const struct scope *scope, int k, struct round *round)
{
    gather_or_scatter(scope, k, true, round);
}

static void scatter(const struct scope *scope, int k, struct round *round)
{
    gather_or_scatter(scope, k, false, round);
}

static struct needs copying_needs(const struct scope *scope)
{
    return (struct needs){.rounds = windows(scope->size)};
}

static struct needs reducing_needs(const struct scope *scope)
{
    return (struct needs){.rounds = windows(scope->size), .inbox_parts = scope->size - 1};
}

const struct generator direct_reduce_scatter = {reducing_needs, reduce_scatter};
const struct generator direct_all_gather = {copying_needs, all_gather};
const struct generator direct_all_reduce = {reducing_needs, all_reduce};
const struct generator direct_gather = {copying_needs, gather};
const struct generator direct_scatter = {copying_needs, scatter};
