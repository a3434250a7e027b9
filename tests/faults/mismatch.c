/* Ranks whose calls disagree. */
#include "faults/scenario.h"
#include <signal.h>
#include <stdio.h>
#include <string.h>

enum { ODD_ONE = 1, OUTPUT_AT = MEMORY_BYTES / 2, GUARD_BYTES = 64 << 10, POISON = 0x5a };

struct attempt {
    enum { ALL_REDUCE, ALL_GATHER, BROADCAST, REDUCE } collective;
    size_t count;
    ncclDataType_t type;
    ncclRedOp_t op;
    int root;
    const char *text;
};

static const struct attempt attempts[][2] = {
    {{ALL_REDUCE, 409600, ncclFloat, .text = "AllReduce count=409600 float32 sum"},
     {ALL_REDUCE, 409598, ncclFloat, .text = "AllReduce count=409598 float32 sum"}},
    {{ALL_REDUCE, 500000, ncclFloat, .text = "count=500000 "}, {ALL_REDUCE, 2, ncclFloat, .text = "count=2 "}},
    {{ALL_REDUCE, 8, ncclFloat, .text = "count=8 "}, {ALL_REDUCE, 0, ncclFloat, .text = "count=0 "}},
    {{ALL_REDUCE, 8, ncclFloat, .text = "float32 sum"}, {ALL_REDUCE, 8, ncclInt32, .text = "int32 sum"}},
    {{ALL_REDUCE, 8, ncclFloat, .text = "float32 sum"}, {ALL_REDUCE, 8, ncclFloat, ncclMax, .text = "float32 max"}},
    {{BROADCAST, 8, ncclFloat, .text = "root=0"}, {BROADCAST, 8, ncclFloat, .root = 1, .text = "root=1"}},
    {{REDUCE, 8, ncclFloat, .root = 1, .text = "root=1"}, {REDUCE, 8, ncclFloat, .text = "root=0"}},
    {{ALL_REDUCE, 8, ncclFloat, .text = "AllReduce count=8"}, {ALL_GATHER, 8, ncclFloat, .text = "AllGather count=8"}},
    {{BROADCAST, 4096, ncclFloat, .text = "count=4096"}, {BROADCAST, 100, ncclFloat, .text = "count=100"}},
};

static void poison(const struct rank *rank)
{
    memset(buffer_of(rank)->host + OUTPUT_AT, POISON, MEMORY_BYTES - OUTPUT_AT);
    buffer_upload(rank, buffer_of(rank), MEMORY_BYTES);
}

static void expect_untouched_after(const struct rank *rank, size_t output_bytes)
{
    buffer_download(rank, buffer_of(rank), MEMORY_BYTES);
    rank_wait(rank);
    for (size_t i = 0; i < GUARD_BYTES; i++)
        REQUIRE(rank, buffer_of(rank)->host[OUTPUT_AT + output_bytes + i] == POISON, "byte %zu past the output changed",
                i);
}

static ncclResult_t try(const struct rank *rank, const struct attempt *a)
{
    char *send = memory_of(rank), *recv = send + OUTPUT_AT;
    switch (a->collective) {
    case ALL_REDUCE:
        return ncclAllReduce(send, recv, a->count, a->type, a->op, rank->comm, rank->stream);
    case ALL_GATHER:
        return ncclAllGather(send, recv, a->count, a->type, rank->comm, rank->stream);
    case BROADCAST:
        return ncclBroadcast(send, recv, a->count, a->type, a->root, rank->comm, rank->stream);
    default:
        return ncclReduce(send, recv, a->count, a->type, a->op, a->root, rank->comm, rank->stream);
    }
}

/* A rank that needs nothing from one that differs may learn only at its next call. */
static bool may_succeed(const struct attempt *own, int rank)
{
    if (own->collective == BROADCAST)
        return rank == own->root || rank != ODD_ONE;
    return own->count == 0 || (own->collective == REDUCE && rank != own->root);
}

static void disagree(struct rank *rank)
{
    const struct attempt *pair = attempts[variant_of(rank)], *own = &pair[rank->rank == ODD_ONE];
    expect_working(rank, rank->comm);
    poison(rank);
    job_barrier(rank, 1);
    fault_begins(rank->job);
    ncclResult_t result = outcome(rank, try(rank, own));
    if (result == ncclSuccess && may_succeed(own, rank->rank))
        result = all_reduce(rank, 1);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "operation 2 of communicator \"world\"", pair[0].text, pair[1].text,
                   named(rank->job, ODD_ONE));
    REQUIRE(rank, occurrences(ncclGetLastError(rank->comm), ", pid ") == 2, "two ranks must be named");
    expect_untouched_after(rank, own->count * sizeof(float) * (own->collective == ALL_GATHER ? rank->nranks : 1));
}

