#include "plan/generator.h"

static int scope_rank(const struct scope *scope, int member)
{
    const struct layout *layout = scope->layout;
    int number = scope->first_member + member * scope->member_step;
    if (scope->level == LEVEL_WORLD)
        return number;
    if (scope->level == LEVEL_RAIL)
        return layout_rank(layout, number, scope->local % layout->host_size[number]);
    return layout_rank(layout, scope->host, number);
}

static int part_edge(const struct scope *scope, int part)
{
    int at = scope->first_chunk + part * scope->part_chunks;
    return scope->edges ? scope->edges[at] : at;
}

struct span parts(const struct scope *scope, enum buffer buffer, int first, int count)
{
    int base = part_edge(scope, 0), wrap = part_edge(scope, scope->nparts) - base;
    int begin = part_edge(scope, first), past = first + count;
    int end = past > scope->nparts ? wrap + part_edge(scope, past - scope->nparts) : part_edge(scope, past);
    return (struct span){.buffer = buffer, .first = begin - base, .count = end - begin, .base = base, .wrap = wrap};
}

struct span inbox(const struct scope *scope, int slot, int first, int count)
{
    struct span span = parts(scope, BUFFER_INBOX, first, count);
    span.slot = slot;
    return span;
}

void send_to(struct round *round, const struct scope *scope, int member, struct span span)
{
    round->sends[round->nsends++] = (struct transfer){scope_rank(scope, member), span};
}

void recv_from(struct round *round, const struct scope *scope, int member, struct span span)
{
    round->recvs[round->nrecvs++] = (struct transfer){scope_rank(scope, member), span};
}

void copy_span(struct round *round, struct span from, struct span to)
{
    if (from.buffer != to.buffer)
        round->copies[round->ncopies++] = (struct copy){from, to};
}

void copy_part(struct round *round, const struct scope *scope, enum buffer from, enum buffer to, int part)
{
    copy_span(round, parts(scope, from, part, 1), parts(scope, to, part, 1));
}

void reduce_pair(struct round *round, struct span own, struct span out, bool completes)
{
    round->reduce = (struct reduce_step){.nsources = 2, .completes = completes, .own = own, .out = out};
}

int phased_rounds(const struct radices *radices)
{
    int rounds = 0;
    for (int phase = 0; phase < radices->count; phase++)
        rounds += windows(radices->at[phase]);
    return rounds;
}

int phase_of_round(const struct radices *radices, bool last_first, int *k)
{
    int phase = last_first ? radices->count - 1 : 0;
    for (; *k >= windows(radices->at[phase]); phase += last_first ? -1 : 1)
        *k -= windows(radices->at[phase]);
    return phase;
}

/* They differ only in that phase's digit. */
struct scope phase_members(const struct scope *scope, int phase)
{
    int stride = radices_stride(&scope->radices, phase);
    struct scope members = *scope;
    members.size = scope->radices.at[phase];
    members.me = scope->me / stride % members.size;
    members.first_member += (scope->me - members.me * stride) * scope->member_step;
    members.member_step *= stride;
    return members;
}
