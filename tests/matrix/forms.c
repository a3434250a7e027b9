#include "matrix/forms.h"
#include "harness/random.h"
#include <stdio.h>

enum { GUARD_BYTES = 256, MOST_SKEW = 15, GAP = 3 };

const char *form_name(enum form form)
{
    static const char *const names[FORMS] = {"allreduce",      "allreducebias", "reduce",     "reducescatter",
                                             "reducescatterv", "allgather",     "allgatherv", "broadcast",
                                             "alltoall",       "alltoallv",     "gather",     "scatter",
                                             "ring",           "pairs",         "chain"};
    return names[form];
}

bool form_reduces(enum form form)
{
    return form < ALL_GATHER;
}

bool form_has_blocks(enum form form)
{
    return form > REDUCE && form != BROADCAST && form != RING && form != CHAIN;
}

bool form_works_in_place(enum form form)
{
    return form != ALL_TO_ALL_V && form < RING;
}

static bool form_is_uneven(enum form form)
{
    return form == REDUCE_SCATTER_V || form == ALL_GATHER_V || form == ALL_TO_ALL_V || form == PAIRS;
}

static bool form_is_pairwise(enum form form)
{
    return form == ALL_TO_ALL || form == ALL_TO_ALL_V || form == PAIRS;
}

static uint64_t salted(const struct trial *trial, int first, int second)
{
    uint64_t state = trial->salt + (uint64_t)first * 1000003 + (uint64_t)second * 7919;
    return random_bits(&state);
}

/* How a buffer divides into a block for each rank. */
struct blocks {
    size_t counts[HARNESS_MAX_RANKS], offsets[HARNESS_MAX_RANKS];
    size_t total;
    bool packed;
};

static size_t uneven_count(const struct trial *trial, int from, int to)
{
    uint64_t choice = salted(trial, from, to);
    return choice % 8 == 0 ? 0 : choice % 8 < 4 ? trial->count : choice / 8 % (trial->count + 1);
}

/* Half the uneven forms lay their blocks out backwards, with gaps. */
static void divide(const struct trial *trial, int rank, int nranks, bool sending, struct blocks *blocks)
{
    blocks->packed = !form_is_uneven(trial->form) || trial->salt % 2;
    blocks->total = 0;
    for (int i = 0; i < nranks; i++) {
        int peer = blocks->packed ? i : nranks - 1 - i;
        if (!form_is_uneven(trial->form))
            blocks->counts[peer] = trial->count;
        else if (form_is_pairwise(trial->form))
            blocks->counts[peer] = sending ? uneven_count(trial, rank, peer) : uneven_count(trial, peer, rank);
        else
            blocks->counts[peer] = uneven_count(trial, peer, 0);
        blocks->offsets[peer] = blocks->total;
        blocks->total += blocks->counts[peer] + (blocks->packed ? 0 : GAP);
    }
}

static bool sends_blocks(enum form form)
{
    return form == REDUCE_SCATTER || form == REDUCE_SCATTER_V || form == SCATTER || form_is_pairwise(form);
}

static bool receives_blocks(enum form form)
{
    return form == ALL_GATHER || form == ALL_GATHER_V || form == GATHER || form_is_pairwise(form);
}

/* The elements that one buffer takes, with its guard and room to be skewed. */
static size_t room(const struct trial *trial, int nranks, bool of_blocks)
{
    size_t guard = GUARD_BYTES / type_at(trial->type, false)->bytes;
    return guard + round_up((of_blocks ? (trial->count + GAP) * nranks : trial->count) + MOST_SKEW, guard);
}

static size_t send_room(const struct trial *trial, int nranks)
{
    return room(trial, nranks, trial->in_place ? form_has_blocks(trial->form) : sends_blocks(trial->form));
}

static size_t recv_room(const struct trial *trial, int nranks)
{
    return trial->in_place ? 0 : room(trial, nranks, receives_blocks(trial->form));
}

size_t trial_bytes(const struct trial *trial, int nranks)
{
    size_t bias_room = trial->form == ALL_REDUCE_BIAS ? room(trial, nranks, false) : 0;
    size_t elements = send_room(trial, nranks) + recv_room(trial, nranks) + bias_room;
    return elements * type_at(trial->type, false)->bytes + GUARD_BYTES;
}

static void place_buffers(const struct trial *trial, int rank, int nranks, const struct blocks *blocks,
                          struct region *region)
{
    size_t bytes = type_at(trial->type, false)->bytes, guard = GUARD_BYTES / bytes;
    size_t skews[3] = {0};
    for (int i = 0; i < 3 && trial->unaligned; i++)
        skews[i] = salted(trial, rank, -1 - i) % (MOST_SKEW + 1);
    region->elements = trial_bytes(trial, nranks) / bytes;
    region->factor = guard / 2;
    region->send = guard + skews[0];
    region->recv = send_room(trial, nranks) + guard + skews[1];
    region->bias = send_room(trial, nranks) + recv_room(trial, nranks) + guard + skews[2];
    if (!trial->in_place)
        return;
    region->recv = region->send;
    if (trial->form == ALL_TO_ALL)
        return;
    if (sends_blocks(trial->form))
        region->recv += blocks->offsets[rank];
    if (receives_blocks(trial->form))
        region->send += blocks->offsets[rank];
}

