/* Jobs whose hosts are network namespaces. */
#include "net/lab.h"
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

/* A digit for each rank: its host. */
static const char *spread;
static int id_fd;

static void run_matrix_rank(int rank, int nranks)
{
    char own[PATH_MAX] = "", program[PATH_MAX + 16], count[16], number[16], id_file[64];
    REQUIRE(NULL, readlink("/proc/self/exe", own, sizeof own - 1) > 0, "cannot find this program: %m");
    sprintf(program, "%s/matrix_test", dirname(own));
    sprintf(count, "%d", nranks);
    sprintf(number, "%d", rank);
    sprintf(id_file, "/proc/self/fd/%d", id_fd);
    lab_enter(spread[rank] - '0');
    /* UCX looks for interfaces in /sys. */
    if (strcmp(getenv("NCCL_NET") ?: "", "UCX") == 0)
        REQUIRE(NULL,
                !unshare(CLONE_NEWNS) && !mount("", "/", "", MS_REC | MS_PRIVATE, NULL) &&
                    !mount("sysfs", "/sys", "sysfs", MS_RDONLY, NULL),
                "cannot mount this host's own /sys: %m");
    if (rank && !freopen("/dev/null", "w", stdout))
        exit(1);
    execl(program, program, "-n", count, "-r", number, "--id-file", id_file, "-s", "smoke", "-e", "1M", NULL);
    rank_fail(NULL, __FILE__, __LINE__, "cannot run %s: %m", program);
}

static void run_matrix(const char *hosts, const char *setting, const char *value)
{
    spread = hosts;
    id_fd = memfd_create("id", 0);
    setenv(setting, value, 1);
    lab_run(strlen(hosts), run_matrix_rank);
    unsetenv(setting);
}

static void matrix(void)
{
    lab_add_hosts(3);
    run_matrix("010", "NCCL_SOCKET_FAMILY", "AF_INET6");
    run_matrix("012210", "NCCL_SOCKET_FAMILY", "AF_INET");
    run_matrix("0111", "NCCL_SOCKET_IFNAME", "^lo");
}

static void matrix_on_eight(void)
{
    lab_add_hosts(8);
    run_matrix("012345670073", "NCCL_NET", "Socket");
    run_matrix("011", "NCCL_NET", "UCX");
    run_matrix("01202", "NCCL_NET", "UCX");
    run_matrix("0123456700", "NCCL_NET", "UCX");
}

static void sum_on_own_host(int rank, int nranks)
{
    lab_enter(rank % 2);
    lab_join_and_sum(rank, nranks);
}

/* Each host gets an interface that leads nowhere, on a subnet that they seem to share. */
static void add_dead_ends(void)
{
    lab_add_hosts(2);
    for (int host = 1; host >= 0; host--) {
        lab_enter(host);
        lab_shell("ip link add ib0 up type veth peer name nowhere; ip link set nowhere up;"
                  "ip address add 10.2.0.%d/24 dev ib0; ip link show ib0 >/dev/null",
                  host + 1);
    }
    lab_enter(-1);
}

static void fail_to_reach(int rank, int nranks)
{
    lab_enter(rank);
    setenv("NCCL_SOCKET_IFNAME", "wlan", 1);
    REFUSED(ncclGetUniqueId(&(ncclUniqueId){0}), ncclInvalidUsage, "NCCL_SOCKET_IFNAME=\"wlan\" matches no interface");
    setenv("NCCL_SOCKET_IFNAME", "=ib0", 1);
    setenv("TUTTI_LINK_TIMEOUT", "0.3", 1);
    ncclUniqueId id = lab_id(rank);
    if (rank == 1) {
        REFUSED(ncclCommInitRank(&(ncclComm_t){0}, nranks, id, rank), ncclSystemError, "tried 10.2.0.1:");
        REFUSED(ncclSystemError, ncclSystemError, "Set NCCL_SOCKET_IFNAME");
        board->stage = 1;
    }
    lab_await(&board->stage, 1);
}

