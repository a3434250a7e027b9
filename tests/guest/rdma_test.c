/* Jobs over verbs, on the two adapters that `soft-roce` makes. The argument is a pattern for the scenarios' names. */
#include "net/lab.h"
#include <arpa/inet.h>
#include <linux/if_ether.h>
#include <linux/if_packet.h>
#include <net/if.h>
#include <netinet/ip.h>
#include <netinet/udp.h>
#include <sched.h>
#include <sys/mount.h>

static _Atomic size_t copied;

/* It counts UCX's copies as well as the library's. */
__attribute__((visibility("default"))) void *memcpy(void *restrict to, const void *restrict from, size_t bytes)
{
    static void *(*volatile move)(void *, const void *, size_t) = memmove;
    copied += bytes;
    return move(to, from, bytes);
}

static long counter_of(int adapter, const char *name)
{
    char path[128];
    long count = -1;
    sprintf(path, "/sys/class/infiniband/rxe%d/ports/1/hw_counters/%s", adapter, name);
    sleep_seconds(0.05); /* the kernel caches it */
    FILE *file = fopen(path, "r");
    REQUIRE(NULL, file && fscanf(file, "%ld", &count) == 1 && fclose(file) == 0, "cannot read %s", path);
    return count;
}

static void lose_packets(const char *share)
{
    lab_shell("for wire in wire0 wire1; do tc qdisc replace dev $wire root netem limit 100000 loss %s; done", share);
}

static ncclComm_t join_on_own_adapter(int rank, int nranks)
{
    setenv("NCCL_IB_HCA", rank % 2 ? "^rxe0" : "=rxe0:1", 1);
    return lab_join_as_own_host(rank, nranks);
}

static void run_on_verbs(int nranks, void (*body)(int rank, int nranks), long least_packets)
{
    long before[] = {counter_of(0, "rcvd_pkts"), counter_of(1, "rcvd_pkts")};
    lab_keep_notices();
    lab_run(nranks, body);
    lab_expect_notice("going on without\\|goes on over TCP", 0);
    for (int adapter = 0; adapter < 2; adapter++) {
        long packets = counter_of(adapter, "rcvd_pkts") - before[adapter];
        REQUIRE(NULL, packets >= least_packets, "rxe%d received only %ld packets", adapter, packets);
    }
}

static void run_matrix_rank(int rank, int nranks)
{
    char number[16], count[16];
    sprintf(number, "%d", rank);
    sprintf(count, "%d", nranks);
    setenv("NCCL_HOSTID", number, 1);
    setenv("NCCL_IB_HCA", rank % 2 ? "rxe1" : "rxe0", 1);
    execl(MATRIX_TEST, MATRIX_TEST, "-n", count, "-r", number, "--id-file", "/dev/shm/id", "-s", "smoke", "-e", "1M",
          NULL);
    rank_fail(NULL, __FILE__, __LINE__, "cannot run the matrix: %m");
}

static void matrix(void)
{
    run_on_verbs(3, run_matrix_rank, 1000);
}

/* Returns how many bytes this process copied. The receiver is early, since a message that waits for it is taken in. */
static size_t pass(ncclComm_t comm, int rank, size_t bytes)
{
    uint32_t *words = calloc(1, bytes);
    for (size_t i = 0; rank == 0 && i < bytes / sizeof *words; i++)
        words[i] = i;
    lab_barrier(2);
    size_t before = copied;
    if (rank == 0) {
        lab_await(&board->stage, (int)bytes);
        sleep_seconds(0.5);
        MUST(NULL, ncclSend(words, bytes, ncclChar, 1, comm, NULL));
    } else {
        board->stage = (int)bytes;
        MUST(NULL, ncclRecv(words, bytes, ncclChar, 0, comm, NULL));
    }
    size_t count = copied - before;
    for (size_t i = 0; i < bytes / sizeof *words; i++)
        REQUIRE(NULL, words[i] == i, "word %zu is wrong", i);
    free(words);
    return count;
}

