/* What calls and communicators take from a GPU: launches, waits and memory. It counts on the stand-in for CUDA. */
#include "harness/runner.h"
#include "kernels/work.h"
#include "standin/tally.h"
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const struct tally *live_tally(const struct rank *rank)
{
    const struct tally *live = dlsym(dlopen("libcuda.so.1", RTLD_NOW), "standin_tally");
    REQUIRE(rank, live, "the driver is not the stand-in");
    return live;
}

/* The ranks are at rest on both sides of the reading. */
static struct tally read_tally(struct rank *rank)
{
    const struct tally *live = live_tally(rank);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    struct tally tally = {live->kernels, live->host_calls, live->waits_for_gpu, live->operations};
    job_barrier(rank, 1);
    return tally;
}

static void fill_with_ones(const struct rank *rank, struct buffer *buffer)
{
    for (size_t i = 0; i < buffer->bytes / sizeof(float); i++)
        ((float *)buffer->host)[i] = 1;
    buffer_upload(rank, buffer, buffer->bytes);
}

static void sum(const struct rank *rank, ncclComm_t comm, const struct buffer *buffer, size_t bytes)
{
    OK(ncclAllReduce(buffer->device, buffer->device, bytes / sizeof(float), ncclFloat, ncclSum, comm, rank->stream));
}

static void *capture_sum(const struct rank *rank, const struct buffer *buffer, size_t bytes)
{
    void *graph;
    OK(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    sum(rank, rank->comm, buffer, bytes);
    OK(runtime_capture_end(&rank->gpu, rank->stream, &graph));
    return graph;
}

static void expect_all(const struct rank *rank, struct buffer *buffer, size_t bytes, float value)
{
    buffer_download(rank, buffer, bytes);
    OK(rank_wait(rank));
    for (size_t i = 0; i < bytes / sizeof(float); i++)
        REQUIRE(rank, ((float *)buffer->host)[i] == value, "element %zu is not %g", i, value);
}

static void free_at_rest(struct rank *rank, struct buffer *buffer)
{
    job_barrier(rank, 1);
    buffer_free(rank, buffer);
}

/* The graphs are kept to the end, since the driver releases one with a host call. */
BODY(one_launch)
{
    void *graphs[3] = {0};
    const size_t sizes[] = {KIB, 32 * KIB, MIB};
    long most_kernels = rank->job->layout == AS_THREADS ? rank->nranks : 1;
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, MIB);
    job_barrier(rank, 1);
    sum(rank, rank->comm, &data, MIB);
    for (int replayed = 0; replayed < 2; replayed++) {
        for (size_t i = 0; i < COUNT_OF(sizes); i++) {
            graphs[i] = replayed ? capture_sum(rank, &data, sizes[i]) : NULL;
            fill_with_ones(rank, &data);
            struct tally before = read_tally(rank);
            if (replayed)
                OK(runtime_graph_launch(&rank->gpu, graphs[i], rank->stream));
            else
                sum(rank, rank->comm, &data, sizes[i]);
            struct tally after = read_tally(rank);
            long kernels = after.kernels - before.kernels;
            long host_calls = after.host_calls - before.host_calls, waits = after.waits_for_gpu - before.waits_for_gpu;
            REQUIRE(rank, kernels >= 1 && kernels <= most_kernels && !host_calls && !waits,
                    "%s of %zu bytes took %ld kernels, %ld host calls and %ld waits for the GPU",
                    replayed ? "a replay" : "a call", sizes[i], kernels, host_calls, waits);
            expect_all(rank, &data, sizes[i], 2);
        }
    }
    for (size_t i = 0; i < COUNT_OF(graphs); i++)
        runtime_graph_destroy(&rank->gpu, graphs[i]);
    free_at_rest(rank, &data);
}

/* Rows of ones sum to 2, which the residual makes 3. */
BODY(the_fused_call_is_one_launch)
{
    enum { WIDTH = 4096, MOST_ROWS = 32, FLOATS = MOST_ROWS * WIDTH };
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, (2 * FLOATS + WIDTH) * sizeof(float));
    float *residual = (float *)buffer.device, *data = residual + FLOATS;
    for (size_t rows = 1; rows <= MOST_ROWS; rows *= MOST_ROWS) {
        fill_with_ones(rank, &buffer);
        struct tally before = read_tally(rank);
        OK(tuttiAllReduceAddRMSNorm(data, data, residual, data + FLOATS, rows, WIDTH, 0, ncclFloat, rank->comm,
                                    rank->stream));
        long kernels = read_tally(rank).kernels - before.kernels;
        REQUIRE(rank, kernels == 1, "%zu rows took %ld kernels", rows, kernels);
        expect_all(rank, &buffer, rows * WIDTH * sizeof(float), 3);
    }
    free_at_rest(rank, &buffer);
}