static void differ_in_size(struct rank *rank)
{
    enum { SENT = 1024 };
    size_t received = variant_of(rank);
    char *memory = memory_of(rank);
    poison(rank);
    fault_begins(rank->job);
    ncclResult_t result;
    if (rank->rank == 0)
        result = outcome(rank, ncclSend(memory, SENT, ncclFloat, 1, rank->comm, rank->stream)) ?: all_reduce(rank, 1);
    else
        result = outcome(rank, ncclRecv(memory + OUTPUT_AT, received, ncclFloat, 0, rank->comm, rank->stream));
    char receive[64];
    snprintf(receive, sizeof receive, "Recv count=%zu float32", received);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "Send count=1024 float32", receive, named(rank->job, 0),
                   named(rank->job, 1));
    expect_untouched_after(rank, received * sizeof(float));
}

static void differ_in_a_share(struct rank *rank)
{
    char *memory = memory_of(rank);
    size_t sent[] = {8, 8}, received[] = {rank->rank == ODD_ONE ? 6 : 8, 8}, offsets[] = {0, 8};
    fault_begins(rank->job);
    ncclResult_t issued = ncclAlltoAllv(memory, sent, offsets, memory + OUTPUT_AT, received, offsets, ncclFloat,
                                        rank->comm, rank->stream);
    EXPECT_FAILURE(rank, outcome(rank, issued) ?: all_reduce(rank, 1), ncclInvalidUsage, "operation 1 of",
                   "AlltoAllv: Send count=8", "AlltoAllv: Recv count=6");
}

static void copy_as_other_types(struct rank *rank)
{
    char *memory = memory_of(rank);
    bool bytes = rank->rank == ODD_ONE;
    MUST(rank, ncclAllGather(memory, memory + OUTPUT_AT, bytes ? 400 : 100, bytes ? ncclUint8 : ncclFloat, rank->comm,
                             rank->stream));
    expect_working(rank, rank->comm);
}

/* The cause lies many calls back, where nobody was placed to see it. */
static void differ_unseen(struct rank *rank)
{
    char *memory = memory_of(rank);
    for (int i = 0; i < variant_of(rank); i++) {
        ncclRedOp_t op = i == 2 && rank->rank == ODD_ONE ? ncclMin : ncclSum;
        if (ncclAllReduce(memory, memory, 0, ncclFloat, op, rank->comm, rank->stream) != ncclSuccess)
            break;
    }
    ncclResult_t result = all_reduce(rank, 1);
    /* A watchdog may look while even the cause of a long run is on record. */
    bool on_record = variant_of(rank) < 1000 || strstr(ncclGetLastError(rank->comm), "operation 3 of");
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, on_record ? "operation 3 of" : "some operation before",
                   on_record ? "float32 min" : "float32 sum", named(rank->job, 0), named(rank->job, 1));
}

static ncclResult_t broadcast_nothing(const struct rank *rank, int root)
{
    return ncclBroadcast(NULL, NULL, 0, ncclInt, root, rank->comm, rank->stream);
}

enum { BY_QUERY, BY_FINALIZE };

/* Each rank only sends, so none waits and none sees another's signature. */
static ncclResult_t claim_the_root(const struct rank *rank)
{
    char *memory = memory_of(rank);
    fault_begins(rank->job);
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < 3 && result == ncclSuccess; i++)
        result = outcome(rank, ncclBroadcast(memory, memory, 4, ncclInt, rank->rank, rank->comm, rank->stream));
    return result;
}

static void differ_without_waiting(struct rank *rank)
{
    ncclResult_t result = claim_the_root(rank);
    job_barrier(rank, 1);
    if (result == ncclSuccess && variant_of(rank) == BY_FINALIZE)
        result = ncclCommFinalize(rank->comm);
    if (variant_of(rank) == BY_QUERY)
        result = await_failure(rank, result);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "operation 1 of", "root=0", "root=1");
}

/* Rank 0 has gone before rank 1 makes its calls. */
static void differ_until_destroyed(struct rank *rank)
{
    cue_await(rank->job, rank->rank);
    MUST(rank, broadcast_nothing(rank, rank->rank));
    ncclResult_t result = ncclCommDestroy(rank->comm);
    rank->comm = NULL;
    cue_give(rank->job);
    if (rank->rank == 1)
        EXPECT_FAILURE(rank, result, ncclInvalidUsage, "operation 1 of", "root=0", "root=1");
    else
        MUST(rank, result);
}

