/* Where GPU ranks' bytes go on each machine that the stand-ins pose as, and what the user is told of it. The counts are
 * the kernel's, of what sockets sent, and the stand-in's, of what lies in pinned memory. */
#include "harness/runner.h"
#include "standin/tally.h"
#include <dirent.h>
#include <dlfcn.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

/* Every word that ranks exchange has this in its upper half. */
enum { MARK = 0x7a5c0000, UPPER_HALF = (int)0xffff0000, BLOCK_WORDS = 16 * KIB };
enum { RCCL_ALL_REDUCE = 4 };

struct expected {
    const char *slow_pairs; /* as "03 13": those whose ranks do not map each other */
    const char *notice;     /* in the job's one notice, if it has any */
    const char *algorithm;  /* of a large all-reduce */
    bool slow;              /* some of which leaves the links between GPUs */
};

/* The test's own buffers count too, until they are freed. */
static size_t pinned_words(const struct rank *rank, uint32_t mask, uint32_t value)
{
    void *driver = dlopen(rank->gpu.kind == DEVICE_HIP ? "libamdhip64.so.7" : "libcuda.so.1", RTLD_NOW);
    typeof(standin_pinned_words) *count = dlsym(driver, "standin_pinned_words");
    REQUIRE(rank, count, "the driver is not the stand-in");
    return count(mask, value);
}

/* By all of this process's TCP sockets, whatever they are for. */
static uint64_t bytes_sent(void)
{
    uint64_t bytes = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    REQUIRE(NULL, descriptors, "cannot list descriptors: %m");
    for (const struct dirent *entry; (entry = readdir(descriptors));) {
        struct tcp_info info = {0};
        if (getsockopt(atoi(entry->d_name), IPPROTO_TCP, TCP_INFO, &info, &(socklen_t){sizeof info}) == 0)
            bytes += info.tcpi_bytes_sent - info.tcpi_bytes_retrans;
    }
    closedir(descriptors);
    return bytes;
}

static void settle(struct rank *rank)
{
    OK(rank_wait(rank));
    job_barrier(rank, 1);
}

/* Rank 0 gives the mark, and every rank a 1. Returns what this process has sent meanwhile. */
static uint64_t sum_marks(struct rank *rank, size_t words)
{
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, words * sizeof(int));
    int *values = (int *)data.host;
    for (size_t i = 0; i < words; i++)
        values[i] = (rank->rank ? 0 : MARK) + 1;
    buffer_upload(rank, &data, data.bytes);
    settle(rank);
    uint64_t before = bytes_sent();
    job_barrier(rank, 1);
    OK(ncclAllReduce(data.device, data.device, words, ncclInt, ncclSum, rank->comm, rank->stream));
    buffer_download(rank, &data, data.bytes);
    settle(rank);
    uint64_t sent = bytes_sent() - before;
    for (size_t i = 0; i < words; i++)
        REQUIRE(rank, values[i] == MARK + rank->nranks, "word %zu is %#x", i, values[i]);
    job_barrier(rank, 1);
    buffer_free(rank, &data);
    job_barrier(rank, 1);
    return sent;
}

static int word_for(int from, int to)
{
    return MARK | 1 << 15 | from << 8 | to;
}

static bool is_slow(const struct rank *rank, int peer)
{
    const struct expected *expected = rank->job->context;
    char pair[] = {(char)('0' + MIN(rank->rank, peer)), (char)('0' + MAX(rank->rank, peer)), 0};
    return strstr(expected->slow_pairs, pair);
}

