/* Processes with more communicators than their descriptors would allow, if each had connections of its own. */
#include "net/census.h"
#include "net/lab.h"
#include <sys/resource.h>
#include <sys/wait.h>

enum { MOST_COMMS = 500 };
enum { DESCRIPTORS, WAKEUPS, CORE_SHARE };

static ncclComm_t comms[MOST_COMMS];
static int ncomms;
static rlim_t limit;

/* Every tenth has a unique id, and so a secret, of its own. */
static void make_communicators(int rank, int nranks)
{
    REQUIRE(NULL, setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit, limit}) == 0, "cannot set the limit: %m");
    comms[0] = lab_join_as_own_host(rank, nranks);
    for (int i = 1; i < ncomms; i++) {
        ncclUniqueId id;
        if (i % 10 == 0 && rank == 0)
            MUST(NULL, ncclGetUniqueId(&id));
        if (i % 10 == 0)
            MUST(NULL, ncclBroadcast(&id, &id, sizeof id, ncclChar, 0, comms[0], NULL));
        MUST(NULL, i % 10 ? ncclCommSplit(comms[0], 0, rank, &comms[i], NULL)
                          : ncclCommInitRank(&comms[i], nranks, id, rank));
        MUST(NULL, lab_sum(comms[i], 1 + i));
    }
}

static double cpu_seconds(const struct rusage *usage)
{
    return (double)(usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) +
           (double)(usage->ru_utime.tv_usec + usage->ru_stime.tv_usec) / 1e6;
}

static void idle_and_go_on(int rank, int nranks)
{
    make_communicators(rank, nranks);
    lab_barrier(nranks);
    sleep_seconds(1);
    struct rusage before, after;
    double start = seconds_now(), *figures = board->figures[rank];
    getrusage(RUSAGE_SELF, &before);
    sleep_seconds(3.75); /* from one heartbeat to the next */
    getrusage(RUSAGE_SELF, &after);
    figures[WAKEUPS] = (double)(after.ru_nvcsw - before.ru_nvcsw) / (seconds_now() - start);
    figures[CORE_SHARE] = (cpu_seconds(&after) - cpu_seconds(&before)) / (seconds_now() - start);
    figures[DESCRIPTORS] = count_descriptors("");
    lab_barrier(nranks);
    for (int i = 0; i < ncomms; i++) {
        MUST(NULL, lab_sum(comms[i], i % 50 ? 100 : 100000));
        MUST(NULL, ncclCommDestroy(comms[i]));
    }
}

static void five_hundred(void)
{
    ncomms = 500;
    limit = 1024;
    lab_run(8, idle_and_go_on);
    double most[3] = {0};
    for (int rank = 0; rank < 8; rank++)
        for (int i = 0; i < 3; i++)
            most[i] = MAX(most[i], board->figures[rank][i]);
    printf("500 communicators on 8 hosts: at most %.0f descriptors and, when idle, %.0f wake-ups a second and %.2f%% "
           "of a core\n",
           most[DESCRIPTORS], most[WAKEUPS], 100 * most[CORE_SHARE]);
    REQUIRE(NULL, most[DESCRIPTORS] <= 900, "that leaves the application too few descriptors");
    REQUIRE(NULL, most[WAKEUPS] <= 25, "the wake-ups grow with the number of communicators");
}

static void fill(int *numbers, size_t count, int seed)
{
    for (size_t i = 0; i < count; i++)
        numbers[i] = seed + (int)i;
}

static void receive_checked(int *numbers, size_t count, int seed, int peer, ncclComm_t comm)
{
    MUST(NULL, ncclRecv(numbers, count, ncclInt, peer, comm, NULL));
    for (size_t i = 0; i < count; i++)
        REQUIRE(NULL, numbers[i] == seed + (int)i, "element %zu of message %d is wrong", i, seed);
}

/* Rank 0 leaves a message unread in every communicator, so links are parked with bytes on their way. At last it exits
 * before they are read. */
