/* Puts and signals, and waits that can never be met. */
#include "windows_test.h"
#include <signal.h>

/* Each rank puts its first page into the next rank's second, and says on another channel when it may do so again. */
static void enqueue_ring(const struct rank *rank, const struct shared *shared, size_t word)
{
    int next = (rank->rank + 1) % rank->nranks, previous = (rank->rank + rank->nranks - 1) % rank->nranks;
    ncclWaitSignalDesc_t waits[] = {{1, previous, 0, 0}, {2, next, 31, 3}};
    MUST(rank, ncclWaitSignal(2, waits, rank->comm, rank->stream));
    MUST(rank, ncclPutSignal(shared->buffer.device + 4 * word, WORDS - word, ncclInt32, next, shared->window, PAGE, 0,
                             0, 0, rank->comm, rank->stream));
    for (int i = 0; i < 2; i++)
        MUST(rank, ncclSignal(previous, 31, 3, 0, rank->comm, rank->stream));
}

static void check_ring(struct rank *ranks, int nranks, const struct shared *shared, size_t word)
{
    for (int i = 0; i < nranks; i++) {
        rank_select(&ranks[i]);
        uint32_t found = word_at(&ranks[i], shared[i].buffer.device + PAGE);
        int previous = (ranks[i].rank + ranks[i].nranks - 1) % ranks[i].nranks;
        REQUIRE(&ranks[i], found == 1000000 * previous + word, "put %zu left %u", word, found);
    }
    job_barrier(ranks, nranks);
}

/* The waits come first in each group, and so would deadlock if it ran in order. */
void ring(struct rank *ranks, int nranks)
{
    struct shared shared[MOST_RANKS];
    for (int i = 0; i < nranks; i++) {
        rank_select(&ranks[i]);
        shared[i].buffer = numbered_buffer(&ranks[i], 2 * PAGE);
    }
    ncclGroupStart();
    for (int i = 0; i < nranks; i++)
        MUST(ranks, ncclCommWindowRegister(ranks[i].comm, shared[i].buffer.device, 2 * PAGE, &shared[i].window, 0));
    MUST(ranks, ncclGroupEnd());
    for (size_t word = 0; word < 20; word++) {
        if (ranks->rank == 0 && word == 3)
            sleep_seconds(0.05);
        ncclGroupStart();
        for (int i = 0; i < nranks; i++)
            enqueue_ring(&ranks[i], &shared[i], word);
        MUST(ranks, ncclGroupEnd());
        check_ring(ranks, nranks, shared, word);
    }
    for (int i = 0; i < nranks; i++)
        buffer_free(&ranks[i], &shared[i].buffer);
}

static void grouped_ring(const struct rank *rank, const struct shared *shared, size_t word)
{
    ncclGroupStart();
    enqueue_ring(rank, shared, word);
    MUST(rank, ncclGroupEnd());
}

void graphs(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, 2 * PAGE);
    void *graph;
    grouped_ring(rank, &shared, 1);
    check_ring(rank, nranks, &shared, 1);
    MUST(rank, runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    grouped_ring(rank, &shared, 7);
    MUST(rank, runtime_capture_end(&rank->gpu, rank->stream, &graph));
    job_barrier(rank, 1);
    for (size_t round = 0; round < 6; round++) {
        if (rank->rank == 0)
            sleep_seconds(0.01);
        if (round % 2)
            grouped_ring(rank, &shared, round);
        else
            MUST(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream));
        check_ring(rank, nranks, &shared, round % 2 ? round : 7);
    }
    runtime_graph_destroy(&rank->gpu, graph);
    unshare_all(rank, &shared);
}

static ncclResult_t put_bytes(const struct rank *rank, const void *from, size_t bytes, int peer,
                              const struct shared *to, size_t offset)
{
    return ncclPutSignal(from, bytes, ncclUint8, peer, to->window, offset, 0, 0, 0, rank->comm, rank->stream);
}

static ncclResult_t await_signals(const struct rank *rank, int count, int peer)
{
    return ncclWaitSignal(1, &(ncclWaitSignalDesc_t){count, peer}, rank->comm, rank->stream) ?: rank_wait(rank);
}

