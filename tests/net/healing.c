/* Jobs on a network that resets, drops and alters their packets. */
#include "net/lab.h"
#include <linux/inet_diag.h>
#include <linux/netlink.h>
#include <linux/sock_diag.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/resource.h>
#include <sys/wait.h>

static void filter(const char *rule)
{
    lab_shell("nft 'table inet faults { chain in { type filter hook input priority 0; %s; }; }'", rule);
}

static void stop_filtering(void)
{
    lab_shell("nft delete table inet faults");
}

/* Has the kernel reset one of this namespace's connections, as `ss -K` does. False if it had just ended. */
static bool reset_connection(uint64_t random)
{
    struct socket_message {
        struct nlmsghdr head;
        struct inet_diag_req_v2 request;
    } message = {{sizeof message, SOCK_DIAG_BY_FAMILY, NLM_F_REQUEST | NLM_F_DUMP},
                 {AF_INET, IPPROTO_TCP, .idiag_states = 1 << TCP_ESTABLISHED}};
    static _Alignas(struct nlmsghdr) char reply[32 * KIB];
    int fd = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_SOCK_DIAG), count = 0;
    REQUIRE(NULL, fd >= 0 && send(fd, &message, sizeof message, 0) > 0, "cannot list the connections: %m");
    for (ssize_t size; (size = recv(fd, reply, sizeof reply, MSG_DONTWAIT)) > 0;)
        for (struct nlmsghdr *head = (void *)reply; NLMSG_OK(head, size); head = NLMSG_NEXT(head, size)) {
            random = hash_mix(random, 1);
            if (head->nlmsg_type == SOCK_DIAG_BY_FAMILY && (random >> 32) % ++count == 0)
                message.request.id = ((struct inet_diag_msg *)NLMSG_DATA(head))->id;
        }
    message.head = (struct nlmsghdr){sizeof message, SOCK_DESTROY, NLM_F_REQUEST | NLM_F_ACK};
    REQUIRE(NULL, send(fd, &message, sizeof message, 0) > 0 && recv(fd, reply, sizeof reply, 0) > 0, "no reply: %m");
    close(fd);
    int error = -((struct nlmsgerr *)NLMSG_DATA(reply))->error;
    REQUIRE(NULL, !error || error == ENOENT || error == ESTALE, "cannot reset a connection: %s", strerror(error));
    return !error;
}

static int ncomms = 1;

/* Each rank puts its first word into the next one's second. */
static void put_and_check(ncclComm_t comm, int rank, int nranks, ncclWindow_t window, int *words, int round)
{
    ncclWaitSignalDesc_t from_previous = {1, (rank + nranks - 1) % nranks};
    words[0] = round * nranks + rank;
    MUST(NULL, ncclPutSignal(words, 1, ncclInt, (rank + 1) % nranks, window, sizeof *words, 0, 0, 0, comm, NULL));
    MUST(NULL, ncclWaitSignal(1, &from_previous, comm, NULL));
    REQUIRE(NULL, words[1] == round * nranks + from_previous.peer, "the put of round %d left %d", round, words[1]);
}

/* Registering a window is a set-up call, so it crosses the control connections. */
static void work_until_told(int rank, int nranks)
{
    ncclComm_t comms[32] = {lab_join_as_own_host(rank, nranks)};
    for (int i = 1; i < ncomms; i++)
        MUST(NULL, ncclCommSplit(comms[0], 0, rank, &comms[i], NULL));
    void *memory;
    MUST(NULL, ncclMemAlloc(&memory, 4096));
    for (int round = 0, stop = 0; !stop; round++) {
        uint64_t random = hash_mix(round, 1);
        ncclComm_t comm = comms[round % ncomms];
        MUST(NULL, lab_sum(comm, 1 + (random >> 8) % (1 << random % 20)));
        ncclWindow_t window;
        MUST(NULL, ncclCommWindowRegister(comm, memory, 4096, &window, NCCL_WIN_DEFAULT));
        if (ncomms == 1) /* the links of puts are never parked */
            put_and_check(comm, rank, nranks, window, memory, round);
        MUST(NULL, ncclCommWindowDeregister(comm, window));
        board->rounds += rank == 0;
        stop = board->stage;
        MUST(NULL, ncclAllReduce(&stop, &stop, 1, ncclInt, ncclMin, comm, NULL));
    }
    for (int i = 0; i < ncomms * nranks; i++) {
        tuttiLinkCounters_t link;
        MUST(NULL, tuttiCommGetLinkCounters(comms[i / nranks], i % nranks, &link, sizeof link));
        board->figures[rank][0] += (double)link.repairs;
    }
    MUST(NULL, ncclMemFree(memory));
    for (int i = 0; i < ncomms; i++)
        MUST(NULL, ncclCommDestroy(comms[i]));
}

