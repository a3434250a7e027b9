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
