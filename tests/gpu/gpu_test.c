/* What the matrix leaves out of the GPU engine: streams, graphs, the shapes of groups, and memory. */
#include "harness/runner.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 20000, MOST_TRANSFERS = 16384 };

static struct buffer words_in(struct rank *rank, enum buffer_kind kind, size_t count, uint32_t first)
{
    struct buffer buffer = buffer_alloc(rank, kind, count * sizeof(uint32_t));
    for (size_t i = 0; i < count; i++)
        ((uint32_t *)buffer.host)[i] = first + i;
    buffer_upload(rank, &buffer, buffer.bytes);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, 1);
    return buffer;
}

static struct buffer words_of(struct rank *rank, size_t count, uint32_t first)
{
    return words_in(rank, BUFFER_PLAIN, count, first);
}

static struct buffer window_of(struct rank *rank, size_t count, uint32_t first, ncclWindow_t *window)
{
    struct buffer buffer = words_in(rank, BUFFER_MEM_ALLOC, count, first);
    MUST(rank, ncclCommWindowRegister(rank->comm, buffer.device, buffer.bytes, window, NCCL_WIN_COLL_SYMMETRIC));
    return buffer;
}

/* Holds the stream back until the gate's word is 1. */
static void hold(const struct rank *rank, void *stream, const struct buffer *gate)
{
    *(_Atomic uint32_t *)gate->device = 0;
    MUST(rank, runtime_stream_values(&rank->gpu, stream, &(struct stream_value){VALUE_WAIT_EQUAL, 1, gate->device}, 1));
}

/* Requires that word i is (first + i) * factor, and frees the buffer. */
static void expect_words(struct rank *rank, struct buffer *buffer, uint32_t first, uint32_t factor)
{
    buffer_download(rank, buffer, buffer->bytes);
    MUST(rank, rank_wait(rank));
    const uint32_t *words = (const uint32_t *)buffer->host;
    for (uint32_t i = 0; i < buffer->bytes / sizeof *words; i++)
        REQUIRE(rank, words[i] == (first + i) * factor, "word %u is %u, not %u", i, words[i], (first + i) * factor);
    job_barrier(rank, 1);
    buffer_free(rank, buffer);
    job_barrier(rank, 1);
}

static void sum(const struct rank *rank, const struct buffer *from, const struct buffer *to, void *stream)
{
    MUST(rank, ncclAllReduce(from->device, to->device, from->bytes / 4, ncclUint32, ncclSum, rank->comm, stream));
}