/* A block is shorter than a FIFO, so all that has passed through one is still there. */
BODY(only_slow_pairs_use_the_host)
{
    size_t words = (size_t)rank->nranks * BLOCK_WORDS, total = 0;
    struct buffer in = buffer_alloc(rank, BUFFER_PLAIN, words * sizeof(int));
    struct buffer out = buffer_alloc(rank, BUFFER_PLAIN, in.bytes);
    for (size_t i = 0; i < words; i++)
        ((int *)in.host)[i] = word_for(rank->rank, (int)(i / BLOCK_WORDS));
    buffer_upload(rank, &in, in.bytes);
    settle(rank);
    OK(ncclAllToAll(in.device, out.device, BLOCK_WORDS, ncclInt, rank->comm, rank->stream));
    buffer_download(rank, &out, out.bytes);
    settle(rank);
    for (size_t i = 0; i < words; i++)
        CHECK(((int *)out.host)[i] == word_for((int)(i / BLOCK_WORDS), rank->rank));
    buffer_free(rank, &in);
    buffer_free(rank, &out);
    for (int peer = 0; peer < rank->nranks; peer++) {
        size_t wanted = is_slow(rank, peer) ? BLOCK_WORDS : 0,
               sent = pinned_words(rank, ~0U, word_for(rank->rank, peer));
        REQUIRE(rank, sent == wanted, "%zu words for rank %d passed through the host, not %zu", sent, peer, wanted);
        total += 2 * wanted;
    }
    CHECK(pinned_words(rank, UPPER_HALF, MARK) == total);

    /* Of a sum, the ranks of a lone slow pair send each other their own shares and nobody else's. */
    sum_marks(rank, (size_t)rank->nranks * BLOCK_WORDS);
    size_t summed = pinned_words(rank, ~0U, MARK + rank->nranks);
    if (!total || strcmp(((const struct expected *)rank->job->context)->slow_pairs, "12") == 0)
        REQUIRE(rank, summed == total, "%zu words of the sum passed through the host, not %zu", summed, total);
}

static const char *algorithm_for(const struct rank *rank, int collective, size_t count, const char **protocol_name)
{
    int algorithm, protocol, channels;
    const char *name;
    OK(rcclGetAlgoInfo(rank->comm, collective, count, ncclFloat, 0, 0, 1, &algorithm, &protocol, &channels));
    OK(rcclGetAlgoName(algorithm, &name));
    OK(rcclGetProtocolName(protocol, protocol_name));
    return name;
}

BODY(a_quarter_leaves_each_gpu)
{
    size_t bytes = 2 * MIB;
    uint64_t sent = sum_marks(rank, bytes / sizeof(int));
    if (rank->rank == 0)
        printf("rank %d sent %lu bytes of %zu\n", rank->rank, sent, bytes);
    REQUIRE(rank, sent >= bytes / 4 && sent <= bytes / 4 + bytes / 32, "%lu bytes of %zu left the GPU", sent, bytes);
}

/* Whatever leaves a GPU for the host or the network passes through pinned memory. */
BODY(all_stays_on_the_device)
{
    const char *protocol;
    sum_marks(rank, 72 * KIB);
    CHECK(pinned_words(rank, UPPER_HALF, MARK) == 0);
    CHECK(strcmp(algorithm_for(rank, RCCL_ALL_REDUCE, GIB, &protocol), "twolevel") != 0);
}

/* Each of the two ranks sends the other half, and then its own half's sum. */
BODY(all_goes_to_the_network)
{
    size_t bytes = 288 * KIB;
    CHECK(sum_marks(rank, bytes / sizeof(int)) >= bytes);
    CHECK(pinned_words(rank, UPPER_HALF, MARK) > 0);
}

static void run_collective(const struct rank *rank, int collective, char *in, char *out, size_t count)
{
    ncclComm_t comm = rank->comm;
    OK(collective == 0   ? ncclBroadcast(in, out, count, ncclFloat, 0, comm, rank->stream)
       : collective == 1 ? ncclReduce(in, out, count, ncclFloat, ncclSum, 0, comm, rank->stream)
       : collective == 2 ? ncclAllGather(in, out, count, ncclFloat, comm, rank->stream)
       : collective == 3 ? ncclReduceScatter(in, out, count, ncclFloat, ncclSum, comm, rank->stream)
                         : ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, rank->stream));
}