/* The count is read before the wait, during which the watchdog may fetch a rank's progress. */
static long operations_to_pass(struct rank *rank, struct buffer *data, size_t bytes)
{
    struct tally before = read_tally(rank);
    if (rank->rank == 0)
        OK(ncclSend(data->device, bytes, ncclChar, 1, rank->comm, rank->stream));
    else
        OK(ncclRecv(data->device, bytes, ncclChar, 0, rank->comm, rank->stream));
    return live_tally(rank)->operations - before.operations;
}

/* One such fetch may still fall within a call. */
BODY(a_long_send_enqueues_no_more)
{
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, 64 * MIB);
    if (rank->rank == 0)
        fill_with_ones(rank, &data);
    operations_to_pass(rank, &data, KIB);
    long small = operations_to_pass(rank, &data, KIB), large = operations_to_pass(rank, &data, data.bytes);
    REQUIRE(rank, small >= 1 && small <= 2 && large <= 2, "1 KiB took %ld stream operations, and 64 MiB %ld", small,
            large);
    expect_all(rank, &data, data.bytes, 1);
    free_at_rest(rank, &data);
}

/* Rank 0 swaps a word with every rank, itself too, which is more channels than a block polls at once. */
static void more_channels_than_moves(struct rank *ranks, int nranks)
{
    enum { RANKS = TRANSFER_LANES * GPU_MAX_RANKS + 2 };
    struct buffer words[RANKS];
    REQUIRE(ranks, nranks == RANKS, "the case needs %d ranks", RANKS);
    for (int i = 0; i < nranks; i++) {
        words[i] = buffer_alloc(&ranks[i], BUFFER_PLAIN, sizeof(int[2][RANKS]));
        for (int peer = 0; peer < 2 * RANKS; peer++)
            ((int *)words[i].host)[peer] = 1000 * i + peer;
        buffer_upload(&ranks[i], &words[i], words[i].bytes);
    }
    MUST(ranks, ncclGroupStart());
    for (const struct rank *rank = ranks; rank < ranks + nranks; rank++) {
        int *sent = (int *)words[rank->rank].device, *received = sent + RANKS;
        for (int peer = 0; peer < (rank == ranks ? nranks : 1); peer++) {
            OK(ncclSend(sent + peer, 1, ncclInt, peer, rank->comm, rank->stream));
            OK(ncclRecv(received + peer, 1, ncclInt, peer, rank->comm, rank->stream));
        }
    }
    MUST(ranks, ncclGroupEnd());
    for (const struct rank *rank = ranks; rank < ranks + nranks; rank++) {
        struct buffer *own = &words[rank->rank];
        rank_select(rank);
        buffer_download(rank, own, own->bytes);
        OK(rank_wait(rank));
        for (int peer = 0; peer < (rank == ranks ? nranks : 1); peer++)
            REQUIRE(rank, ((int *)own->host)[RANKS + peer] == 1000 * peer + rank->rank, "rank %d's word is wrong",
                    peer);
    }
    for (int i = 0; i < nranks; i++)
        buffer_free(&ranks[i], &words[i]);
}

static size_t memory_left(struct rank *rank)
{
    size_t bytes;
    job_barrier(rank, 1);
    OK(runtime_memory_left(&rank->gpu, &bytes));
    job_barrier(rank, 1);
    return bytes;
}

BODY(many_communicators)
{
    ncclComm_t comms[32];
    uint64_t reported = 0, bytes;
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, KIB);
    size_t before = memory_left(rank);
    for (size_t i = 0; i < COUNT_OF(comms); i++) {
        OK(ncclCommSplit(rank->comm, 0, 0, &comms[i], NULL));
        fill_with_ones(rank, &data);
        sum(rank, comms[i], &data, KIB);
        expect_all(rank, &data, KIB, 2);
        OK(ncclCommMemStats(comms[i], ncclStatGpuMemTotal, &bytes));
        reported += bytes;
    }
    size_t taken = before - memory_left(rank);
    REQUIRE(rank, taken == reported && taken <= COUNT_OF(comms) * 32 * MIB, "they take %zu bytes, and report %lu",
            taken, reported);
    for (size_t i = 0; i < COUNT_OF(comms); i++)
        OK(ncclCommDestroy(comms[i]));
    /* Another thread may do the freeing. The job's deadline ends this wait. */
    rank_doing(rank, "waiting for the memory to come back");
    for (size_t left = 0; left < before; sleep_seconds(0.002))
        OK(runtime_memory_left(&rank->gpu, &left));
    free_at_rest(rank, &data);
}

