#include "collective.h"
#include "common/library.h"
#include "options.h"
#include "traffic.h"
#include <string.h>

const struct collective *collective;

static size_t bytes_of(const struct test *test, size_t count)
{
    return count * element_bytes((enum element)test->type);
}

static void all_reduce(const struct test *test, const struct rank *rank, const struct operands *on)
{
    size_t width = MIN(test->count, NORM_WIDTH);
    if (test->op == OP_RMS_NORM)
        LIBRARY(tuttiAllReduceAddRMSNorm, on->send, on->recv, rank->residual, rank->weight,
                width ? test->count / width : 0, width, 0, test->type, rank->comm, rank->device.stream);
    else
        LIBRARY(ncclAllReduce, on->send, on->recv, test->count, test->type, on->op, rank->comm, rank->device.stream);
}

static void all_gather(const struct test *test, const struct rank *rank, const struct operands *on)
{
    LIBRARY(ncclAllGather, on->send, on->recv, test->count, test->type, rank->comm, rank->device.stream);
}

static void reduce_scatter(const struct test *test, const struct rank *rank, const struct operands *on)
{
    LIBRARY(ncclReduceScatter, on->send, on->recv, test->count, test->type, on->op, rank->comm, rank->device.stream);
}

static void broadcast(const struct test *test, const struct rank *rank, const struct operands *on)
{
    LIBRARY(ncclBroadcast, on->send, on->recv, test->count, test->type, test->root, rank->comm, rank->device.stream);
}

static void reduce(const struct test *test, const struct rank *rank, const struct operands *on)
{
    LIBRARY(ncclReduce, on->send, on->recv, test->count, test->type, on->op, test->root, rank->comm,
            rank->device.stream);
}

static size_t count_between(const struct test *test, int from, int to, int nranks)
{
    if (collective->uneven)
        return traffic_bytes(from, to, nranks, bytes_of(test, test->count) * nranks) / bytes_of(test, 1);
    bool moves = collective->like == CALL_GATHER    ? to == test->root
                 : collective->like == CALL_SCATTER ? from == test->root
                                                    : true;
    return moves ? test->count : 0;
}

/* Also stands in for the calls that older libraries lack. */
static void sends_and_receives(const struct test *test, const struct rank *rank, const struct operands *on)
{
    size_t sent = 0, received = 0;
    LIBRARY(ncclGroupStart);
    for (int peer = 0; peer < rank->nranks; peer++) {
        size_t out = count_between(test, rank->number, peer, rank->nranks);
        size_t in = count_between(test, peer, rank->number, rank->nranks);
        if (out)
            LIBRARY(ncclSend, on->send + bytes_of(test, sent), out, test->type, peer, rank->comm, rank->device.stream);
        if (in)
            LIBRARY(ncclRecv, on->recv + bytes_of(test, received), in, test->type, peer, rank->comm,
                    rank->device.stream);
        sent += out;
        received += in;
    }
    LIBRARY(ncclGroupEnd);
}

static void all_to_all(const struct test *test, const struct rank *rank, const struct operands *on)
{
    if (library.ncclAlltoAll)
        LIBRARY(ncclAlltoAll, on->send, on->recv, test->count, test->type, rank->comm, rank->device.stream);
    else if (library.ncclAllToAll)
        LIBRARY(ncclAllToAll, on->send, on->recv, test->count, test->type, rank->comm, rank->device.stream);
    else
        sends_and_receives(test, rank, on);
}

static void gather(const struct test *test, const struct rank *rank, const struct operands *on)
{
    if (library.ncclGather)
        LIBRARY(ncclGather, on->send, on->recv, test->count, test->type, test->root, rank->comm, rank->device.stream);
    else
        sends_and_receives(test, rank, on);
}

static void scatter(const struct test *test, const struct rank *rank, const struct operands *on)
{
    if (library.ncclScatter)
        LIBRARY(ncclScatter, on->send, on->recv, test->count, test->type, test->root, rank->comm, rank->device.stream);
    else
        sends_and_receives(test, rank, on);
}

static void swap(const struct test *test, const struct rank *rank, const char *send, int to, char *recv, int from,
                 size_t count)
{
    LIBRARY(ncclGroupStart);
    LIBRARY(ncclSend, send, count, test->type, to, rank->comm, rank->device.stream);
    LIBRARY(ncclRecv, recv, count, test->type, from, rank->comm, rank->device.stream);
    LIBRARY(ncclGroupEnd);
}

static int previous_rank(const struct rank *rank)
{
    return (rank->number + rank->nranks - 1) % rank->nranks;
}

static void shift_by_one(const struct test *test, const struct rank *rank, const struct operands *on)
{
    swap(test, rank, on->send, (rank->number + 1) % rank->nranks, on->recv, previous_rank(rank), test->count);
}

/* An all-gather by recursive doubling, after a step that copies the rank's own block. */
static void hypercube(const struct test *test, const struct rank *rank, const struct operands *on)
{
    size_t block = bytes_of(test, test->count);
    if (on->step > 0) {
        int held = 1 << (on->step - 1), first = rank->number & -held, peer = rank->number ^ held;
        swap(test, rank, on->recv + first * block, peer, on->recv + (first ^ held) * block, peer, held * test->count);
    } else if (!test->in_place) {
        device_use(&rank->device);
        device_copy(&rank->device, on->recv + rank->number * block, on->send, block);
    }
}