BODY(what_is_reported_runs)
{
    static const size_t counts[] = {16, 96 * KIB};
    const struct expected *expected = rank->job->context;
    struct buffer in = buffer_alloc(rank, BUFFER_PLAIN, rank->nranks * counts[1] * sizeof(float));
    struct buffer out = buffer_alloc(rank, BUFFER_PLAIN, in.bytes);
    const char *name = NULL, *protocol;
    job_barrier(rank, 1);
    for (int i = 0; i < 2 * (RCCL_ALL_REDUCE + 1); i++) {
        int log_file = output_create();
        size_t count = counts[i % 2];
        CHECK(dup2(log_file, STDOUT_FILENO) >= 0);
        run_collective(rank, i / 2, in.device, out.device, count);
        OK(rank_wait(rank));
        char *log = output_read(log_file), wanted[64];
        name = algorithm_for(rank, i / 2, count, &protocol);
        snprintf(wanted, sizeof wanted, " of %zu bytes: %s", count * sizeof(float), name);
        REQUIRE(rank, strstr(log, wanted) && !strstr(log, "; LL") == (strcmp(protocol, "LL") != 0),
                "collective %d is reported as %s and %s, but logged: %s", i / 2, name, protocol, log);
        free(log);
        close(log_file);
    }
    REQUIRE(rank, strcmp(name, expected->algorithm) == 0, "the all-reduce ran as %s", name);

    /* PCIe's 20 GB/s would take 53 ms for a GiB, and a link between GPUs takes a tenth of that. */
    ncclSimInfo_t simulated = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    run_collective(rank, RCCL_ALL_REDUCE, in.device, in.device, GIB / sizeof(float));
    OK(ncclGroupSimulateEnd(&simulated));
    REQUIRE(rank, (simulated.estimatedTime > 30e3) == expected->slow, "a GiB is to take %g us",
            simulated.estimatedTime);
    job_barrier(rank, 1);
    buffer_free(rank, &in);
    buffer_free(rank, &out);
}

BODY(sharers_are_told_of_the_proxy)
{
    int log_file = output_create();
    CHECK(dup2(log_file, STDOUT_FILENO) >= 0);
    rank_join(rank);
    char *log = output_read(log_file);
    CHECK(!strstr(log, "processes share a GPU") == (rank->rank > 0));
    free(log);
}

/* GPU 1 is bridged to this one, and GPU 2 is not. */
BODY(the_pose_is_enforced)
{
    void *memory;
    OK(ncclMemAlloc(&memory, 2 * MIB));
    for (int ordinal = 1; ordinal <= 2; ordinal++) {
        struct gpu_device peer;
        ncclResult_t wanted = ordinal == 1 ? ncclSuccess : ncclUnhandledCudaError;
        OK(gpu_find_device(rank->gpu.kind, ordinal, &peer));
        CHECK(runtime_enable_peer(&rank->gpu, &peer) == wanted);
        CHECK(runtime_virtual_allow(&rank->gpu, memory, 2 * MIB, ordinal) == wanted);
    }
    OK(ncclMemFree(memory));
}

static int run_and_read_notices(struct job *job)
{
    const struct expected *expected = job->context;
    int file = output_create(), kept = dup(STDERR_FILENO), notices = 0;
    REQUIRE(NULL, kept >= 0 && dup2(file, STDERR_FILENO) >= 0, "cannot keep the notices: %m");
    int status = job_run(job);
    dup2(kept, STDERR_FILENO);
    char *text = output_read(file);
    for (const char *at = text; (at = strstr(at, "tutti:")); at++)
        notices++;
    bool right = expected->notice ? notices == 1 && strstr(text, expected->notice) : notices == 0;
    if (status || !right)
        fprintf(stderr, "%sThe notice should be: %s\n", text, expected->notice ?: "none");
    free(text);
    return status ?: !right;
}

/* clang-format off */
#define POSED(name, on, function, variables, expectation, ...)                                                  \
    {name, {.body = function, .settings = "NCCL_NET=Socket " variables,                                          \
            .context = &(struct expected){expectation}, __VA_ARGS__}, on, run_and_read_notices}
#define LIST(...) __VA_ARGS__
#define PAIRS(name, on, ranks, variables, ...) \
    POSED("pairs/" name, on, only_slow_pairs_use_the_host, variables, LIST(__VA_ARGS__), .nranks = ranks)
#define REPORT(name, ranks, ranks_a_host, variables, ...)                                                        \
    POSED("report/" name, ON_CUDA, what_is_reported_runs, "NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=TUNING " variables, \
          LIST(.algorithm = __VA_ARGS__), .nranks = ranks, .hosts = ranks_a_host)
/* Ranks 1 and 2 are on one switch, rank 0 is on the next, and rank 3 is on the other socket. */
#define SOCKETS "STANDIN_POSE=sockets STANDIN_FIRST_DEVICE=1 STANDIN_DEVICES=4"
#define NVL72 "STANDIN_POSE=nvl72 NCCL_MAX_CTAS=1 STANDIN_THREADS=32"