static const char *table_of(const struct tables *tables, const char *first, int rank)
{
    return first + (size_t)rank * PERIOD * tables->type->bytes;
}

static void add_span(struct region *region, size_t offset, size_t count, const char *table, size_t phase)
{
    region->spans[region->nspans++] = (struct span){offset, count, table, phase % PERIOD};
}

/* The rank whose whole send buffer this one receives, or -1. */
static int lone_source(const struct trial *trial, int rank, int nranks)
{
    if (trial->form == BROADCAST)
        return trial->root;
    if (trial->form == RING)
        return (rank + nranks - trial->root) % nranks;
    return (rank ^ 1) < nranks ? rank ^ 1 : -1;
}

static void add_outputs(const struct trial *trial, const struct tables *tables, int rank, int nranks,
                        const struct blocks *incoming, size_t phase, struct region *region)
{
    if ((trial->form == REDUCE || trial->form == GATHER) && rank != trial->root)
        return;
    if (receives_blocks(trial->form)) {
        for (int peer = 0; peer < nranks; peer++) {
            size_t start = 0;
            if (form_is_pairwise(trial->form)) {
                struct blocks theirs;
                divide(trial, peer, nranks, true, &theirs);
                start = theirs.offsets[rank];
            }
            add_span(region, region->recv + incoming->offsets[peer], incoming->counts[peer],
                     table_of(tables, tables->inputs, peer), phase + start);
        }
    } else if (sends_blocks(trial->form)) {
        const char *table = trial->form == SCATTER ? table_of(tables, tables->inputs, trial->root) : tables->result;
        add_span(region, region->recv, incoming->counts[rank], table, phase + incoming->offsets[rank]);
    } else if (form_reduces(trial->form)) {
        const char *table = trial->form == ALL_REDUCE_BIAS ? table_of(tables, tables->biased, rank) : tables->result;
        add_span(region, region->recv, trial->count, table, phase);
    } else if (lone_source(trial, rank, nranks) >= 0) {
        add_span(region, region->recv, trial->count, table_of(tables, tables->inputs, lone_source(trial, rank, nranks)),
                 phase);
    }
}

void trial_lay_out(const struct trial *trial, const struct tables *tables, int rank, int nranks, size_t shift,
                   struct region *region)
{
    struct blocks outgoing, incoming;
    divide(trial, rank, nranks, true, &outgoing);
    divide(trial, rank, nranks, false, &incoming);
    place_buffers(trial, rank, nranks, &incoming, region);

    size_t phase = trial->salt % PERIOD + shift;
    size_t sent = sends_blocks(trial->form)     ? outgoing.total
                  : trial->form == ALL_GATHER_V ? incoming.counts[rank]
                                                : trial->count;
    const char *own = table_of(tables, tables->inputs, rank);
    region->nspans = 0;
    add_span(region, region->send, sent, own, phase);
    if (trial->form == ALL_REDUCE_BIAS)
        add_span(region, region->bias, trial->count, own, phase);
    if (trial->operation == PREMULSUM)
        add_span(region, region->factor, 1, (const char *)&tables->factors[rank], 0);
    region->ninputs = region->nspans;
    add_outputs(trial, tables, rank, nranks, &incoming, phase, region);
}

/* A trial's arguments on one rank. */
struct arguments {
    const struct rank *rank;
    char *send, *recv, *bias;
    size_t count, element_bytes;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    struct blocks outgoing, incoming;
};

static void send_part(const struct arguments *a, size_t offset, size_t count, int peer)
{
    MUST(a->rank, ncclSend(a->send + offset * a->element_bytes, count, a->type, peer, a->rank->comm, a->rank->stream));
}

static void recv_part(const struct arguments *a, size_t offset, size_t count, int peer)
{
    MUST(a->rank, ncclRecv(a->recv + offset * a->element_bytes, count, a->type, peer, a->rank->comm, a->rank->stream));
}

static void issue_transfers(enum form form, const struct arguments *a)
{
    int rank = a->rank->rank, nranks = a->rank->nranks;
    if (form == CHAIN) {
        for (int turn = 0; turn < 2 && (rank ^ 1) < nranks; turn++)
            (rank % 2 == turn ? send_part : recv_part)(a, 0, a->count, rank ^ 1);
        return;
    }
    MUST(a->rank, ncclGroupStart());
    if (form == RING) {
        send_part(a, 0, a->count, (rank + a->root) % nranks);
        recv_part(a, 0, a->count, (rank + nranks - a->root) % nranks);
    }
    for (int peer = 0; peer < nranks && form == PAIRS; peer++) {
        size_t in = a->incoming.counts[peer], out = a->outgoing.counts[peer];
        recv_part(a, a->incoming.offsets[peer], in / 3, peer);
        send_part(a, a->outgoing.offsets[peer], out / 3, peer);
        send_part(a, a->outgoing.offsets[peer] + out / 3, out - out / 3, peer);
        recv_part(a, a->incoming.offsets[peer] + in / 3, in - in / 3, peer);
    }
    MUST(a->rank, ncclGroupEnd());
}