static void run_ahead(int rank, int nranks)
{
    static int numbers[2000];
    make_communicators(rank, nranks);
    for (int round = 0; round < 4; round++) {
        for (int i = 0; i < ncomms && rank == 0; i++) {
            fill(numbers, 1 + 20 * i, 1000 * round + i);
            MUST(NULL, ncclSend(numbers, 1 + 20 * i, ncclInt, 1, comms[i], NULL));
        }
        if (round == 3 && rank == 0)
            return;
        if (round == 3)
            lab_await(&board->stage, 1);
        else
            lab_barrier(nranks);
        for (int i = ncomms - 1; i >= 0 && rank == 1; i--)
            receive_checked(numbers, 1 + 20 * i, 1000 * round + i, 0, comms[i]);
        for (int i = 0; i < ncomms && round < 3; i++)
            MUST(NULL, lab_sum(comms[i], 1 + (hash_mix(round, i) >> 8) % (1 << (i % 19))));
    }
    for (int i = 0; i < ncomms; i++) {
        tuttiLinkCounters_t link;
        MUST(NULL, tuttiCommGetLinkCounters(comms[i], 0, &link, sizeof link));
        REQUIRE(NULL, link.repairs == 0, "parking counted as a repair");
    }
    REFUSED(ncclRecv(numbers, 1, ncclInt, 0, comms[0], NULL), ncclRemoteError, "rank 0 (");
}

static void unread_messages(void)
{
    ncomms = 60;
    limit = 160;
    lab_keep_notices();
    lab_start(2, run_ahead);
    int status;
    REQUIRE(NULL, waitpid(board->pids[0], &status, 0) > 0, "cannot wait for the sender: %m");
    board->stage = 1;
    if (status)
        lab_expect_notice("", 0);
    REQUIRE(NULL, status == 0, "the sender ended with status %#x", status);
    board->pids[0] = 0;
    lab_finish(2);
    lab_expect_notice("repaired", 0);
}

static void unread_messages_in_stripes(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    setenv("TUTTI_CHECKSUM", "1", 1);
    unread_messages();
}

static void unread_messages_in_tls(void)
{
    lab_encrypt();
    unread_messages();
}

enum { FLOOD_COUNT = 8 << 20 };

static void *send_flood(void *numbers)
{
    fill(numbers, FLOOD_COUNT, 7);
    MUST(NULL, ncclSend(numbers, FLOOD_COUNT, ncclInt, 1, comms[0], NULL));
    return NULL;
}

static void work_beside_a_stall(int rank, int nranks)
{
    static int numbers[FLOOD_COUNT];
    pthread_t sender;
    make_communicators(rank, nranks);
    if (rank == 0)
        REQUIRE(NULL, pthread_create(&sender, NULL, send_flood, numbers) == 0, "cannot start a thread");
    for (int i = 0; i < 5 * ncomms; i++)
        MUST(NULL, lab_sum(comms[1 + i % (ncomms - 1)], 1000));
    if (rank == 0)
        pthread_join(sender, NULL);
    else if (rank == 1)
        receive_checked(numbers, FLOOD_COUNT, 7, 0, comms[0]);
    /* One communicator's end is not another's, but a death is the end of all. */
    MUST(NULL, ncclCommAbort(comms[0]));
    MUST(NULL, lab_sum(comms[1], 1000));
    lab_barrier(nranks);
    if (rank == 2)
        pause();
    for (int i = 1; i < ncomms; i++) {
        REFUSED(lab_sum(comms[i], 1000), ncclRemoteError, "rank 2 (");
        REFUSED(ncclRemoteError, ncclRemoteError, "has died");
    }
    lab_barrier(3 * nranks - 1);
}

static void stall_and_death(void)
{
    ncomms = 40;
    limit = 140;
    lab_start(3, work_beside_a_stall);
    lab_await(&board->arrived, 6);
    lab_kill(2);
    lab_finish(3);
}

static void sum_through_outage(int rank, int nranks)
{
    lab_enter(rank);
    make_communicators(rank, nranks);
    board->arrived++;
    lab_await(&board->stage, 1);
    for (int i = 0; i < ncomms; i++) {
        MUST(NULL, lab_sum(comms[i], 1000));
        MUST(NULL, ncclCommDestroy(comms[i]));
    }
}

/* Parked links are needed while the hosts have no route to each other. */
static void outage(void)
{
    ncomms = 60;
    limit = 160;
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    lab_add_hosts(2);
    lab_start(2, sum_through_outage);
    lab_await(&board->arrived, 4);
    lab_enter(0);
    lab_shell("ip link set net0 down");
    board->stage = 1;
    lab_shell("sleep 0.3; ip link set net0 up");
    lab_finish(2);
}