static void *capture_sum(const struct rank *rank, const struct buffer *from, const struct buffer *to)
{
    void *graph;
    MUST(rank, runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    sum(rank, from, to, rank->stream);
    MUST(rank, runtime_capture_end(&rank->gpu, rank->stream, &graph));
    return graph;
}

/* The first sum is held back, and nothing but the communicator makes the second, on another stream, wait for it. */
static void sum_twice(struct rank *rank, bool replay_first, bool replay_second)
{
    struct buffer gate = buffer_alloc(rank, BUFFER_PINNED, sizeof(uint32_t));
    struct buffer input = words_of(rank, WORDS, 1), middle = words_of(rank, WORDS, 0),
                  output = words_of(rank, WORDS, 0);
    void *held, *first = replay_first ? capture_sum(rank, &input, &middle) : NULL, *second = NULL;
    MUST(rank, runtime_stream_create(&rank->gpu, &held));
    job_barrier(rank, 1);
    hold(rank, held, &gate);
    if (first)
        MUST(rank, runtime_graph_launch(&rank->gpu, first, held));
    else
        sum(rank, &input, &middle, held);
    runtime_stream_destroy(&rank->gpu, held);
    if (replay_second)
        MUST(rank, runtime_graph_launch(&rank->gpu, second = capture_sum(rank, &middle, &output), rank->stream));
    else
        sum(rank, &middle, &output, rank->stream);
    sleep_seconds(0.05);
    *(_Atomic uint32_t *)gate.device = 1;
    expect_words(rank, &output, 1, rank->nranks * rank->nranks);
    expect_words(rank, &middle, 1, rank->nranks);
    expect_words(rank, &input, 1, 1);
    buffer_free(rank, &gate);
    runtime_graph_destroy(&rank->gpu, first);
    runtime_graph_destroy(&rank->gpu, second);
    job_barrier(rank, 1);
}

BODY(streams)
{
    sum_twice(rank, false, false);
    sum_twice(rank, false, true);
    sum_twice(rank, true, false);
    sum_twice(rank, true, true);
}

/* A replay is held back between its two sums, and a call on another stream must wait for both. With `interleaved`,
 * another graph is captured between them. */
static void sum_after_a_held_graph(struct rank *rank, bool interleaved)
{
    struct buffer gate = buffer_alloc(rank, BUFFER_PINNED, sizeof(uint32_t));
    struct buffer first = words_of(rank, WORDS, 1), second = words_of(rank, WORDS, 0), third = words_of(rank, WORDS, 0);
    void *held, *graph, *other = NULL;
    MUST(rank, runtime_stream_create(&rank->gpu, &held));
    MUST(rank, runtime_capture_begin(&rank->gpu, held, CAPTURE_RELAXED));
    sum(rank, &first, &first, held);
    if (interleaved)
        other = capture_sum(rank, &third, &third);
    hold(rank, held, &gate);
    sum(rank, &first, &second, held);
    MUST(rank, runtime_capture_end(&rank->gpu, held, &graph));
    job_barrier(rank, 1);
    MUST(rank, runtime_graph_launch(&rank->gpu, graph, held));
    sum(rank, &second, &third, rank->stream);
    sleep_seconds(0.05);
    *(_Atomic uint32_t *)gate.device = 1;
    uint32_t n = rank->nranks;
    expect_words(rank, &third, 1, n * n * n);
    expect_words(rank, &second, 1, n * n);
    expect_words(rank, &first, 1, n);
    buffer_free(rank, &gate);
    runtime_graph_destroy(&rank->gpu, graph);
    runtime_graph_destroy(&rank->gpu, other);
    runtime_stream_destroy(&rank->gpu, held);
    job_barrier(rank, 1);
}

BODY(graph_of_two_calls)
{
    sum_after_a_held_graph(rank, false);
    sum_after_a_held_graph(rank, true);
}

/* An odd number of each between the other's, so that no count kept on the host stays in step by luck. */
BODY(replays_among_calls)
{
    struct buffer words = words_of(rank, 100, 1);
    void *graph = capture_sum(rank, &words, &words);
    job_barrier(rank, 1);
    uint32_t factor = 1;
    for (int i = 0; i < 300; i++, factor *= rank->nranks) {
        if (i % 7 % 4 == 0)
            sum(rank, &words, &words, rank->stream);
        else
            MUST(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream));
    }
    expect_words(rank, &words, 1, factor);
    runtime_graph_destroy(&rank->gpu, graph);
}

/* A call repeats the buffers of the last call, but a replay has named others since. */
BODY(replay_between_windows)
{
    ncclWindow_t windows[2];
    struct buffer called = window_of(rank, WORDS, 1, &windows[0]), replayed = window_of(rank, WORDS, 2, &windows[1]);
    void *graph = capture_sum(rank, &replayed, &replayed);
    job_barrier(rank, 1);
    sum(rank, &called, &called, rank->stream);
    MUST(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream));
    sum(rank, &called, &called, rank->stream);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
    for (int i = 0; i < 2; i++)
        MUST(rank, ncclCommWindowDeregister(rank->comm, windows[i]));
    expect_words(rank, &called, 1, rank->nranks * rank->nranks);
    expect_words(rank, &replayed, 2, rank->nranks);
}

/* The abort lets rank 1 run on to the call's short last round, while rank 0 has yet to lead the long first one. */
BODY(abort_ahead_of_the_leader)
{
    enum { SUMMED = 10 << 20, ALL = 16 << 20 };
    ncclWindow_t window;
    struct buffer gate = buffer_alloc(rank, BUFFER_PINNED, sizeof(uint32_t)), words = window_of(rank, ALL, 0, &window);
    struct buffer part = {.device = words.device, .bytes = SUMMED * sizeof(uint32_t)};
    sum(rank, &part, &part, rank->stream);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, 1);
    if (rank->rank == 0)
        hold(rank, rank->stream, &gate);
    sum(rank, &part, &part, rank->stream);
    for (int turn = 1; turn >= 0; turn--) {
        job_barrier(rank, 1);
        if (rank->rank != turn)
            continue;
        *(_Atomic uint32_t *)gate.device = 1;
        MUST(rank, ncclCommAbort(rank->comm));
        rank->comm = NULL;
        MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    }
    job_barrier(rank, 1);
    buffer_download(rank, &words, words.bytes);
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    for (uint32_t i = SUMMED; i < ALL; i++)
        REQUIRE(rank, ((uint32_t *)words.host)[i] == i, "word %u, past the call's buffer, has changed", i);
    job_barrier(rank, 1);
    buffer_free(rank, &words);
    buffer_free(rank, &gate);
}

