/* Jobs over UCX. They run on its TCP transport here, and on verbs in tests/guest. */
#include "base/timing.h"
#include "net/census.h"
#include "net/lab.h"
#include <signal.h>
#include <sys/mman.h>
#include <sys/wait.h>

enum { LONG_BYTES = 20 * MIB };

static void run_pair(void (*body)(int rank, int nranks))
{
    setenv("NCCL_NET", "UCX", 1);
    lab_keep_notices();
    lab_run(2, body);
    lab_expect_notice("going on without\\|goes on over TCP", 0);
}

static ncclComm_t copy_of(ncclComm_t comm)
{
    ncclComm_t copy;
    MUST(NULL, ncclCommSplit(comm, 0, 0, &copy, NULL));
    MUST(NULL, lab_sum(copy, 100000));
    return copy;
}

static char *map_filled(size_t bytes, int value)
{
    return memset(mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), value, bytes);
}

static bool is_filled(const char *bytes, size_t size, int value)
{
    return bytes[0] == value && memcmp(bytes, bytes + 1, size - 1) == 0;
}

/* UCX's contexts and workers hold epoll descriptors, and the rest of a communicator holds none. */
static void count_with_many(int rank, int nranks)
{
    ncclComm_t comms[6] = {lab_join_as_own_host(rank, nranks)};
    comms[1] = copy_of(comms[0]);
    int threads = count_threads(), descriptors = count_descriptors("anon_inode:[eventpoll]");
    for (size_t i = 2; i < COUNT_OF(comms); i++)
        comms[i] = copy_of(comms[0]);
    REQUIRE(NULL, count_threads() <= threads + 1, "%d threads have become %d", threads, count_threads());
    REQUIRE(NULL, count_descriptors("anon_inode:[eventpoll]") == descriptors, "each has a worker of its own");
    for (size_t i = 0; i < COUNT_OF(comms); i++) {
        MUST(NULL, lab_sum(comms[i], 100000));
        MUST(NULL, ncclCommDestroy(comms[i]));
    }
}

static void communicators_share_a_worker(void)
{
    run_pair(count_with_many);
}

/* The memory is read-only, which an adapter cannot register for writing. */
static void send_before_receiving(int rank, int nranks)
{
    enum { BYTES = 3 * MIB };
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    char *out = map_filled(BYTES, 1 + rank), *in = map_filled(BYTES, 0);
    mprotect(out, BYTES, PROT_READ);
    MUST(NULL, ncclSend(out, BYTES, ncclChar, !rank, comm, NULL));
    MUST(NULL, ncclRecv(in, BYTES, ncclChar, !rank, comm, NULL));
    REQUIRE(NULL, is_filled(in, BYTES, 1 + !rank), "the message is wrong");
    MUST(NULL, ncclCommDestroy(comm));
}

static void senders_run_ahead(void)
{
    run_pair(send_before_receiving);
}

struct exchange {
    ncclComm_t comm;
    int rank;
    char *out, *in;
};

static ncclResult_t exchange_once(struct exchange *exchange)
{
    int peer = !exchange->rank;
    ncclGroupStart();
    ncclSend(exchange->out, LONG_BYTES, ncclChar, peer, exchange->comm, NULL);
    ncclRecv(exchange->in, LONG_BYTES, ncclChar, peer, exchange->comm, NULL);
    ncclResult_t result = ncclGroupEnd();
    REQUIRE(NULL, result || is_filled(exchange->in, LONG_BYTES, 1 + peer), "a wrong message was delivered");
    return result;
}

static void *exchange_until_failure(void *argument)
{
    struct exchange *exchange = argument;
    while (exchange_once(exchange) == ncclSuccess)
        memset(exchange->in, 0, LONG_BYTES);
    return NULL;
}

static struct exchange start_exchange(int rank, int nranks)
{
    return (struct exchange){lab_join_as_own_host(rank, nranks), rank, map_filled(LONG_BYTES, 1 + rank),
                             map_filled(LONG_BYTES, 0)};
}

static bool stops_peer;

/* It must see the transfer that another thread is in. */
__attribute__((no_sanitize("thread"))) static bool is_midway(const volatile char *in)
{
    return in[0] && !in[LONG_BYTES - 1];
}