/* Rank 0 tells its milestones and then stops, so it answers no question. */
static void differ_from_stopped(struct rank *rank)
{
    cue_await(rank->job, rank->rank);
    if (rank->rank == 1) {
        job_signal(rank->job, 0, SIGSTOP);
        fault_begins(rank->job);
    }
    ncclResult_t result = broadcast_nothing(rank, rank->rank);
    if (rank->rank == 0) {
        sleep_seconds(1);
        cue_give(rank->job);
    }
    result = await_failure(rank, result);
    job_signal(rank->job, 0, SIGCONT);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "operation 1 of", "root=0", "root=1");
}

/* While rank 1's watchdog waits for the stopped rank to answer, the call that differs leaves rank 1's recorder. */
static void differ_and_run_on(struct rank *rank)
{
    cue_await(rank->job, rank->rank);
    if (rank->rank == 1)
        job_signal(rank->job, 0, SIGSTOP);
    ncclResult_t result = broadcast_nothing(rank, rank->rank);
    sleep_seconds(rank->rank == 0 ? 1 : 0.3);
    cue_give(rank->job);
    cue_await(rank->job, rank->rank == 0 ? 3 : 0);
    for (int i = 0; i < 2000 && result == ncclSuccess; i++)
        result = broadcast_nothing(rank, rank->rank);
    if (rank->rank == 1) {
        sleep_seconds(1);
        job_signal(rank->job, 0, SIGCONT);
        cue_give(rank->job);
    }
    result = await_failure(rank, result);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "root=0", "root=1");
}

/* The ranks end far apart, with no call in common among their last thousand. */
static void differ_far_apart(struct rank *rank)
{
    ncclResult_t result = ncclSuccess;
    for (int i = 0; i < (rank->rank == ODD_ONE ? 7000 : 5000) && result == ncclSuccess; i++)
        result = broadcast_nothing(rank, rank->rank == ODD_ONE);
    result = await_failure(rank, result);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "root=0", "root=1", named(rank->job, ODD_ONE));
}

/* Sends push the collective out of the ring of entries before any watchdog can look. */
static void differ_before_many_sends(struct rank *rank)
{
    char *memory = memory_of(rank);
    ncclResult_t result = ncclGroupStart() ?: ncclBroadcast(NULL, NULL, 0, ncclInt, rank->rank, rank->comm, NULL);
    for (int i = 0; i < 1000; i++)
        result = result ?: ncclSend(memory, 1, ncclChar, rank->rank, rank->comm, NULL) ?: ncclRecv(memory + 1 + i, 1, ncclChar, rank->rank, rank->comm, NULL);
    result = await_failure(rank, ncclGroupEnd() ?: result);
    EXPECT_FAILURE(rank, result, ncclInvalidUsage, "operation 1 of", "root=0", "root=1");
}

const struct scenario mismatch_scenarios[] = {
    {"mismatch_count", 3, ANYWHERE, disagree, 0},
    {"mismatch_count_among_threads", 3, ON_HOST | ON_GPU | THREADS, disagree, 0},
    {"mismatch_algorithm", 4, ANYWHERE, disagree, 1},
    {"mismatch_empty", 2, ANYWHERE, disagree, 2},
    {"mismatch_type", 2, ANYWHERE, disagree, 3},
    {"mismatch_operator", 5, ANYWHERE, disagree, 4},
    {"mismatch_broadcast_root", 2, ANYWHERE, disagree, 5},
    {"mismatch_reduce_root", 3, ANYWHERE, disagree, 6},
    {"mismatch_collective", 3, ANYWHERE, disagree, 7},
    {"mismatch_broadcast_count", 3, ANYWHERE, disagree, 8},
    {"mismatch_short_receive", 2, ANYWHERE, differ_in_size, 512},
    {"mismatch_long_receive", 2, ANYWHERE, differ_in_size, 2048},
    {"mismatch_empty_receive", 2, ANYWHERE, differ_in_size, 0},
    {"mismatch_share", 2, ANYWHERE, differ_in_a_share},
    {"mismatch_unseen", 2, ANYWHERE, differ_unseen, 500},
    {"mismatch_off_record", 2, ON_HOST | ACROSS_HOSTS, differ_unseen, 3000},
    {"mismatch_without_waiting", 2, ANYWHERE, differ_without_waiting, BY_QUERY},
    {"mismatch_at_finalize", 2, ANYWHERE, differ_without_waiting, BY_FINALIZE},
    {"mismatch_at_destroy", 2, ANYWHERE, differ_until_destroyed},
    {"mismatch_with_stopped", 2, ACROSS_HOSTS, differ_from_stopped},
    {"mismatch_and_run_on", 2, ON_HOST | ACROSS_HOSTS, differ_and_run_on},
    {"mismatch_before_many_sends", 2, ON_HOST | ACROSS_HOSTS, differ_before_many_sends},
    {"mismatch_far_apart", 4, ON_HOST | ACROSS_HOSTS, differ_far_apart},
    {"copy_as_other_types", 3, ANYWHERE, copy_as_other_types},
    {0},
};