int main(int argc, char **argv)
{
    const struct test_case cases[] = {
        PAIRS("linked_across_sockets", ON_GPU, 3, "STANDIN_POSE=mesh STANDIN_FIRST_DEVICE=2 STANDIN_DEVICES=3", ""),
        PAIRS("linked_says_the_driver", ON_CUDA, 3,
              "STANDIN_POSE=switch STANDIN_FIRST_DEVICE=2 STANDIN_DEVICES=3 STANDIN_FAIL=management", ""),
        PAIRS("broken", ON_GPU, 4, "STANDIN_POSE=broken_pair", "12", "the driver denies peer access"),
        PAIRS("bridged", ON_GPU, 4, "STANDIN_POSE=bridged", "02 03 12 13"),
        PAIRS("no_peer_access", ON_GPU, 2, "STANDIN_POSE=no_peer_access", "01"),
        PAIRS("cgroup", ON_GPU, 3, "STANDIN_POSE=cgroup", "01 02 12", "a cgroup for each GPU"),
        PAIRS("cgroup_accepted", ON_CUDA, 2, "STANDIN_POSE=cgroup NCCL_P2P_LEVEL=LOC", "01"),
        PAIRS("failed_import", ON_CUDA, 2, "STANDIN_POSE=switch STANDIN_FAIL=import", "01", "cuMemImport"),
        PAIRS("lost_writes", ON_CUDA, 2, "STANDIN_POSE=switch STANDIN_FAIL=drop_writes", "01", "gets lost"),
        PAIRS("sockets", ON_CUDA, 4, SOCKETS, "03 13 23"),
        PAIRS("level_pix", ON_GPU, 4, SOCKETS " NCCL_P2P_LEVEL=PIX", "01 02 03 13 23"),
        PAIRS("level_sys", ON_CUDA, 4, SOCKETS " NCCL_P2P_LEVEL=SYS", ""),
        POSED("pairs/enforced", ON_CUDA, the_pose_is_enforced, "STANDIN_POSE=bridged", "", .nranks = 1),

        POSED("network/two_hosts_of_four", ON_CUDA, a_quarter_leaves_each_gpu, "STANDIN_POSE=switch", "",
              .nranks = 8, .hosts = "4"),
        POSED("rack", ON_CUDA, all_stays_on_the_device, NVL72, "",
              .nranks = 72, .hosts = "4", .layout = AS_THREADS, .seconds = 240),
        POSED("fabric/two_cliques", ON_CUDA, a_quarter_leaves_each_gpu, NVL72, "",
              .nranks = 8, .hosts = "16,16,17,17,18,18,19,19"),
        POSED("fabric/refused", ON_CUDA, all_goes_to_the_network, NVL72 " NCCL_MNNVL_ENABLE=0", "",
              .nranks = 2, .hosts = "1"),
        POSED("fabric/no_imex", ON_CUDA, all_goes_to_the_network, NVL72 " STANDIN_FAIL=imex", LIST("", "nvidia-imex"),
              .nranks = 2, .hosts = "1"),

        REPORT("direct", 3, NULL, "STANDIN_POSE=switch", "direct"),
        REPORT("forced", 3, NULL, "STANDIN_POSE=switch NCCL_ALGO=Ring", "ring"),
        REPORT("time_sliced", 2, NULL, "NCCL_ALGO=Ring", "direct"),
        REPORT("broken_pair", 4, NULL, "STANDIN_POSE=broken_pair", "direct", .notice = "denies", .slow = true),
        REPORT("forced_past_a_broken_pair", 4, NULL, "STANDIN_POSE=broken_pair NCCL_ALGO=Ring", "ring",
               .notice = "denies", .slow = true),
        REPORT("bridged", 4, NULL, "STANDIN_POSE=bridged", "twolevel", .slow = true),
        REPORT("hosts", 4, "2", "STANDIN_POSE=switch", "twolevel", .slow = true),
        POSED("proxy", ON_CUDA, sharers_are_told_of_the_proxy, "NCCL_DEBUG=INFO", "",
              .nranks = 2, .hosts = "1", .unjoined = true),
    };
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
/* clang-format on */