static void count_copies(int rank, int nranks)
{
    ncclComm_t comm = join_on_own_adapter(rank, nranks);
    pass(comm, rank, 64);
    size_t in_short = pass(comm, rank, 16 * KIB), in_long = pass(comm, rank, 32 * MIB);
    printf("rank %d copied %zu bytes for a message of 16 KiB, and %zu for one of 32 MiB\n", rank, in_short, in_long);
    REQUIRE(NULL, in_short >= 16 * KIB, "the copies are not being counted");
    REQUIRE(NULL, in_long < 128 * KIB, "that is more than headers");
    MUST(NULL, ncclCommDestroy(comm));
}

static void no_copies(void)
{
    run_on_verbs(2, count_copies, 1);
}

static void pass_on_both_adapters(int rank, int nranks)
{
    ncclComm_t comm = lab_join_as_own_host(rank, nranks);
    pass(comm, rank, 32 * MIB);
    MUST(NULL, ncclCommDestroy(comm));
}

/* The message is 8,192 packets. */
static void stripes(void)
{
    run_on_verbs(2, pass_on_both_adapters, 3000);
}

static void sum_a_few_times(int rank, int nranks)
{
    ncclComm_t comm = join_on_own_adapter(rank, nranks);
    for (size_t count = 10; count <= 1000000; count *= 10)
        MUST(NULL, lab_sum(comm, count));
    MUST(NULL, ncclCommDestroy(comm));
}

static void loss(void)
{
    long before = counter_of(0, "completer_retry_err") + counter_of(1, "completer_retry_err");
    setenv("UCX_RC_TIMEOUT", "100ms", 1);
    lose_packets("1%");
    run_on_verbs(2, sum_a_few_times, 1000);
    lose_packets("0%");
    REQUIRE(NULL, counter_of(0, "completer_retry_err") + counter_of(1, "completer_retry_err") > before,
            "no packet was sent again");
}

static void expect_fallback(void (*body)(int rank, int nranks), const char *notice)
{
    lab_keep_notices();
    lab_run(2, body);
    lab_expect_notice(notice, 1);
}

static void sum_until_told(int rank, int nranks)
{
    ncclComm_t comm = join_on_own_adapter(rank, nranks);
    for (int stop = 0; !stop;) {
        MUST(NULL, lab_sum(comm, 500000));
        board->arrived++;
        stop = board->stage;
        MUST(NULL, ncclAllReduce(&stop, &stop, 1, ncclInt, ncclMin, comm, NULL));
    }
    MUST(NULL, lab_sum(comm, 500000));
    MUST(NULL, ncclCommDestroy(comm));
}

static void survive(const char *fault)
{
    setenv("TUTTI_LINK_TIMEOUT", "12", 1);
    lab_keep_notices();
    lab_start(2, sum_until_told);
    lab_await(&board->arrived, 4);
    lab_shell("%s", fault);
    board->stage = 1;
    lab_finish(2);
    lab_expect_notice("going on without", 0);
    lab_expect_notice("goes on over TCP", 2);
}

static void dies_midway(void)
{
    survive("ip link set wire0 down");
}

static long retries_exceeded(void)
{
    return counter_of(0, "retry_exceeded_err") + counter_of(1, "retry_exceeded_err");
}

/* The adapter gives up after seven timeouts, so the library must notice first. A longer timeout would fail the trial,
 * since a new connection's first packet is sometimes lost. */
static void dies_silently(void)
{
    long before = retries_exceeded();
    setenv("UCX_RC_TIMEOUT", "2s", 1);
    survive("tc qdisc replace dev wire0 root netem loss 100%");
    lose_packets("0%");
    REQUIRE(NULL, retries_exceeded() == before, "the adapter noticed first");
}

static void dead_at_init(void)
{
    setenv("TUTTI_LINK_TIMEOUT", "4", 1);
    lose_packets("100%");
    expect_fallback(sum_a_few_times, "going on without UCX.*its trial with rank");
    lose_packets("0%");
}

/* As in a container. UCX would use its own TCP. */
static void devices_out_of_reach(void)
{
    REQUIRE(NULL, !unshare(CLONE_NEWNS) && !mount("tmpfs", "/dev/infiniband", "tmpfs", 0, NULL), "cannot mount: %m");
    expect_fallback(sum_a_few_times, "going on without UCX.*UCX cannot start");
}

