/* Where the FIFOs to other hosts lie, as the test plug-in sees it, and what becomes of them in a fault. The cases whose
 * names start with "posed" need a stand-in's PCI bus. */
#include "harness/runner.h"
#include "net/plugin_tally.h"
#include <libgen.h>
#include <limits.h>

enum { LONG_WORDS = 3 * MIB / 4 + 1, FLOOD_WORDS = 32 * MIB / 4 };

struct expected {
    const char *places; /* by rank: 'g' for GPU memory, 'd' for that as a DMA-BUF, 'p' for pinned, and 'c' for a copy */
    const char *notice;
    int device;
    enum stall stalls;
};

static char plugin[PATH_MAX];

static void start_swap(struct rank *rank, ncclComm_t comm, const struct buffer *buffer, size_t words)
{
    int n = rank->nranks;
    OK(ncclGroupStart());
    OK(ncclSend(buffer->device, words, ncclUint32, (rank->rank + 1) % n, comm, rank->stream));
    OK(ncclRecv(buffer->device + words * 4, words, ncclUint32, (rank->rank + n - 1) % n, comm, rank->stream));
    OK(ncclGroupEnd());
}

static void swap(struct rank *rank, ncclComm_t comm, const struct buffer *buffer, size_t words)
{
    static uint32_t round;
    uint32_t *host = (uint32_t *)buffer->host, sender = (rank->rank + rank->nranks - 1) % rank->nranks;
    rank_doing(rank, "swapping %zu words", words);
    round++;
    for (size_t i = 0; i < words; i++)
        host[i] = hash_mix(hash_mix(round, rank->rank), i);
    buffer_upload(rank, buffer, words * 4);
    start_swap(rank, comm, buffer, words);
    buffer_download(rank, buffer, 2 * words * 4);
    OK(rank_wait(rank));
    for (size_t i = 0; i < words; i++)
        REQUIRE(rank, host[words + i] == (uint32_t)hash_mix(hash_mix(round, sender), i), "word %zu is wrong", i);
}

/* Other processes change the figure on a real GPU. */
static size_t memory_left(const struct rank *rank)
{
    struct gpu_properties properties;
    size_t bytes;
    OK(runtime_properties(&rank->gpu, &properties));
    OK(runtime_memory_left(&rank->gpu, &bytes));
    return strstr(properties.name, "Stand-in") ? bytes : 0;
}

/* In a body that has not joined. */
static void join_with(struct rank *rank, const char *name, const char *value_of_rank_1)
{
    if (rank->rank == 1)
        setenv(name, value_of_rank_1, 1);
    rank_join(rank);
}

/* Without GPUDirect, the short bundle that ends a long send is copied. */
static void check_places(struct rank *rank)
{
    const struct expected *expected = rank->job->context;
    struct plugin_tally *tally = find_tally(plugin);
    CHECK(tally);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, 2 * LONG_WORDS * sizeof(uint32_t));
    char place = expected->places[rank->rank];
    for (int sent = 0; sent < 2; sent++)
        tally->gpu_bytes[sent] = tally->pinned_bytes[sent] = 0;
    for (size_t words = 1; words < LONG_WORDS; words *= 31)
        swap(rank, rank->comm, &buffer, words);
    swap(rank, rank->comm, &buffer, LONG_WORDS);
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    for (int sent = 0; sent < 2; sent++) {
        size_t on_gpu = tally->gpu_bytes[sent], pinned = tally->pinned_bytes[sent];
        bool is_right = place == 'c'   ? !on_gpu && !pinned
                        : place == 'p' ? !on_gpu && pinned >= 2 * MIB
                                       : on_gpu >= 3 * MIB && !pinned;
        REQUIRE(rank, is_right, "it %s %zu bytes in GPU memory and %zu in pinned memory", sent ? "sent" : "received",
                on_gpu, pinned);
    }
    CHECK((tally->dma_bufs > 0) == (place == 'd'));
    CHECK(tally->devices == 1U << expected->device && tally->keys == 0);
    buffer_free(rank, &buffer);
}

BODY(slots_lie)
{
    size_t before = memory_left(rank);
    rank_join(rank);
    check_places(rank);
    REQUIRE(rank, memory_left(rank) == before, "%zu bytes of GPU memory remain", before - memory_left(rank));
}