/* Freeing waits for the whole GPU, while the other rank goes on to its next call. */
BODY(free_between_calls)
{
    enum { ROUNDS = 16 };
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, KIB);
    job_barrier(rank, 1);
    sum(rank, rank->comm, &data, KIB);
    fill_with_ones(rank, &data);
    struct tally before = read_tally(rank);
    for (int round = 0; round < ROUNDS; round++) {
        if (round % 2 == rank->rank) {
            void *pinned;
            OK(runtime_alloc(&rank->gpu, MEMORY_PINNED, KIB, &pinned));
            sleep_seconds(0.005);
            runtime_free(&rank->gpu, MEMORY_PINNED, pinned);
        }
        sum(rank, rank->comm, &data, KIB);
    }
    long waits = read_tally(rank).waits_for_gpu - before.waits_for_gpu;
    REQUIRE(rank, waits == ROUNDS, "%d frees made %ld waits for the GPU", ROUNDS, waits);
    expect_all(rank, &data, KIB, 1 << ROUNDS);
    free_at_rest(rank, &data);
}

/* The library does not see a replay, so it cannot keep this free from waiting for a kernel that waits for rank 1. */
BODY(free_before_a_replay)
{
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, KIB);
    job_barrier(rank, 1);
    void *graph = capture_sum(rank, &data, KIB);
    job_barrier(rank, 1);
    if (rank->rank == 0)
        OK(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    job_barrier(rank, 1);
    if (rank->rank == 1)
        buffer_free(rank, &data);
    ncclResult_t result = rank_wait(rank);
    const char *text = ncclGetLastError(rank->comm);
    if (rank->rank == 0) {
        REQUIRE(rank, result == ncclTimeout && strstr(text, "rank 1 ("), "got %d: %s", result, text);
        buffer_free(rank, &data);
    }
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
}

static const struct test_case cases[] = {
    CASE(one_launch, .nranks = 2, .layout = AS_PROCESSES, .devices = "cuda", .settings = "STANDIN_DEVICES=2"),
    CASE(one_launch, .nranks = 2, .layout = AS_THREADS, .devices = "cuda"),
    CASE(the_fused_call_is_one_launch, .nranks = 2, .devices = "cuda", .settings = "STANDIN_DEVICES=2"),
    CASE(the_fused_call_is_one_launch, .nranks = 2, .devices = "cuda", .hosts = "1", .settings = "STANDIN_DEVICES=2"),
    CASE(a_long_send_enqueues_no_more, .nranks = 2, .devices = "cuda", .settings = "STANDIN_DEVICES=2"),
    CASE(a_long_send_enqueues_no_more, .nranks = 2, .devices = "cuda",
         .settings = "STANDIN_DEVICES=2 NCCL_P2P_DISABLE=1"),
    CASE(a_long_send_enqueues_no_more, .nranks = 2, .devices = "cuda", .hosts = "1", .settings = "STANDIN_DEVICES=2"),
    CASE(more_channels_than_moves, .nranks = 66, .layout = AS_GROUP, .devices = "cuda",
         .settings = "STANDIN_DEVICES=8 NCCL_MAX_CTAS=1 TUTTI_GPU_STAGING=128K"),
    CASE(many_communicators, .nranks = 2, .layout = AS_PROCESSES, .devices = "cuda"),
    CASE(many_communicators, .nranks = 2, .layout = AS_THREADS, .devices = "cuda", .settings = "STANDIN_DEVICES=2"),
    CASE(free_between_calls, .nranks = 2, .layout = AS_THREADS, .devices = "cuda"),
    CASE(free_before_a_replay, .nranks = 2, .layout = AS_THREADS, .devices = "cuda", .settings = "TUTTI_TIMEOUT=2"),
};

int main(int argc, char **argv)
{
    setenv("TUTTI_TIMEOUT", "0", 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