/* A socket that gets the IPv4 packets which arrive at one end. */
static int watch_wire(void)
{
    struct sockaddr_ll wire = {AF_PACKET, htons(ETH_P_IP), (int)if_nametoindex("wire0")};
    int fd = socket(AF_PACKET, SOCK_DGRAM | SOCK_NONBLOCK, 0);
    REQUIRE(NULL, fd >= 0 && bind(fd, (struct sockaddr *)&wire, sizeof wire) == 0, "cannot watch the wire: %m");
    return fd;
}

/* GID 1 is the wire's IPv4 address. The service level shows on no wire, but UCX warns of a setting that it has not
 * used. */
static void settings(void)
{
    enum { TRAFFIC_CLASS = 96 };
    int fd = watch_wire(), seen = 0;
    setenv("NCCL_IB_GID_INDEX", "1", 1);
    setenv("NCCL_IB_TC", "96", 1);
    setenv("NCCL_IB_SL", "3", 1);
    setenv("UCX_LOG_FILE", "stderr", 1);
    run_on_verbs(2, sum_a_few_times, 1000);
    lab_expect_notice("UCX  WARN", 0);
    for (struct iphdr packet; recv(fd, &packet, sizeof packet, 0) > 0; seen++)
        REQUIRE(NULL, IPTOS_DSCP(packet.tos) == TRAFFIC_CLASS, "a packet has traffic class %d", packet.tos);
    REQUIRE(NULL, seen, "no IPv4 packet crossed the wire");
    setenv("NCCL_IB_GID_INDEX", "99", 1);
    expect_fallback(sum_a_few_times, "going on without UCX");
}

/* Counts the queue pairs to which requests to read go, in one direction. */
static int queue_pairs_read_with(const char *setting)
{
    enum { READ_REQUEST = 0x0c, ROCE_PORT = 4791, MOST = 16 };
    int fd = watch_wire(), room = 64 << 20, count = 0;
    REQUIRE(NULL, setsockopt(fd, SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof room) == 0, "cannot keep the packets: %m");
    setenv("NCCL_IB_GID_INDEX", "1", 1);
    setenv("NCCL_IB_QPS_PER_CONNECTION", setting, 1);
    run_on_verbs(2, sum_a_few_times, 1000);
    struct {
        struct iphdr ip;
        struct udphdr udp;
        uint8_t opcode, flags[3];
        uint32_t queue_pair;
    } packet;
    uint32_t seen[MOST];
    while (recv(fd, &packet, sizeof packet, 0) > 0 && count < MOST) {
        if (packet.ip.protocol != IPPROTO_UDP || ntohs(packet.udp.dest) != ROCE_PORT || packet.opcode != READ_REQUEST)
            continue;
        int at = 0;
        for (seen[count] = ntohl(packet.queue_pair) & 0xffffff; seen[at] != seen[count];)
            at++;
        count += at == count;
    }
    close(fd);
    return count;
}

static void queue_pairs(void)
{
    int one = queue_pairs_read_with("1"), many = queue_pairs_read_with("128");
    REQUIRE(NULL, one == 1 && many == 4, "long messages took %d queue pairs, and %d when many were asked for", one,
            many);
}

int main(int argc, char **argv)
{
    /* The last leaves the wire down. */
    static const struct scenario scenarios[] = {{"matrix", matrix},
                                                {"no_copies", no_copies},
                                                {"stripes", stripes},
                                                {"settings", settings},
                                                {"queue_pairs", queue_pairs},
                                                {"loss", loss},
                                                {"dead_at_init", dead_at_init},
                                                {"devices_out_of_reach", devices_out_of_reach},
                                                {"dies_silently", dies_silently},
                                                {"dies_midway", dies_midway},
                                                {0}};
    REQUIRE(NULL, if_nametoindex("wire0"), "run this with tests/guest/run tests/guest/soft-roce");
    return lab_main(argc > 1 ? argv[1] : "*", (const struct scenario *const[]){ucx_scenarios, scenarios, NULL}, false);
}