BODY(one_rank_declines)
{
    join_with(rank, "NCCL_NET_GDR_LEVEL", "LOC");
    check_places(rank);
}

BODY(one_adapter_misses)
{
    join_with(rank, "TEST_PLUGIN", "misses_gpu");
    check_places(rank);
}

/* The requests cannot be cancelled, and to close their connections would break the parent's too. Unless something
 * stalls, rank 0 has sent more than rank 1 has room for. */
BODY(abort_leaves_requests)
{
    enum stall stalls = ((const struct expected *)rank->job->context)->stalls;
    struct plugin_tally *tally = find_tally(plugin);
    CHECK(tally);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, FLOOD_WORDS * sizeof(uint32_t));
    swap(rank, rank->comm, &buffer, LONG_WORDS);
    ncclComm_t child;
    OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    swap(rank, child, &buffer, LONG_WORDS);
    job_barrier(rank, 1);
    tally->stalls = stalls;
    job_barrier(rank, 1);
    if (stalls)
        start_swap(rank, child, &buffer, LONG_WORDS);
    else if (rank->rank == 0)
        OK(ncclSend(buffer.device, FLOOD_WORDS, ncclUint32, 1, child, rank->stream));
    rank_doing(rank, "waiting for the link to be held up");
    while (stalls && !tally->stalled_in)
        sleep_seconds(0.01);
    sleep_seconds(0.5);
    job_barrier(rank, 1);
    OK(ncclCommAbort(child));
    job_barrier(rank, 1);
    tally->stalls = STALLS_NOTHING;
    rank_doing(rank, "waiting for the closed links to drain");
    /* What stays is the parent's link: in each direction, the slots on two connections and the FIFO on one. */
    while (tally->keys > 2 * 3)
        sleep_seconds(0.01);
    swap(rank, rank->comm, &buffer, LONG_WORDS);
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

/* The last communicator's memory would be freed at once, while the plug-in still has it. */
BODY(abort_abandons_requests)
{
    size_t before = memory_left(rank);
    rank_join(rank);
    struct plugin_tally *tally = find_tally(plugin);
    CHECK(tally);
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, 2 * LONG_WORDS * sizeof(uint32_t));
    tally->stalls = STALLS_RECEIVES;
    start_swap(rank, rank->comm, &buffer, LONG_WORDS);
    while (!tally->stalled_in)
        sleep_seconds(0.01);
    job_barrier(rank, 1);
    OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
    OK(rank_wait(rank));
    CHECK(tally->keys == 0);
    OK(ncclCommInitAll(&rank->comm, 1, &rank->gpu.ordinal));
    OK(ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    buffer_free(rank, &buffer);
    REQUIRE(rank, memory_left(rank) == before, "%zu bytes of GPU memory remain", before - memory_left(rank));
    /* Host memory has lost its pages, and kept its addresses. */
    CHECK(((const struct expected *)rank->job->context)->places[rank->rank] == 'g' || *tally->stalled_in == 0);
}

static int run_and_read_notices(struct job *job)
{
    const char *notice = ((const struct expected *)job->context)->notice;
    int file = output_create(), kept = dup(STDERR_FILENO);
    REQUIRE(NULL, kept >= 0 && dup2(file, STDERR_FILENO) >= 0, "cannot keep the notices: %m");
    int status = job_run(job);
    dup2(kept, STDERR_FILENO);
    char *text = output_read(file);
    bool is_right = notice ? strstr(text, notice) != NULL : !strstr(text, "tutti:");
    if (status || !is_right)
        fprintf(stderr, "%sThe notice should be: %s\n", text, notice ?: "none");
    free(text);
    return status ?: !is_right;
}

/* clang-format off */
#define EXPECT(name, function, variables, ...)                                                                 \
    {name, {.nranks = 2, .hosts = "1", .unjoined = true, .body = (function), .settings = (variables),          \
            .context = &(struct expected){__VA_ARGS__}}, ON_GPU, run_and_read_notices}
#define ABORT(variables, stall)                                                                                \
    CASE_ON(ON_GPU, abort_leaves_requests, .nranks = 2, .hosts = "1", .settings = (variables),                 \
            .context = &(struct expected){.stalls = (stall)})
