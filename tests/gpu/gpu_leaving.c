/* What the network proxy does when a peer, or its own process, leaves. */
#include "base/timing.h"
#include "harness/runner.h"
#include "net/plugin_tally.h"
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { WORDS = 4096 };

static _Atomic bool is_stalled;

/* Stands for a network that loses packets for a while. Only long messages are read with this call. */
__attribute__((visibility("default"))) ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    char thread[16];
    if (!is_stalled || prctl(PR_GET_NAME, thread) != 0 || strcmp(thread, "tutti-proxy") != 0)
        return syscall(SYS_recvmsg, fd, message, flags);
    usleep(1000);
    errno = EAGAIN;
    return -1;
}

static struct buffer words_from(struct rank *rank, uint32_t first)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, WORDS * sizeof(uint32_t));
    for (uint32_t i = 0; i < WORDS; i++)
        ((uint32_t *)buffer.host)[i] = first + i;
    buffer_upload(rank, &buffer, buffer.bytes);
    return buffer;
}

static void expect_words(struct rank *rank, const struct buffer *buffer, uint32_t first)
{
    buffer_download(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    for (uint32_t i = 0; i < WORDS; i++)
        REQUIRE(rank, ((uint32_t *)buffer->host)[i] == first + i, "word %u is wrong", i);
}

/* From rank 0 to rank 1. */
static void pass(struct rank *rank, const struct buffer *buffer, size_t words)
{
    OK(rank->rank ? ncclRecv(buffer->device, words, ncclUint32, 0, rank->comm, rank->stream)
                  : ncclSend(buffer->device, words, ncclUint32, 1, rank->comm, rank->stream));
}

static void broadcast(struct rank *rank, const struct buffer *buffer)
{
    OK(ncclBcast(buffer->device, 1, ncclUint32, 0, rank->comm, rank->stream));
    OK(rank_wait(rank));
}

static void destroy(struct rank *rank)
{
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
}

/* Until the rank's kernels have been seen to wait for that much longer. */
static void await_waiting(struct rank *rank, uint64_t ns)
{
    tuttiCounters_t before, counters;
    OK(tuttiCommGetCounters(rank->comm, &before, sizeof before));
    for (counters = before; counters.waitedNs - before.waitedNs < ns; sleep_seconds(0.01)) {
        ncclResult_t state;
        OK(ncclCommGetAsyncError(rank->comm, &state));
        REQUIRE(rank, state == ncclSuccess, "%s", ncclGetLastError(rank->comm));
        OK(tuttiCommGetCounters(rank->comm, &counters, sizeof counters));
    }
}

/* The collectives' link ends at once, while the sends' has yet to deliver. Both have carried one message. */
BODY(last_send_is_slow)
{
    struct buffer buffer = words_from(rank, rank->rank);
    broadcast(rank, &buffer);
    pass(rank, &buffer, 1);
    OK(rank_wait(rank));
    is_stalled = rank->rank == 1;
    job_barrier(rank, 1);
    pass(rank, &buffer, WORDS);
    if (is_stalled)
        await_waiting(rank, GRACE_TIME);
    is_stalled = false;
    expect_words(rank, &buffer, 0);
    destroy(rank);
    buffer_free(rank, &buffer);
}

/* The proxy of the rank that stays finds its links closed. */
BODY(leaving_first_is_no_error)
{
    struct buffer buffer = words_from(rank, rank->rank);
    pass(rank, &buffer, WORDS);
    expect_words(rank, &buffer, 0);
    if (rank->rank == 0)
        destroy(rank);
    job_barrier(rank, 1);
    sleep_seconds(2.0 * WATCHDOG_TICK / SECOND);
    REQUIRE(rank, !*ncclGetLastError(NULL), "%s", ncclGetLastError(NULL));
    buffer_free(rank, &buffer);
}

/* Rank 0 has gone before rank 1 connects the direction that neither has needed. */
BODY(connecting_too_late_is_no_error)
{
    struct plugin_tally *tally = find_tally(PLUGIN);
    CHECK(tally);
    job_barrier(rank, 1);
    tally->stalls = rank->rank ? STALLS_CONNECTS : STALLS_NOTHING;
    leaving_first_is_no_error(rank, 1);
    tally->stalls = STALLS_NOTHING;
    while (rank->rank && !tally->refused_connects)
        sleep_seconds(0.01);
    if (rank->rank)
        destroy(rank);
    REQUIRE(rank, !*ncclGetLastError(NULL), "%s", ncclGetLastError(NULL));
}

/* A replay is on no record, so only the proxy can tell that its message will never come. */
BODY(replay_misses_its_peer)
{
    void *graph;
    struct buffer buffer = words_from(rank, rank->rank);
    broadcast(rank, &buffer);
    OK(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    pass(rank, &buffer, WORDS);
    OK(runtime_capture_end(&rank->gpu, rank->stream, &graph));
    OK(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    expect_words(rank, &buffer, 0);
    if (rank->rank == 0)
        destroy(rank);
    job_barrier(rank, 1);
    if (rank->rank == 1) {
        OK(runtime_graph_launch(&rank->gpu, graph, rank->stream));
        ncclResult_t result = rank_wait(rank);
        const char *text = ncclGetLastError(rank->comm);
        REQUIRE(rank, result == ncclRemoteError && strstr(text, "lost its link to rank 0"), "got %d: %s", result, text);
    }
    runtime_graph_destroy(&rank->gpu, graph);
    buffer_free(rank, &buffer);
}

static struct rank *exiting;
static struct buffer kept;

/* The handler is registered before init, so it runs after the library's. */
static void exit_with(struct rank *rank, void (*handler)(void))
{
    exiting = rank;
    atexit(handler);
    rank_join(rank);
    kept = words_from(rank, rank->rank);
    pass(rank, &kept, 1);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    exit(0);
}

/* After this, any call into the plug-in crashes, as it might after the plug-in's destructors. */
static void unload_plugin(void)
{
    for (void *plugin; (plugin = dlopen(PLUGIN, RTLD_NOW | RTLD_NOLOAD)); dlclose(plugin))
        dlclose(plugin);
    sleep_seconds(2.0 * WATCHDOG_TICK / SECOND);
}

BODY(plugin_goes_at_exit)
{
    exit_with(rank, unload_plugin);
}

static void pass_in_vain(void)
{
    struct rank *rank = exiting;
    job_barrier(rank, 1);
    pass(rank, &kept, WORDS);
    ncclResult_t result = ncclCommFinalize(rank->comm);
    const char *text = ncclGetLastError(rank->comm);
    REQUIRE(rank, result == ncclRemoteError && strstr(text, "is exiting"), "got %d: %s", result, text);
}

BODY(plugin_fails_a_late_call)
{
    exit_with(rank, pass_in_vain);
}

static void pass_late(void)
{
    job_barrier(exiting, 1);
    pass(exiting, &kept, WORDS);
    expect_words(exiting, &kept, 0);
    destroy(exiting);
}

BODY(sockets_serve_a_late_call)
{
    exit_with(rank, pass_late);
}

#define TWO_HOSTS .nranks = 2, .hosts = "1", .devices = "cuda"
#define WITH_PLUGIN "NCCL_NET_PLUGIN=" PLUGIN

/* Rank 0's kernel on the parent waits for rank 1, while rank 0 aborts enough others to pile up their pinned FIFOs. */
BODY(aborts_wait_for_no_other_communicator)
{
    ncclComm_t comms[16];
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, 64);
    for (size_t i = 0; i < COUNT_OF(comms); i++) {
        OK(ncclCommSplit(rank->comm, 0, 0, &comms[i], NULL));
        OK(ncclAllReduce(data.device, data.device, 1, ncclInt, ncclSum, comms[i], rank->stream));
        OK(ncclSend(data.device, 1, ncclInt, !rank->rank, comms[i], rank->stream));
        OK(ncclRecv(data.device, 1, ncclInt, !rank->rank, comms[i], rank->stream));
        OK(rank_wait(rank));
    }
    job_barrier(rank, 1);
    if (rank->rank == 0)
        OK(ncclAllReduce(data.device, data.device, 1, ncclInt, ncclSum, rank->comm, rank->stream));
    for (size_t i = 0; i < COUNT_OF(comms); i++)
        OK(ncclCommAbort(comms[i]));
    job_barrier(rank, 1);
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
    buffer_free(rank, &data);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        /* A link that can heal takes in all that has come when its peer closes. */
        CASE(aborts_wait_for_no_other_communicator, .nranks = 2, .hosts = "1", .devices = "cuda",
             .settings = "STANDIN_POSE=switch"),
        CASE(last_send_is_slow, TWO_HOSTS, .settings = "TUTTI_HEAL=0"),
        CASE(leaving_first_is_no_error, TWO_HOSTS),
        CASE(leaving_first_is_no_error, TWO_HOSTS, .settings = "TUTTI_HEAL=0"),
        CASE(leaving_first_is_no_error, TWO_HOSTS, .settings = WITH_PLUGIN),
        CASE(connecting_too_late_is_no_error, TWO_HOSTS, .settings = WITH_PLUGIN),
        CASE(replay_misses_its_peer, TWO_HOSTS),
        CASE(plugin_goes_at_exit, TWO_HOSTS, .unjoined = true, .settings = WITH_PLUGIN),
        CASE(plugin_fails_a_late_call, TWO_HOSTS, .unjoined = true, .settings = WITH_PLUGIN),
        CASE(sockets_serve_a_late_call, TWO_HOSTS, .unjoined = true),
    };
    setenv("TUTTI_GPU_PATH", "spin", 1);
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