static void abort_midway(int rank, int nranks)
{
    struct exchange exchange = start_exchange(rank, nranks);
    ncclComm_t other = copy_of(exchange.comm);
    if (rank == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, exchange_until_failure, &exchange);
        while (!is_midway(exchange.in))
            usleep(100);
        kill(board->pids[1], stops_peer ? SIGSTOP : 0);
        MUST(NULL, ncclCommRevoke(exchange.comm, NCCL_REVOKE_DEFAULT));
        pthread_join(thread, NULL);
    } else {
        exchange_until_failure(&exchange);
    }
    memset(exchange.in, 9, LONG_BYTES);
    mprotect(memset(exchange.out, 9, LONG_BYTES), LONG_BYTES, PROT_NONE);
    kill(board->pids[1], SIGCONT);
    MUST(NULL, lab_sum(other, 1000000));
    tuttiLinkCounters_t link;
    MUST(NULL, tuttiCommGetLinkCounters(other, !rank, &link, sizeof link));
    board->figures[rank][0] = (double)link.repairs;
    MUST(NULL, ncclCommAbort(exchange.comm));
    ncclComm_t later = copy_of(other);
    REQUIRE(NULL, is_filled(exchange.in, LONG_BYTES, 9), "rank %d's buffer changed after its call had failed", rank);
    MUST(NULL, ncclCommDestroy(later));
    MUST(NULL, ncclCommDestroy(other));
}

/* A busy machine may keep the peer from answering in time, but not in every job. */
static void spare_other_communicator(void (*body)(int rank, int nranks))
{
    setenv("NCCL_NET", "UCX", 1);
    int jobs = 0;
    do {
        REQUIRE(NULL, jobs++ < 8, "the other communicator lost its UCX link every time");
        lab_run(2, body);
    } while (board->figures[0][0] > 0);
}

static void failure_spares_other_communicators(void)
{
    spare_other_communicator(abort_midway);
}

/* On verbs, closing the endpoint may cost the other communicator its UCX link. */
static void failure_needs_no_answer(void)
{
    stops_peer = true;
    setenv("NCCL_NET", "UCX", 1);
    unsetenv("UCX_TLS");
    lab_keep_notices();
    lab_run(2, abort_midway);
    lab_expect_notice("going on without", 0);
}

static void outwait_stopped_peer(int rank, int nranks)
{
    struct exchange exchange = start_exchange(rank, nranks);
    MUST(NULL, exchange_once(&exchange));
    lab_barrier(nranks);
    if (rank == 0) {
        pthread_t thread;
        kill(board->pids[1], SIGSTOP);
        pthread_create(&thread, NULL, exchange_until_failure, &exchange);
        usleep(1800 * 1000);
        kill(board->pids[1], SIGCONT);
        pthread_join(thread, NULL);
    } else {
        MUST(NULL, exchange_once(&exchange));
        tuttiLinkCounters_t link;
        MUST(NULL, tuttiCommGetLinkCounters(exchange.comm, 0, &link, sizeof link));
        REQUIRE(NULL, link.repairs == 0, "the link was given up");
    }
    MUST(NULL, ncclCommAbort(exchange.comm));
}

static void abort_midway_with_one_setting(int rank, int nranks)
{
    if (rank == 1)
        setenv("UCX_TLS", "tcp", 1);
    abort_midway(rank, nranks);
}

/* UCX's TCP transport does not survive a close in the middle of a send, so where the library has chosen it, neither a
 * failure nor a peer that is stopped for longer than a probe may cause one. */
static void chosen_tcp_is_never_cut_short(void)
{
    failure_needs_no_answer();
    REQUIRE(NULL, board->figures[0][0] == 0, "the other communicator lost its UCX link");
    lab_run(2, abort_midway_with_one_setting);
    REQUIRE(NULL, board->figures[0][0] == 0, "one rank's UCX_TLS cost the other communicator its UCX link");
    setenv("TUTTI_LINK_TIMEOUT", "2", 1);
    lab_run(2, outwait_stopped_peer);
}

static void *send_until_failure(void *argument)
{
    struct exchange *exchange = argument;
    board->stage = 1;
    REQUIRE(NULL, ncclSend(exchange->out, LONG_BYTES, ncclChar, 1, exchange->comm, NULL), "nobody received it");
    return NULL;
}