static void reset_at_random(int nranks, uint64_t count)
{
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    lab_keep_notices();
    lab_start(nranks, work_until_told);
    lab_await(&board->rounds, 1);
    siginfo_t ended = {0};
    /* The job must get through a round for every eight resets, so that they meet data as well as handshakes. */
    for (uint64_t random = 1, done = 0; done < count && !ended.si_pid; random = hash_mix(random, 2)) {
        sleep_seconds((double)(random % 4000) / 1e6);
        done += done / 8 <= (uint64_t)board->rounds && reset_connection(random);
        waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT);
    }
    board->stage = 1;
    lab_finish(nranks);
    lab_expect_notice("repaired a data connection", SOME);
    lab_expect_notice("repaired a control connection", SOME);
    REQUIRE(NULL, board->figures[0][0] > 0, "rank 0 has counted no repair");
}

static void resets(void)
{
    reset_at_random(3, 1000);
}

static void resets_of_stripes(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    setenv("TUTTI_CHECKSUM", "1", 1);
    reset_at_random(2, 300);
}

/* They hit UCX's own connections too. Each job can lose UCX only once. */
static void resets_of_ucx(void)
{
    setenv("NCCL_NET", "UCX", 1);
    for (int job = 0; job < 4; job++) {
        if (job == 2)
            setenv("UCX_TLS", "tcp", 1); /* long messages now go without copies */
        setenv("TUTTI_CHECKSUM", job % 2 ? "1" : "0", 1);
        reset_at_random(3, 40);
        lab_expect_notice("goes on over TCP", SOME);
    }
}

static void resets_of_tls(void)
{
    lab_encrypt();
    reset_at_random(2, 200);
}

/* So few descriptors that links are parked all the time. */
static void resets_of_shared_connections(void)
{
    ncomms = 32;
    REQUIRE(NULL, setrlimit(RLIMIT_NOFILE, &(struct rlimit){120, 120}) == 0, "cannot set the limit: %m");
    reset_at_random(3, 500);
}

/* A firewall resets only the end that sent the packet, and the packet is lost. */
static void resets_by_firewall(void)
{
    lab_keep_notices();
    lab_start(2, work_until_told);
    lab_await(&board->rounds, 1);
    filter("tcp flags & (syn | rst) == 0 ip length > 1000 numgen inc mod 10 0 reject with tcp reset");
    sleep_seconds(1.5);
    stop_filtering();
    board->stage = 1;
    lab_finish(2);
    lab_expect_notice("repaired a data connection", SOME);
}

static void recover_after_resets(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks), survivors;
    lab_await(&board->stage, 1);
    MUST(NULL, ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT));
    board->arrived++;
    /* Rank 0 meets the resets inside the call, and the others before it. */
    lab_await(&board->stage, rank ? 2 : 1);
    MUST(NULL, tuttiCommRecover(comm, &survivors, NULL, NULL));
    int count;
    MUST(NULL, ncclCommCount(survivors, &count));
    REQUIRE(NULL, count == nranks, "rank %d went on with %d of %d live ranks", rank, count, nranks);
    MUST(NULL, lab_sum(survivors, 1000));
    MUST(NULL, ncclCommDestroy(survivors));
    MUST(NULL, ncclCommAbort(comm));
}