static void interfaces(void)
{
    add_dead_ends();
    lab_run(2, sum_on_own_host);
    lab_run(2, fail_to_reach);
}

static void find_ports_taken(int rank, int nranks)
{
    (void)nranks;
    lab_enter(0);
    if (rank == 1) {
        lab_id(rank);
        REFUSED(ncclGetUniqueId(&(ncclUniqueId){0}), ncclSystemError, "every port of TUTTI_PORT_RANGE=7000");
        board->stage = 1;
    }
    lab_id(rank);
    lab_await(&board->stage, 1);
}

static void port_range(void)
{
    lab_add_hosts(2);
    for (int host = 1; host >= 0; host--) {
        lab_enter(host);
        lab_shell("nft 'table inet wall { chain in { type filter hook input priority 0;"
                  " tcp flags syn / syn,ack tcp dport != 7000-7003 drop; }; }'");
    }
    setenv("TUTTI_PORT_RANGE", "7000-7003", 1);
    lab_run(8, sum_on_own_host);
    setenv("TUTTI_PORT_RANGE", "7000", 1);
    lab_run(2, find_ports_taken);
}

/* Every rank makes its own id, rank 0 comes last, and the address serves twice. */
static void meet_twice(int rank, int nranks)
{
    lab_enter(rank % 2);
    sleep_seconds(rank == 0 ? 0.1 : 0);
    for (int round = 0; round < 2; round++) {
        ncclUniqueId id;
        ncclComm_t comm;
        MUST(NULL, ncclGetUniqueId(&id));
        MUST(NULL, ncclCommInitRank(&comm, nranks, id, rank));
        MUST(NULL, lab_sum(comm, 1000));
        MUST(NULL, ncclCommDestroy(comm));
    }
}

static void comm_id(void)
{
    lab_add_hosts(2);
    setenv("NCCL_COMM_ID", "10.1.0.1:6000", 1);
    lab_run(12, meet_twice);
    setenv("NCCL_COMM_ID", "[fd00::1]:6000", 1);
    lab_run(3, meet_twice);
}

static void sum_on_one_host(int rank, int nranks)
{
    lab_enter(0);
    lab_join_and_sum(rank, nranks);
}

static void unusual_addresses(void)
{
    add_dead_ends();
    for (int host = 1; host >= 0; host--) {
        lab_enter(host);
        lab_shell("ip address flush dev net%d scope global; ip address add 10.3.0.%d/32 dev lo;"
                  "ip route add 10.3.0.0/24 dev net%d src 10.3.0.%d",
                  host, host + 1, host, host + 1);
    }
    lab_enter(-1);
    lab_run(2, sum_on_own_host);
    setenv("NCCL_SOCKET_IFNAME", "net0", 1);
    lab_run(2, sum_on_one_host);
}

/* Rank 0's host knows its own name as Debian does, and the other learns it late. */
static void meet_by_name(int rank, int nranks)
{
    char path[] = "/tmp/tutti-hosts-XXXXXX";
    int fd = mkstemp(path);
    REQUIRE(NULL,
            !unshare(CLONE_NEWNS) && !mount("", "/", "", MS_REC | MS_PRIVATE, NULL) &&
                !mount(path, "/etc/hosts", "", MS_BIND, NULL),
            "cannot give this host its own names: %m");
    unlink(path);
    if (rank == 0)
        dprintf(fd, "127.0.1.1 first.test\n");
    else
        lab_shell("(sleep 0.3; echo 10.1.0.1 first.test >&%d) &", fd);
    meet_twice(rank, nranks);
}

static void names(void)
{
    lab_add_hosts(2);
    setenv("NCCL_COMM_ID", "first.test:6000", 1);
    lab_run(2, meet_by_name);
}

static void join_with_own_key(int rank, int nranks)
{
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = rank ? "a key that is just long enough to use" : "another key that is long enough to use";
    MUST(NULL, ncclSetEncryption(&config));
    REFUSED(ncclCommInitRank(&(ncclComm_t){0}, nranks, lab_id(rank), rank), ncclInvalidUsage, "ncclSetEncryption key");
    lab_barrier(nranks);
}