static ncclResult_t issue_collective(const struct trial *trial, const struct arguments *a)
{
    ncclComm_t comm = a->rank->comm;
    tuttiStream_t stream = a->rank->stream;
    const size_t *offsets = a->incoming.packed ? NULL : a->incoming.offsets;
    bool omit = trial->omit_unused && a->rank->rank != a->root;
    switch (trial->form) {
    case ALL_REDUCE:
        return ncclAllReduce(a->send, a->recv, a->count, a->type, a->op, comm, stream);
    case ALL_REDUCE_BIAS:
        return ncclAllReduceWithBias(a->send, a->recv, a->count, a->type, a->op, comm, stream, a->bias);
    case REDUCE:
        return ncclReduce(a->send, omit ? NULL : a->recv, a->count, a->type, a->op, a->root, comm, stream);
    case REDUCE_SCATTER:
        return ncclReduceScatter(a->send, a->recv, a->count, a->type, a->op, comm, stream);
    case REDUCE_SCATTER_V:
        return tuttiReduceScatterv(a->send, a->recv, a->incoming.counts, offsets, a->type, a->op, comm, stream);
    case ALL_GATHER:
        return ncclAllGather(a->send, a->recv, a->count, a->type, comm, stream);
    case ALL_GATHER_V:
        return tuttiAllGatherv(a->send, a->recv, a->incoming.counts, offsets, a->type, comm, stream);
    case BROADCAST:
        if (trial->in_place && trial->salt % 2)
            return ncclBcast(a->recv, a->count, a->type, a->root, comm, stream);
        return ncclBroadcast(omit ? NULL : a->send, a->recv, a->count, a->type, a->root, comm, stream);
    case ALL_TO_ALL:
        return ncclAlltoAll(a->send, a->recv, a->count, a->type, comm, stream);
    case ALL_TO_ALL_V:
        return ncclAlltoAllv(a->send, a->outgoing.counts, a->outgoing.offsets, a->recv, a->incoming.counts,
                             a->incoming.offsets, a->type, comm, stream);
    case GATHER:
        return ncclGather(a->send, omit ? NULL : a->recv, a->count, a->type, a->root, comm, stream);
    default:
        return ncclScatter(omit ? NULL : a->send, a->recv, a->count, a->type, a->root, comm, stream);
    }
}

void trial_issue(const struct trial *trial, const struct tables *tables, const struct rank *rank,
                 const struct region *region, char *memory)
{
    static const ncclRedOp_t ops[] = {
        [SUM] = ncclSum,     [PROD] = ncclProd, [MAX] = ncclMax,     [MIN] = ncclMin, [AVG] = ncclAvg,
        [AND] = tuttiBitAnd, [OR] = tuttiBitOr, [XOR] = tuttiBitXor, [COPY] = ncclSum};
    size_t bytes = tables->type->bytes;
    struct arguments a = {.rank = rank,
                          .send = memory + region->send * bytes,
                          .recv = memory + region->recv * bytes,
                          .bias = trial->form == ALL_REDUCE_BIAS ? memory + region->bias * bytes : NULL,
                          .count = trial->count,
                          .element_bytes = bytes,
                          .type = (ncclDataType_t)trial->type,
                          .op = ops[trial->operation],
                          .root = trial->root};
    divide(trial, rank->rank, rank->nranks, true, &a.outgoing);
    divide(trial, rank->rank, rank->nranks, false, &a.incoming);

    if (trial->operation == PREMULSUM && salted(trial, rank->rank, -4) % 2)
        MUST(rank,
             ncclRedOpCreatePreMulSum(&a.op, memory + region->factor * bytes, a.type, ncclScalarDevice, rank->comm));
    else if (trial->operation == PREMULSUM)
        MUST(rank, ncclRedOpCreatePreMulSum(&a.op, &tables->factors[rank->rank], a.type, ncclScalarHostImmediate,
                                            rank->comm));
    if (trial->form >= RING)
        issue_transfers(trial->form, &a);
    else
        MUST(rank, issue_collective(trial, &a));
    if (trial->operation == PREMULSUM)
        MUST(rank, ncclRedOpDestroy(a.op, rank->comm));
}

void trial_describe(const struct trial *trial, char *text, size_t size)
{
    snprintf(text, size, "trial %d (%s %s %s count=%zu root=%d%s%s%s)", trial->number, form_name(trial->form),
             type_at(trial->type, false)->name, operation_name(trial->operation), trial->count, trial->root,
             trial->in_place ? " in-place" : "", trial->unaligned ? " unaligned" : "",
             trial->grouped ? " grouped-with-next" : "");
}