static void *revoke_comm(void *comm)
{
    MUST(NULL, ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    return NULL;
}

/* The trial's links closed more than GRACE_TIME before the failure, and the peer helps after half of that time. */
static void abort_beside_slow_peer(int rank, int nranks)
{
    struct exchange exchange = start_exchange(rank, nranks);
    ncclComm_t other = copy_of(exchange.comm);
    MUST(NULL, exchange_once(&exchange));
    lab_barrier(nranks);
    if (rank == 0) {
        pthread_t sender, revoker;
        pthread_create(&sender, NULL, send_until_failure, &exchange);
        lab_await(&board->stage, 1);
        usleep(GRACE_TIME / MICROSECOND);
        kill(board->pids[1], SIGSTOP);
        pthread_create(&revoker, NULL, revoke_comm, exchange.comm);
        usleep(GRACE_TIME / 2 / MICROSECOND);
        kill(board->pids[1], SIGCONT);
        pthread_join(sender, NULL);
        pthread_join(revoker, NULL);
    }
    MUST(NULL, lab_sum(other, 1000000));
    tuttiLinkCounters_t link;
    MUST(NULL, tuttiCommGetLinkCounters(other, !rank, &link, sizeof link));
    board->figures[rank][0] = (double)link.repairs;
    MUST(NULL, ncclCommAbort(exchange.comm));
    MUST(NULL, ncclCommDestroy(other));
}

static void failure_waits_for_a_slow_peer(void)
{
    spare_other_communicator(abort_beside_slow_peer);
}

static void fork_between_exchanges(int rank, int nranks)
{
    struct exchange exchange = start_exchange(rank, nranks);
    MUST(NULL, lab_sum(exchange.comm, 30000)); /* on the heap */
    MUST(NULL, exchange_once(&exchange));
    pid_t child = fork();
    if (child == 0) {
        bool is_whole = is_filled(exchange.in, LONG_BYTES, 1 + !rank) && is_filled(exchange.out, LONG_BYTES, 1 + rank);
        for (int i = 0; i < 1000; i++)
            is_whole &= calloc(1, 1000) != NULL;
        lab_await(&board->stage, 1);
        _exit(!is_whole);
    }
    /* These pages are now copies, which an old registration would miss. */
    memset(exchange.in, 0, LONG_BYTES);
    MUST(NULL, exchange_once(&exchange));
    board->stage = 1;
    int status;
    REQUIRE(NULL, waitpid(child, &status, 0) == child && status == 0, "the child ended with status %#x", status);
    MUST(NULL, ncclCommDestroy(exchange.comm));
}

static void children_keep_their_memory(void)
{
    run_pair(fork_between_exchanges);
}

/* The leak checker asks this. It cannot see into UCX's pools, where an open endpoint lies. */
static bool leaves_ucx_open;
__attribute__((visibility("default"))) int __lsan_is_turned_off(void) /* NOLINT(bugprone-reserved-identifier) */
{
    return leaves_ucx_open;
}

/* Rank 0 takes the messages when their sender is long gone, and then asks for one that was never sent. */
static void send_and_exit(int rank, int nranks)
{
    leaves_ucx_open = rank == 1;
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    char *bytes = map_filled(MIB, rank);
    if (rank == 0)
        lab_await(&board->stage, 1);
    for (size_t size = MIB; size; size /= 1024) {
        MUST(NULL,
             rank ? ncclSend(bytes, size, ncclChar, 0, comm, NULL) : ncclRecv(bytes, size, ncclChar, 1, comm, NULL));
        REQUIRE(NULL, is_filled(bytes, size, 1), "the message of %zu bytes is wrong", size);
        memset(bytes, rank, size);
    }
    if (rank == 1)
        return;
    REFUSED(ncclRecv(bytes, MIB, ncclChar, 1, comm, NULL), ncclRemoteError, "rank 1 (");
    MUST(NULL, ncclCommAbort(comm));
}

static void data_outlives_its_sender(void)
{
    int status;
    setenv("NCCL_NET", "UCX", 1);
    lab_start(2, send_and_exit);
    REQUIRE(NULL, waitpid(board->pids[1], &status, 0) > 0 && status == 0, "the sender ended with status %#x", status);
    board->stage = 1;
    lab_finish(1);
}

/* An emulated adapter is too slow for these. */
const struct scenario ucx_tcp_scenarios[] = {
    {"ucx_failure_spares_other_communicators", failure_spares_other_communicators},
    {"ucx_failure_waits_for_a_slow_peer", failure_waits_for_a_slow_peer},
    {"ucx_chosen_tcp_is_never_cut_short", chosen_tcp_is_never_cut_short},
    {0},
};

const struct scenario ucx_scenarios[] = {
    {"ucx_data_outlives_its_sender", data_outlives_its_sender},
    {"ucx_communicators_share_a_worker", communicators_share_a_worker},
    {"ucx_senders_run_ahead", senders_run_ahead},
    {"ucx_failure_needs_no_answer", failure_needs_no_answer},
    {"ucx_children_keep_their_memory", children_keep_their_memory},
    {0},
};
