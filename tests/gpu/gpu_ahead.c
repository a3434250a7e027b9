/* Senders and roots run ahead of their receivers on every path between GPUs. A call that fails to is still waiting at
 * the job's deadline, since its receivers start only once it has ended. */
#include "harness/runner.h"
#include <stdlib.h>
#include <string.h>

enum { AHEAD_BYTES = 256 * KIB };

static char byte_of(int sender, size_t at)
{
    return (char)hash_mix(sender + 1, at);
}

/* Room for a block to each rank, and then for one that is received. */
static struct buffer prepare(struct rank *rank)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, (size_t)(rank->nranks + 1) * AHEAD_BYTES);
    for (size_t at = 0; at < buffer.bytes; at++)
        buffer.host[at] = byte_of(rank->rank, at);
    buffer_upload(rank, &buffer, buffer.bytes);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    return buffer;
}

static char *inbox(const struct buffer *buffer)
{
    return buffer->device + buffer->bytes - AHEAD_BYTES;
}

static void expect_bytes(struct rank *rank, const struct buffer *buffer, int sender, size_t from, size_t bytes)
{
    rank_doing(rank, "receiving %zu bytes from rank %d", bytes, sender);
    buffer_download(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    const char *got = buffer->host + buffer->bytes - AHEAD_BYTES;
    for (size_t at = 0; at < bytes; at++)
        REQUIRE(rank, got[at] == byte_of(sender, from + at), "byte %zu is wrong", at);
}

/* With `apart`, no rank receives until all sends have ended. */
static void send_then_receive(struct rank *rank, const struct buffer *buffer, size_t from, size_t bytes, int count,
                              bool apart)
{
    int n = rank->nranks, next = (rank->rank + 1) % n, previous = (rank->rank + n - 1) % n;
    rank_doing(rank, "sending %d times %zu bytes", count, bytes);
    for (int i = 0; i < count; i++)
        OK(ncclSend(buffer->device + from + i * bytes, bytes, ncclChar, next, rank->comm, rank->stream));
    if (apart) {
        OK(rank_wait(rank));
        job_barrier(rank, 1);
    }
    for (int i = 0; i < count; i++)
        OK(ncclRecv(inbox(buffer) + i * bytes, bytes, ncclChar, previous, rank->comm, rank->stream));
    expect_bytes(rank, buffer, previous, from, count * bytes);
    job_barrier(rank, 1);
}

static void root_first(struct rank *rank, const struct buffer *buffer, int root, size_t bytes, bool scatters)
{
    rank_doing(rank, "in a %s of %zu bytes from rank %d", scatters ? "scatter" : "broadcast", bytes, root);
    if (rank->rank != root)
        job_barrier(rank, 1);
    OK((scatters ? ncclScatter : ncclBroadcast)(buffer->device, inbox(buffer), bytes, ncclChar, root, rank->comm,
                                                rank->stream));
    OK(rank_wait(rank));
    if (rank->rank == root)
        job_barrier(rank, 1);
    expect_bytes(rank, buffer, root, scatters ? rank->rank * bytes : 0, bytes);
    job_barrier(rank, 1);
}

static void outlive_sender(struct rank *rank, struct buffer *buffer, bool exits)
{
    rank_doing(rank, "sending, or waiting for the sender to go");
    if (rank->rank == 0) {
        OK(ncclSend(buffer->device + 7, AHEAD_BYTES, ncclChar, 1, rank->comm, rank->stream));
        OK(rank_wait(rank));
    }
    if (rank->rank == 0 && !exits) {
        OK(ncclCommDestroy(rank->comm));
        rank->comm = NULL;
    }
    job_barrier(rank, 1);
    if (rank->rank == 0 && exits)
        exit(0);
    if (rank->rank == 1) {
        /* Time for the news to come, and for the watchdog to see it. */
        sleep_seconds(0.3);
        OK(ncclRecv(inbox(buffer), AHEAD_BYTES, ncclChar, 0, rank->comm, rank->stream));
        expect_bytes(rank, buffer, 0, 7, AHEAD_BYTES);
    }
    if (!exits)
        job_barrier(rank, 1);
    buffer_free(rank, buffer);
}

/* The odd sizes leave a FIFO's ring at different places. */
BODY(runs_ahead)
{
    struct buffer buffer = prepare(rank);
    send_then_receive(rank, &buffer, 0, KIB, 1, false);
    send_then_receive(rank, &buffer, 16, AHEAD_BYTES, 1, true);
    send_then_receive(rank, &buffer, 32, AHEAD_BYTES - 1001, 1, true);
    send_then_receive(rank, &buffer, 48, 1000, 4, true);
    root_first(rank, &buffer, 0, 100, false);
    root_first(rank, &buffer, rank->nranks - 1, AHEAD_BYTES, false);
    root_first(rank, &buffer, 0, AHEAD_BYTES / rank->nranks, true);
    outlive_sender(rank, &buffer, false);
}

BODY(sender_exits)
{
    struct buffer buffer = prepare(rank);
    outlive_sender(rank, &buffer, true);
}

/* One rank's broadcast would run ahead and the other's would not, so they wait in different places. */
BODY(sizes_on_both_sides)
{
    struct buffer buffer = prepare(rank);
    size_t bytes = AHEAD_BYTES + (rank->rank == (rank->job->context != NULL));
    ncclResult_t result = ncclBroadcast(buffer.device, buffer.device, bytes, ncclChar, 0, rank->comm, rank->stream);
    rank_doing(rank, "waiting to hear of the mismatch");
    for (; result == ncclSuccess; sleep_seconds(0.001))
        result = rank_wait(rank);
    const char *text = ncclGetLastError(rank->comm);
    REQUIRE(rank, result == ncclInvalidUsage && strstr(text, "count=262144") && strstr(text, "count=262145"),
            "got %d: %s", result, text);
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

/* One thread drives both ranks. Rank 0's broadcast is a group of its own, so in the next group their first calls
 * differ. */
static void receivers_catch_up(struct rank *ranks, int nranks)
{
    struct buffer buffers[2];
    REQUIRE(ranks, nranks == COUNT_OF(buffers), "the case needs two ranks");
    for (int i = 0; i < nranks; i++) {
        buffers[i] = buffer_alloc(&ranks[i], BUFFER_PLAIN, 2 * sizeof(int));
        ((int *)buffers[i].host)[0] = ((int *)buffers[i].host)[1] = 1 + i;
        buffer_upload(&ranks[i], &buffers[i], buffers[i].bytes);
    }
    MUST(ranks, ncclBcast(buffers[0].device, 1, ncclInt, 0, ranks[0].comm, ranks[0].stream));
    MUST(ranks, ncclGroupStart());
    MUST(ranks, ncclBcast(buffers[1].device, 1, ncclInt, 0, ranks[1].comm, ranks[1].stream));
    for (int i = 0; i < nranks; i++)
        MUST(ranks,
             ncclAllReduce(buffers[i].device, buffers[i].device, 2, ncclInt, ncclSum, ranks[i].comm, ranks[i].stream));
    MUST(ranks, ncclGroupEnd());
    for (const struct rank *rank = ranks; rank < ranks + nranks; rank++) {
        const struct buffer *buffer = &buffers[rank->rank];
        rank_select(rank);
        buffer_download(rank, buffer, buffer->bytes);
        OK(rank_wait(rank));
        CHECK(((int *)buffer->host)[0] == 1 + 1 && ((int *)buffer->host)[1] == 1 + 2);
    }
    for (int i = 0; i < nranks; i++)
        buffer_free(&ranks[i], &buffers[i]);
}

#define SPIN "TUTTI_GPU_PATH=spin"
#define NO_PEER_ACCESS SPIN " NCCL_P2P_DISABLE=1"
#define RELAY "TUTTI_GPU_PATH=relay"

static const struct test_case cases[] = {
    CASE_ON(ON_GPU, runs_ahead, .nranks = 2, .layout = AS_THREADS),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 8, .layout = AS_THREADS),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 3),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 3, .layout = AS_THREADS, .settings = NO_PEER_ACCESS),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 2, .hosts = "1", .settings = SPIN),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 4, .layout = AS_THREADS, .hosts = "2", .settings = SPIN),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 2, .settings = RELAY),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 9, .layout = AS_THREADS, .settings = RELAY),
    CASE_ON(ON_GPU, runs_ahead, .nranks = 3, .hosts = "1", .settings = RELAY),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2, .settings = SPIN),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2, .settings = NO_PEER_ACCESS),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2, .hosts = "1", .settings = SPIN),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2, .settings = RELAY),
    CASE_ON(ON_GPU, sender_exits, .nranks = 2, .hosts = "1", .settings = RELAY),
    CASE_ON(ON_GPU, sizes_on_both_sides, .nranks = 2, .layout = AS_THREADS),
    CASE_ON(ON_GPU, sizes_on_both_sides, .nranks = 2, .layout = AS_THREADS, .context = "the receiver's is longer"),
    CASE_ON(ON_GPU, sizes_on_both_sides, .nranks = 2),
    CASE_ON(ON_GPU, sizes_on_both_sides, .nranks = 2, .context = "the receiver's is longer"),
    CASE_ON(ON_GPU, receivers_catch_up, .nranks = 2, .layout = AS_GROUP),
    CASE_ON(ON_GPU, receivers_catch_up, .nranks = 2, .layout = AS_GROUP, .settings = NO_PEER_ACCESS),
};

int main(int argc, char **argv)
{
    /* Threads that share a GPU each need one of its queues. */
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "16", 1);
    setenv("GPU_MAX_HW_QUEUES", "16", 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