/* A new communicator finds the process short of descriptors, so its idle links are parked. */
static void park_links(void)
{
    ncclComm_t comm;
    REQUIRE(NULL, setrlimit(RLIMIT_NOFILE, &(struct rlimit){128, 128}) == 0, "cannot set the limit: %m");
    while (count_descriptors("") < 100)
        dup(STDERR_FILENO);
    MUST(NULL, ncclCommInitAll(&comm, 1, NULL));
    MUST(NULL, ncclCommDestroy(comm));
}

enum { SHORT_COUNT = 8 << 10, LONG_COUNT = 256 << 10, MESSAGES = 768 };
static int message[LONG_COUNT];

static void send_filled(size_t count, int seed, int peer, ncclComm_t comm)
{
    fill(message, count, seed);
    MUST(NULL, ncclSend(message, count, ncclInt, peer, comm, NULL));
}

static void receive_once_sender_waits(int peer, ncclComm_t comm)
{
    lab_await(&board->rounds, 1);
    for (int seen = 0; seen != board->rounds; sleep_seconds(0.3))
        seen = board->rounds;
    REQUIRE(NULL, board->rounds < MESSAGES, "the receiver has stored all that was sent");
    for (int i = 0; i < MESSAGES; i++)
        receive_checked(message, SHORT_COUNT, i, peer, comm);
}

static void park_after_each_send(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    for (; rank == 0 && board->rounds < MESSAGES; board->rounds++) {
        send_filled(SHORT_COUNT, board->rounds, 1, comm);
        park_links();
    }
    if (rank == 1)
        receive_once_sender_waits(0, comm);
    MUST(NULL, ncclCommDestroy(comm));
}

static void sender_that_parks(void)
{
    lab_run(2, park_after_each_send);
}

/* Rank 1 would not see rank 0 close its half of the connection. */
static void park_behind_unread_message(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    if (rank == 0) {
        send_filled(LONG_COUNT, 7, 1, comm);
        park_links();
        board->stage = 1;
        receive_once_sender_waits(1, comm);
    } else {
        lab_await(&board->stage, 1);
        for (; board->rounds < MESSAGES; board->rounds++)
            send_filled(SHORT_COUNT, board->rounds, 0, comm);
        receive_checked(message, LONG_COUNT, 7, 0, comm);
    }
    MUST(NULL, ncclCommDestroy(comm));
}

/* A long message fits in its sender's socket, but not in its receiver's. */
static void size_sockets(void)
{
    setenv("NCCL_SOCKET_NTHREADS", "0", 1);
    lab_shell("cd /proc/sys/net/ipv4; echo 4096 131072 131072 >tcp_rmem; echo 4096 4194304 4194304 >tcp_wmem");
}

static void receiver_that_parks(void)
{
    size_sockets();
    lab_run(2, park_behind_unread_message);
}

/* Rank 1 needs the link again while its long message is still on the way, and leaves before that is read. */
static void park_under_message(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    if (rank == 1) {
        send_filled(LONG_COUNT, 7, 0, comm);
        board->stage = 1;
        receive_checked(message, 1, 8, 0, comm);
    } else {
        lab_await(&board->stage, 1);
        lab_shell("echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_wmem"); /* a new socket starts small */
        park_links();
        send_filled(1, 8, 1, comm);
        lab_await(&board->stage, 2);
        receive_checked(message, LONG_COUNT, 7, 1, comm);
    }
    MUST(NULL, ncclCommDestroy(comm));
    board->stage = 2;
}

static void message_on_slow_network(void)
{
    size_sockets();
    lab_shell("ip link set lo mtu 1500; tc qdisc add dev lo root tbf rate 20mbit burst 8k limit 1m");
    lab_run(2, park_under_message);
}

const struct scenario sharing_scenarios[] = {
    {"sharing_unread_messages", unread_messages},
    {"sharing_unread_messages_in_stripes", unread_messages_in_stripes},
    {"sharing_unread_messages_in_tls", unread_messages_in_tls},
    {"sharing_stall_and_death", stall_and_death},
    {"sharing_outage", outage},
    {"sharing_parked_by_sender", sender_that_parks},
    {"sharing_parked_by_receiver", receiver_that_parks},
    {"sharing_parked_on_slow_network", message_on_slow_network},
    {"scale_500_communicators", five_hundred},
    {0},
};