static const struct collective collectives[] = {
    {"all_reduce_perf", "AllReduce", CALL_ALL_REDUCE, BUS_OTHERS_TWICE, NULL, 4, .enqueue = all_reduce},
    {"all_gather_perf", "AllGather", CALL_ALL_GATHER, BUS_OTHERS, "none", 2, .enqueue = all_gather},
    {"broadcast_perf", "Broadcast", CALL_BROADCAST, BUS_ONCE, "none", 0, .enqueue = broadcast},
    {"reduce_perf", "Reduce", CALL_REDUCE, BUS_ONCE, NULL, 1, .enqueue = reduce},
    {"reduce_scatter_perf", "ReduceScatter", CALL_REDUCE_SCATTER, BUS_OTHERS, NULL, 3, .enqueue = reduce_scatter},
    {"alltoall_perf", "AlltoAll", CALL_ALL_TO_ALL, BUS_OTHERS, "none", -1, .enqueue = all_to_all},
    {"alltoallv_perf", "AlltoAllv", CALL_ALL_TO_ALL, BUS_OTHERS, "none", -1, .uneven = true,
     .enqueue = sends_and_receives},
    {"gather_perf", "Gather", CALL_GATHER, BUS_OTHERS, "none", -1, .enqueue = gather},
    {"scatter_perf", "Scatter", CALL_SCATTER, BUS_OTHERS, "none", -1, .enqueue = scatter},
    {"sendrecv_perf", "SendRecv", CALL_RECV, BUS_ONCE, "sum", -1, .enqueue = shift_by_one},
    {"hypercube_perf", "HyperCube", CALL_ALL_GATHER, BUS_HYPERCUBE, "", -1, .enqueue = hypercube},
};

void collective_choose(const char *program)
{
    for (size_t i = 0; i < COUNT_OF(collectives); i++)
        if (strncmp(program, collectives[i].name, strlen(collectives[i].name)) == 0)
            collective = &collectives[i];
    if (!collective)
        die_usage("this program's name says what it measures, so it must begin with one such as all_reduce_perf");
}

void collective_size(struct test *test, size_t bytes, int nranks)
{
    size_t element = bytes_of(test, 1);
    bool blocks = kind_sends_blocks(collective->like) || kind_receives_blocks(collective->like);
    test->count = (blocks ? bytes / nranks / 16 * 16 : bytes) / element;
    if (test->op == OP_RMS_NORM && test->count > NORM_WIDTH)
        test->count -= test->count % NORM_WIDTH;
    test->total_count = test->count * (blocks ? nranks : 1);
    if (collective->uneven)
        test->total_count = traffic_busiest(nranks, test->total_count * element) / element;
}

int collective_steps(int nranks)
{
    return collective->bus == BUS_HYPERCUBE ? 1 + __builtin_ctz(nranks) : 1;
}

bool collective_checks(const struct test *test)
{
    return options.checks &&
           !(test->in_place && (collective->like == CALL_ALL_TO_ALL || collective->like == CALL_RECV));
}

static size_t sent_before(const struct test *test, int from, int to, int nranks)
{
    size_t count = 0;
    for (int peer = 0; peer < to; peer++)
        count += count_between(test, from, peer, nranks);
    return count;
}

size_t collective_send_count(const struct test *test, const struct rank *rank)
{
    if (collective->uneven)
        return sent_before(test, rank->number, rank->nranks, rank->nranks);
    return kind_sends_blocks(collective->like) ? test->total_count : test->count;
}

struct origin collective_origin(const struct test *test, const struct rank *rank, int block)
{
    enum call_kind kind = collective->like;
    if (collective->uneven)
        return (struct origin){block, sent_before(test, block, rank->number, rank->nranks),
                               count_between(test, block, rank->number, rank->nranks)};
    int from = kind_receives_blocks(kind) ? block : kind == CALL_RECV ? previous_rank(rank) : MAX(test->root, 0);
    return (struct origin){from, kind_sends_blocks(kind) ? rank->number * test->count : 0, test->count};
}

struct operands collective_operands(const struct test *test, const struct rank *rank, size_t shift)
{
    shift += bytes_of(test, options.unalign);
    char *recv = rank->buffers[RECV] + shift;
    if (!test->in_place)
        return (struct operands){rank->buffers[SEND] + shift, recv};
    char *own_block = recv + bytes_of(test, rank->number * test->count);
    bool sends_blocks = kind_sends_blocks(collective->like), receives_blocks = kind_receives_blocks(collective->like);
    return (struct operands){receives_blocks && !sends_blocks ? own_block : recv,
                             sends_blocks && !receives_blocks ? own_block : recv};
}

void collective_bandwidths(const struct test *test, int nranks, double seconds, double *algorithm, double *bus)
{
    double others = (nranks - 1.0) / nranks;
    *algorithm = (double)bytes_of(test, test->total_count) / 1e9 / MAX(seconds, 1e-12);
    if (collective->bus == BUS_HYPERCUBE)
        *algorithm *= others;
    *bus = *algorithm * (collective->bus == BUS_OTHERS ? others : collective->bus == BUS_OTHERS_TWICE ? 2 * others : 1);
}