/* Every rank puts more than the network holds before it waits, and goes through a collective in between. The puts start
 * and end anywhere, and each overwrites the end of the one before. */
void long_puts(struct rank *rank, int nranks)
{
    static const size_t sizes[] = {1, 9 * MIB + 3, 0, 512 * KIB - 112, 512 * KIB - 111, 77, MIB};
    const size_t bytes = 12 * MIB;
    int next = (rank->rank + 1) % rank->nranks, previous = (rank->rank + rank->nranks - 1) % rank->nranks;
    struct shared shared = share(rank, bytes);
    struct buffer source = buffer_alloc(rank, BUFFER_PLAIN, bytes), sum = buffer_alloc(rank, BUFFER_PLAIN, 4);
    char *expected = malloc(bytes), *found = malloc(bytes);
    CHECK(expected && found);
    fetch(rank, expected, shared.buffer.device, bytes);
    for (size_t i = 0; i < bytes; i++)
        source.host[i] = (char)hash_mix(rank->rank, i);
    buffer_upload(rank, &source, bytes);
    job_barrier(rank, nranks);
    for (size_t put = 0, at = 5; put < COUNT_OF(sizes); at += sizes[put++] - 1) {
        OK(put_bytes(rank, source.device + put, sizes[put], next, &shared, at));
        for (size_t i = 0; i < sizes[put]; i++)
            expected[at + i] = (char)hash_mix(previous, put + i);
    }
    OK(ncclAllReduce(source.device, sum.device, 1, ncclUint8, ncclSum, rank->comm, rank->stream));
    OK(await_signals(rank, COUNT_OF(sizes), previous));
    fetch(rank, found, shared.buffer.device, bytes);
    CHECK(memcmp(found, expected, bytes) == 0);
    free(expected);
    free(found);
    unshare_all(rank, &shared);
    buffer_free(rank, &source);
    buffer_free(rank, &sum);
}

static void leave_before_rank_0(struct rank *rank, int nranks)
{
    if (rank->rank) {
        OK(ncclCommDestroy(rank->comm));
        rank->comm = NULL;
    }
    job_barrier(rank, nranks);
}

void signals_outlast_their_sender(struct rank *rank, int nranks)
{
    for (int i = 0; i < 50 * rank->rank; i++)
        OK(ncclSignal(0, 0, 0, 0, rank->comm, rank->stream));
    leave_before_rank_0(rank, nranks);
    if (rank->rank)
        return;
    sleep_seconds(0.1);
    OK(await_signals(rank, 50, 1));
    REFUSED(rank, await_signals(rank, 1, 1), ncclInvalidUsage, "sent 50 and then destroyed");
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

/* More than a socket holds, to a rank that has made no one-sided call. */
void puts_run_ahead(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, 8 * MIB);
    for (int i = 0; i < 4 * rank->rank; i++)
        OK(put_bytes(rank, shared.buffer.device, 8 * MIB, 0, &shared, 0) ?: rank_wait(rank));
    job_barrier(rank, nranks);
    if (rank->rank == 0)
        OK(await_signals(rank, 4, 1));
    CHECK(word_at(rank, shared.buffer.device + 8 * MIB - 4) == input_word(1, 2 * MIB - 1));
    unshare_all(rank, &shared);
}

/* The receiver leaves at any moment of the link's opening. */
void receiver_leaves_at_once(struct rank *rank, int nranks)
{
    for (int round = 0; round < 40; round++) {
        ncclComm_t copy;
        OK(ncclCommSplit(rank->comm, 0, 0, &copy, NULL));
        job_barrier(rank, nranks);
        if (rank->rank)
            usleep(25 * round);
        else
            OK(ncclSignal(1, 0, 0, 0, copy, NULL));
        OK(ncclCommDestroy(copy));
    }
}

static struct rank *exiting;

static void finish_wait(void)
{
    REFUSED(exiting, rank_wait(exiting), ncclRemoteError, "is exiting");
    job_barrier(exiting, 1);
    job_signal(exiting->job, exiting->rank, SIGKILL);
}