static void resets_in_recovery(void)
{
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    lab_keep_notices();
    for (int nranks = 2; nranks <= 4; nranks++) {
        setenv("TUTTI_HEAL", nranks == 3 ? "0" : "1", 1);
        lab_start(nranks, recover_after_resets);
        lab_await(&board->arrived, nranks);
        board->stage = 1;
        lab_await(&board->arrived, 2 * nranks);
        for (int i = 0; i < 20 * nranks; i++) {
            sleep_seconds(0.002);
            reset_connection(i);
        }
        board->stage = 2;
        lab_finish(nranks);
    }
    lab_expect_notice("repaired a control connection", SOME);
}

/* TCP's own retries come after 1.4 and 3 s. */
static void outage_within_the_limit(void)
{
    setenv("TUTTI_LINK_TIMEOUT", "2.4", 1);
    lab_keep_notices();
    lab_start(3, work_until_told);
    lab_await(&board->rounds, 1);
    filter("drop");
    sleep_seconds(1.8);
    stop_filtering();
    board->stage = 1;
    lab_finish(3);
    lab_expect_notice("which had fallen silent", SOME);
}

static void send_and_exit_or_receive_late(int rank, int nranks)
{
    static char bytes[320000];
    static ncclComm_t volatile comm; /* where a leak checker finds it */
    lab_enter(rank);
    comm = lab_join_as_own_host(rank, nranks);
    if (rank == 1) {
        MUST(NULL, ncclSend(bytes, sizeof bytes, ncclChar, 0, comm, NULL));
        return;
    }
    lab_await(&board->stage, 1);
    REFUSED(ncclRecv(bytes, sizeof bytes, ncclChar, 1, comm, NULL), ncclRemoteError, "rank 1 (");
    MUST(NULL, ncclCommAbort(comm));
}

/* The receiver has nothing to send, and no control connection is left, so only a probe can find the silence. */
static void sender_exits_and_its_host_goes(void)
{
    lab_add_hosts(2);
    lab_enter(0);
    lab_shell("echo 4096 32768 32768 >/proc/sys/net/ipv4/tcp_rmem");
    lab_enter(1);
    lab_shell("echo 4096 1048576 1048576 >/proc/sys/net/ipv4/tcp_wmem");
    lab_enter(-1);
    setenv("TUTTI_LINK_TIMEOUT", "1", 1);
    lab_start(2, send_and_exit_or_receive_late);
    int status;
    REQUIRE(NULL, waitpid(board->pids[1], &status, 0) > 0 && status == 0, "the sender ended with status %#x", status);
    lab_shell("ip link set port2 nomaster");
    board->stage = 1;
    lab_finish(1);
}

static void sum_altered(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    REFUSED(lab_sum(comm, 1 << 18), ncclRemoteError, "altered a message");
    REFUSED(ncclRemoteError, ncclRemoteError, "the link between rank ");
    MUST(NULL, ncclCommAbort(comm));
}

static void altered_bytes(void)
{
    setenv("TUTTI_CHECKSUM", "1", 1);
    filter("ip length > 20000 @th,1600,32 set 0x41414141");
    lab_run(2, sum_altered);
}

const struct scenario healing_scenarios[] = {
    {"resets_at_random", resets},
    {"resets_of_stripes", resets_of_stripes},
    {"resets_of_tls", resets_of_tls},
    {"resets_of_shared_connections", resets_of_shared_connections},
    {"ucx_resets", resets_of_ucx},
    {"resets_by_firewall", resets_by_firewall},
    {"resets_in_recovery", resets_in_recovery},
    {"faults_outage_within_the_limit", outage_within_the_limit},
    {"faults_sender_exits_and_its_host_goes", sender_exits_and_its_host_goes},
    {"faults_altered_bytes", altered_bytes},
    {0},
};