static void keys_on_one_host(void)
{
    lab_run(2, join_with_own_key);
}

static void split_past_the_soft_limit(int rank, int nranks)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = FD_SETSIZE;
    REQUIRE(NULL, setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit: %m");
    while (dup(STDERR_FILENO) < FD_SETSIZE - 50)
        ;
    ncclComm_t comms[20] = {lab_join_as_own_host(rank, nranks)};
    for (size_t i = 1; i < COUNT_OF(comms); i++) {
        MUST(NULL, ncclCommSplit(comms[0], 0, rank, &comms[i], NULL));
        MUST(NULL, lab_sum(comms[i], 1));
    }
    /* Not the lowest free descriptor, since a connection of the bootstrap may just have closed. */
    int beyond = 0;
    for (int fd = FD_SETSIZE; fd < 2 * FD_SETSIZE; fd++)
        beyond += fcntl(fd, F_GETFD) >= 0;
    REQUIRE(NULL, beyond > 0, "the limit was not reached");
    for (size_t i = 0; i < COUNT_OF(comms); i++)
        MUST(NULL, ncclCommDestroy(comms[i]));
}

static void soft_limit(void)
{
    lab_run(2, split_past_the_soft_limit);
}

static void no_network(void)
{
    lab_shell("ip link set lo down");
    lab_run(3, lab_join_and_sum);
    setenv("NCCL_SHM_DISABLE", "1", 1);
    lab_run(3, lab_join_and_sum);
}

static void sum_until_cut(int rank, int nranks)
{
    lab_enter(rank);
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, lab_sum(comm, 1000));
    board->arrived++;
    lab_await(&board->stage, 1);
    REFUSED(lab_sum(comm, 1000), ncclRemoteError, rank == 2 ? "is silent" : "the host of rank 2 (");
    MUST(NULL, ncclCommAbort(comm));
}

static void cut_link(void)
{
    lab_add_hosts(3);
    setenv("TUTTI_LINK_TIMEOUT", "1", 1);
    lab_start(3, sum_until_cut);
    lab_await(&board->arrived, 3);
    lab_shell("ip link set port3 nomaster");
    board->stage = 1;
    lab_finish(3);
}

static void sum_after_stop(int rank, int nranks)
{
    lab_enter(rank);
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, lab_sum(comm, 1000));
    board->arrived++;
    lab_await(&board->stage, 1);
    char *bytes = calloc(1, 32 * MIB);
    if (rank == 1)
        raise(SIGSTOP);
    MUST(NULL, ncclBroadcast(bytes, bytes, 32 * MIB, ncclChar, 0, comm, NULL));
    free(bytes);
    MUST(NULL, ncclCommDestroy(comm));
}

/* The stopped rank's window fills, and stays full for several times the link timeout. */
static void stopped_is_not_silent(void)
{
    lab_add_hosts(2);
    setenv("TUTTI_LINK_TIMEOUT", "1", 1);
    lab_start(2, sum_after_stop);
    lab_await(&board->arrived, 2);
    board->stage = 1;
    waitid(P_PID, board->pids[1], &(siginfo_t){0}, WSTOPPED | WEXITED | WNOWAIT);
    sleep_seconds(3);
    kill(board->pids[1], SIGCONT);
    lab_finish(2);
}

const struct scenario host_scenarios[] = {
    {"hosts_matrix", matrix},
    {"hosts_interfaces", interfaces},
    {"hosts_port_range", port_range},
    {"hosts_comm_id", comm_id},
    {"hosts_unusual_addresses", unusual_addresses},
    {"hosts_names", names},
    {"hosts_keys_on_one_host", keys_on_one_host},
    {"hosts_soft_limit", soft_limit},
    {"hosts_no_network", no_network},
    {"hosts_cut_link", cut_link},
    {"slow_stopped_is_not_silent", stopped_is_not_silent},
    {"slow_matrix_on_eight", matrix_on_eight},
    {0},
};