BODY(replay_after_abort)
{
    struct buffer words = words_of(rank, WORDS, 1);
    void *graph = capture_sum(rank, &words, &words);
    job_barrier(rank, 1);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
    job_barrier(rank, 1);
    if (rank->rank == 1)
        MUST(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream));
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
    buffer_free(rank, &words);
}

/* Rank 0 posts both its ends of a ring at once, and the others pass the message on. Either end may have to go first. */
BODY(peers_progress_apart)
{
    int n = rank->nranks;
    for (int step = 1; step < n; step += n - 2) {
        int next = (rank->rank + step) % n, previous = (rank->rank + n - step) % n;
        struct buffer sent = words_of(rank, WORDS, 7), received = words_of(rank, WORDS, 0);
        if (rank->rank == 0)
            MUST(rank, ncclGroupStart());
        MUST(rank, ncclRecv(received.device, WORDS, ncclUint32, previous, rank->comm, rank->stream));
        MUST(rank, ncclSend((rank->rank ? received : sent).device, WORDS, ncclUint32, next, rank->comm, rank->stream));
        if (rank->rank == 0)
            MUST(rank, ncclGroupEnd());
        expect_words(rank, &received, 7, 1);
        expect_words(rank, &sent, 7, 1);
    }
}

static ncclResult_t pass_words(struct rank *rank, int count, const struct buffer *sent, const struct buffer *received)
{
    int n = rank->nranks;
    MUST(rank, ncclGroupStart());
    for (int i = 0; i < count; i++) {
        MUST(rank, ncclSend(sent->device + 4 * i, 1, ncclUint32, (rank->rank + i) % n, rank->comm, rank->stream));
        MUST(rank,
             ncclRecv(received->device + 4 * i, 1, ncclUint32, (rank->rank + n - i % n) % n, rank->comm, rank->stream));
    }
    return ncclGroupEnd();
}

BODY(long_groups)
{
    enum { COUNT = 100, TOO_MANY = MOST_TRANSFERS / 2 + 1 };
    struct buffer sent = words_of(rank, TOO_MANY, 5), received = words_of(rank, COUNT, 0);
    MUST(rank, pass_words(rank, COUNT, &sent, &received));
    expect_words(rank, &received, 5, 1);
    if (rank->rank == 0) {
        REQUIRE(rank, pass_words(rank, TOO_MANY, &sent, &sent) == ncclInvalidUsage, "a group over the limit was taken");
        REQUIRE(rank, strstr(ncclGetLastError(rank->comm), "the limit is 16384"), "%s", ncclGetLastError(rank->comm));
    }
    job_barrier(rank, 1);
    buffer_free(rank, &sent);
}

static uint64_t memory_held(const struct rank *rank)
{
    uint64_t bytes;
    MUST(rank, ncclCommMemStats(rank->comm, ncclStatGpuMemTotal, &bytes));
    return bytes;
}