/* A handler that was installed before the proxy started runs after that has left the network. */
void wait_at_exit(struct rank *rank, int nranks)
{
    job_barrier(rank, nranks); /* the exit would fail a peer that is still in init */
    if (rank->rank == 0) {
        exiting = rank;
        atexit(finish_wait);
        OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1}, rank->comm, rank->stream));
        exit(1);
    }
    job_barrier(rank, nranks);
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

void receiver_leaves(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, 8 * MIB);
    OK(rank->rank ? await_signals(rank, 1, 0) : ncclSignal(1, 0, 0, 0, rank->comm, rank->stream));
    leave_before_rank_0(rank, nranks);
    for (int i = 0; i < 3 && !rank->rank; i++)
        OK(put_bytes(rank, shared.buffer.device, 8 * MIB, 1, &shared, 0) ?: rank_wait(rank));
    buffer_free(rank, &shared.buffer);
}

/* The window goes in the background, so the first puts may still find it. */
void put_after_deregistration(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, PAGE);
    if (rank->rank)
        OK(ncclCommWindowDeregister(rank->comm, shared.window));
    job_barrier(rank, nranks);
    ncclResult_t result = ncclSuccess;
    for (; result == ncclSuccess; sleep_seconds(0.01))
        result =
            (rank->rank ? ncclSuccess : put_bytes(rank, shared.buffer.device, 4, 1, &shared, 0)) ?: rank_wait(rank);
    REFUSED(rank, result, ncclInvalidUsage, "has deregistered");
    job_barrier(rank, nranks);
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
    buffer_free(rank, &shared.buffer);
}

void receiver_is_stopped(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, 8 * MIB);
    job_barrier(rank, nranks);
    if (rank->rank == 0) {
        ncclResult_t result = ncclSuccess;
        kill(job_pid(rank->job, 1), SIGSTOP);
        while (result == ncclSuccess)
            result = put_bytes(rank, shared.buffer.device, 8 * MIB, 1, &shared, 0) ?: rank_wait(rank);
        kill(job_pid(rank->job, 1), SIGCONT);
        REFUSED(rank, result, ncclTimeout, "s for rank 1 (");
    }
    job_barrier(rank, nranks);
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
    buffer_free(rank, &shared.buffer);
}

/* Rank 0 waits for a signal that never comes. */
static void expect_wait_to_fail(struct rank *rank, ncclResult_t code, const char *words)
{
    ncclResult_t result = ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1}, rank->comm, rank->stream);
    REFUSED(rank, result ?: rank_wait(rank), code, words);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

void sender_leaves(struct rank *rank, int nranks)
{
    (void)nranks;
    if (rank->rank == 0)
        expect_wait_to_fail(rank, ncclInvalidUsage, "destroyed the communicator");
}

void sender_dies(struct rank *rank, int nranks)
{
    job_barrier(rank, nranks);
    if (rank->rank == 0) {
        expect_wait_to_fail(rank, ncclRemoteError, "rank 1");
    } else {
        sleep_seconds(0.1);
        job_signal(rank->job, 1, SIGKILL);
    }
}

void sender_is_late(struct rank *rank, int nranks)
{
    job_barrier(rank, nranks);
    if (rank->rank == 0)
        expect_wait_to_fail(rank, ncclTimeout, "ncclWaitSignal for signal 1");
    job_barrier(rank, nranks);
}

/* As PyTorch does: it deregisters, and then aborts, while the stream waits. */
void abort_while_waiting(struct rank *rank, int nranks)
{
    struct shared shared = share(rank, PAGE);
    job_barrier(rank, nranks); /* the abort would fail a peer that is still registering */
    if (rank->rank == 0) {
        MUST(rank, ncclWaitSignal(1, &(ncclWaitSignalDesc_t){1, 1}, rank->comm, rank->stream));
        MUST(rank,
             ncclPutSignal(shared.buffer.device, 1, ncclInt32, 1, shared.window, 0, 0, 0, 0, rank->comm, rank->stream));
        MUST(rank, ncclCommWindowDeregister(rank->comm, shared.window));
        MUST(rank, ncclCommAbort(rank->comm));
        rank->comm = NULL;
        if (on_gpu(rank))
            MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    }
    job_barrier(rank, nranks);
    buffer_free(rank, &shared.buffer);
}