/* clang-format on */
#define HOST_ONLY "TEST_PLUGIN_MEMORY=1"
#define ANYWHERE "NCCL_NET_GDR_LEVEL=SYS TEST_PLUGIN_MEMORY="
#define GPU_TOO ANYWHERE "3"
/* The GPU is at 18. */
#define BUSES(first, second, memory)                                                             \
    "STANDIN_POSE=sockets STANDIN_DEVICES=1 TEST_PLUGIN_MEMORY=" #memory " TEST_PLUGIN_DEVICE0=" \
    "/absent/0000:" #first ":00.0 TEST_PLUGIN_DEVICE1=/absent/0000:" #second ":00.0"

static const struct test_case cases[] = {
    EXPECT("place/by_address", slots_lie, GPU_TOO, "gg"),
    EXPECT("place/host_only", slots_lie, HOST_ONLY, "pp"),
    EXPECT("place/disabled", slots_lie, "TEST_PLUGIN_MEMORY=7 NCCL_NET_GDR_LEVEL=0", "pp"),
    EXPECT("place/checksums", slots_lie, GPU_TOO " TUTTI_CHECKSUM=1", "cc"),
    EXPECT("place/mixed", one_rank_declines, GPU_TOO, "gp"),
    EXPECT("place/unknown_distance", slots_lie, "TEST_PLUGIN_MEMORY=3", "pp", "is unknown. Install hwloc"),
    EXPECT("place/over_the_limit", slots_lie, GPU_TOO " TUTTI_GPU_STAGING=4M", "pp", "fit in TUTTI_GPU_STAGING"),
    EXPECT("place/refused", slots_lie, GPU_TOO " TEST_PLUGIN=refuses_gpu TUTTI_LINK_TIMEOUT=4", "pp",
           "going on without GPUDirect RDMA"),
    EXPECT("place/lost_writes", one_adapter_misses, GPU_TOO, "pp", "came altered. NCCL_NET_GDR_LEVEL=LOC skips"),
    EXPECT("posed/dma_buf", slots_lie, ANYWHERE "5", "dd"),
    EXPECT("posed/driver_gives_no_dma_buf", slots_lie, ANYWHERE "7 STANDIN_FAIL=dma_buf", "gg"),
    EXPECT("posed/needs_dma_buf", slots_lie, ANYWHERE "5 STANDIN_FAIL=dma_buf", "pp", "needs a DMA-BUF"),
    EXPECT("posed/nearest", slots_lie, BUSES(48, 28, 3), "gg", .device = 1),
    EXPECT("posed/default_level", slots_lie, BUSES(48, 68, 3), "gg"),
    EXPECT("posed/misspelt_level", slots_lie, BUSES(68, 48, 3) " NCCL_NET_GDR_LEVEL=near", "gg", .device = 1),
    EXPECT("posed/beyond_default", slots_lie, BUSES(68, 88, 3), "pp"),
    EXPECT("posed/beyond_level", slots_lie, BUSES(48, 68, 3) " NCCL_NET_GDR_LEVEL=PIX", "pp"),
    EXPECT("posed/near_but_unable", slots_lie, BUSES(28, 68, 1), "pp", "takes no GPU memory"),
    EXPECT("abort_abandons_requests", abort_abandons_requests, GPU_TOO, "gg"),
    EXPECT("abort_abandons_requests", abort_abandons_requests, HOST_ONLY, "pp"),
    ABORT(GPU_TOO, STALLS_NOTHING),
    ABORT(GPU_TOO, STALLS_RECEIVES),
    ABORT(GPU_TOO, STALLS_SENDS),
    ABORT(HOST_ONLY, STALLS_RECEIVES),
};

/* The build may be a copy, so the plug-in is found beside the program. */
int main(int argc, char **argv)
{
    snprintf(plugin, sizeof plugin, "%s/libnccl-net-test12.so", dirname(strdupa(argv[0])));
    setenv("NCCL_NET_PLUGIN", plugin, 1);
    setenv("TUTTI_GPU_PATH", "spin", 1);
    setenv("NCCL_MAX_CTAS", "4", 1); /* enough for bundles that leave pinned memory without a copy */
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