BODY(memory)
{
    enum { LARGE = 3 << 20 };
    uint64_t fresh = memory_held(rank);
    REQUIRE(rank, fresh <= 32 * MIB, "a new communicator holds %lu bytes", fresh);
    bool grows = rank->job->layout == AS_PROCESSES && runtime_count_devices(rank->gpu.kind) < rank->nranks;
    for (int i = 0; i < 2; i++) {
        struct buffer words = words_of(rank, LARGE, 1);
        sum(rank, &words, &words, rank->stream);
        expect_words(rank, &words, 1, rank->nranks);
        uint64_t held = memory_held(rank);
        REQUIRE(rank, (held > fresh) == grows && held <= 64 * MIB, "it has gone from %lu to %lu bytes", fresh, held);
        MUST(rank, ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
        REQUIRE(rank, memory_held(rank) == fresh, "suspension has left %lu bytes", memory_held(rank));
        MUST(rank, ncclCommResume(rank->comm));
    }
}

/* Neighbours name the two communicators in opposite orders. */
BODY(two_communicators)
{
    ncclComm_t comms[2] = {rank->comm};
    MUST(rank, ncclCommSplit(rank->comm, 0, -rank->rank, &comms[1], NULL));
    struct buffer words[] = {words_of(rank, WORDS, 1), words_of(rank, WORDS, 2)};
    MUST(rank, ncclGroupStart());
    for (int i = rank->rank; i < rank->rank + 2; i++)
        MUST(rank, ncclAllReduce(words[i % 2].device, words[i % 2].device, WORDS, ncclUint32, ncclSum, comms[i % 2],
                                 rank->stream));
    MUST(rank, ncclGroupEnd());
    for (int i = 0; i < 2; i++)
        expect_words(rank, &words[i], 1 + i, rank->nranks);
    MUST(rank, ncclCommDestroy(comms[1]));
}

/* Destroying one communicator must not wait for another's kernel, which may be waiting for the destroyer. */
BODY(destroy_beside_a_wait)
{
    ncclComm_t other;
    MUST(rank, ncclCommSplit(rank->comm, 0, 0, &other, NULL));
    struct buffer words = words_of(rank, WORDS, 1);
    if (rank->rank != 0)
        sum(rank, &words, &words, rank->stream);
    job_barrier(rank, 1);
    MUST(rank, ncclCommDestroy(other));
    job_barrier(rank, 1);
    if (rank->rank == 0)
        sum(rank, &words, &words, rank->stream);
    expect_words(rank, &words, 1, rank->nranks);
}

/* Rank 0 is early with a download that waits for its kernel, and the others then upload and free, which waits for the
 * GPU. */
BODY(one_rank_early)
{
    struct buffer spare = words_of(rank, 1, 0), words = words_of(rank, 10 * WORDS, 1);
    if (rank->rank != 0) {
        sleep_seconds(0.02);
        buffer_upload(rank, &words, words.bytes);
        buffer_free(rank, &spare);
    }
    sum(rank, &words, &words, rank->stream);
    expect_words(rank, &words, 1, rank->nranks);
    if (rank->rank == 0)
        buffer_free(rank, &spare);
}

BODY(default_stream)
{
    void *own = rank->stream;
    rank->stream = NULL;
    struct buffer sent = words_of(rank, 30, 1), received = words_of(rank, 30, 0);
    for (int i = 0; i < 2; i++)
        sum(rank, &sent, &sent, NULL);
    MUST(rank, pass_words(rank, 30, &sent, &received));
    expect_words(rank, &received, 1, rank->nranks * rank->nranks);
    buffer_free(rank, &sent);
    rank->stream = own;
}

/* The last barrier keeps one thread's clean-up out of another's idle second. */
BODY(an_idle_communicator_sleeps)
{
    struct buffer words = words_of(rank, WORDS, 1);
    sum(rank, &words, &words, rank->stream);
    expect_words(rank, &words, 1, rank->nranks);
    double before = processor_seconds();
    sleep_seconds(1);
    double used = processor_seconds() - before;
    job_barrier(rank, 1);
    printf("rank %d of %d: %.1f ms of processor time in an idle second\n", rank->rank, rank->nranks, used * 1e3);
    fflush(stdout);
    REQUIRE(rank, used < 0.05, "an idle second took %g s of processor time", used);
}

static const struct test_case cases[] = {
    CASE_ON(ON_GPU, streams, .nranks = 2),
    CASE_ON(ON_CUDA, graph_of_two_calls, .nranks = 2), /* HIP cannot capture a wait */
    CASE_ON(ON_GPU, replays_among_calls, .nranks = 3),
    CASE_ON(ON_GPU, replay_between_windows, .nranks = 2),
    CASE_ON(ON_GPU, abort_ahead_of_the_leader, .nranks = 2),
    CASE_ON(ON_GPU, replay_after_abort, .nranks = 2),
    CASE_ON(ON_GPU, peers_progress_apart, .nranks = 3),
    CASE_ON(ON_GPU, long_groups, .nranks = 3),
    CASE_ON(ON_GPU, memory, .nranks = 2),
    CASE_ON(ON_GPU, two_communicators, .nranks = 3),
    CASE_ON(ON_GPU, destroy_beside_a_wait, .nranks = 2),
    CASE_ON(ON_GPU, one_rank_early, .nranks = 3),
    CASE_ON(ON_GPU, default_stream, .nranks = 3),
    CASE_ON(ON_GPU, an_idle_communicator_sleeps, .nranks = 2),
    CASE_ON(ON_GPU, an_idle_communicator_sleeps, .nranks = 4),
};

int main(int argc, char **argv)
{
    runner_parse(argc, argv, "", "");
    setenv("TUTTI_GPU_STAGING", "64M", 1);
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        for (struct test_case test = cases[i]; test.job.layout <= AS_THREADS; test.job.layout++)
            runner_add(&test);
    return runner_finish();
}
