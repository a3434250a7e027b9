/* Networking from kernels. */
#include "device_harness.h"
#include <stdlib.h>

static ncclWindow_t zeroed_window(const struct rank *rank, size_t bytes, char **memory)
{
    ncclWindow_t window;
    MUST(rank, ncclMemAlloc((void **)memory, bytes));
    MUST(rank, runtime_fill(&rank->gpu, *memory, 0, bytes, rank->stream)
                   ?: runtime_stream_synchronize(&rank->gpu, rank->stream));
    MUST(rank, ncclCommWindowRegister(rank->comm, *memory, bytes, &window, 0));
    return window;
}

static void create_with_gin(const struct rank *rank, ncclDevComm *comm)
{
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
    requirements.ginSignalCount = GIN_SIGNALS;
    requirements.ginCounterCount = GIN_COUNTERS;
    requirements.barrierCount = requirements.worldGinBarrierCount = GIN_BLOCKS;
    MUST(rank, ncclDevCommCreate(rank->comm, &requirements, comm));
}

static void gin(struct rank *rank, int driven)
{
    int lanes = warp_size(rank), nlocal = rank->job->hosts ? (int)strtol(rank->job->hosts, NULL, 10) : rank->nranks;
    ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    MUST(rank, ncclCommQueryProperties(rank->comm, &properties));
    CHECK(properties.deviceApiSupport && properties.hostRmaSupport && properties.ginType == NCCL_GIN_TYPE_PROXY);
    CHECK(properties.nLsaTeams == rank->nranks / nlocal &&
          same_team(ncclTeamLsa(rank->comm), (ncclTeam){nlocal, rank->rank % nlocal, 1}));
    char *memory;
    struct gin_arguments arguments = {.window = zeroed_window(rank, GIN_BLOCKS * sizeof(struct gin_mail), &memory),
                                      .good = pinned(rank, GIN_BLOCKS * sizeof(uint32_t))};
    create_with_gin(rank, &arguments.comm);
    run(rank, "use_gin", GIN_BLOCKS, WARPS * lanes, &arguments, true);
    job_barrier(rank, driven);
    static const enum coop_kind kinds[] = {COOP_THREAD, COOP_WARP, COOP_THREAD};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        rank_doing(rank, "GIN with groups of kind %d", kinds[i]);
        arguments.kind = kinds[i];
        arguments.rounds = 2;
        run(rank, "use_gin", GIN_BLOCKS, WARPS * lanes, &arguments, true);
        MUST(rank, rank_wait(rank));
        arguments.first_round += arguments.rounds;
        for (int block = 0; block < GIN_BLOCKS; block++)
            CHECK(arguments.good[block] == arguments.first_round * (2 + rank->nranks * (2 + 2 * LETTER_WORDS)));
    }
    MUST(rank, ncclDevCommDestroy(rank->comm, &arguments.comm));
    job_barrier(rank, driven);
    MUST(rank, ncclCommWindowDeregister(rank->comm, arguments.window));
    MUST(rank, ncclMemFree(memory));
}

struct test_window {
    ncclWindow_t handle;
    char *memory;
    uint64_t key;
};

/* A descriptor for the other of two ranks, whose unused fields are garbage, and a window of 2 MiB. */
static struct post_arguments prepare_post(const struct rank *rank, struct test_window *window)
{
    struct post_arguments post = {.peer = 1 - rank->rank};
    window->handle = zeroed_window(rank, 2 * MIB, &window->memory);
    window->key = read_word(rank, window->handle->ginWins);
    create_with_gin(rank, &post.comm);
    memset(&post.descriptor, 0xb7, sizeof post.descriptor);
    run(rank, "post_descriptor", 1, 1, &post, true);
    post.count = 1;
    return post;
}

static void post_as(const struct rank *rank, struct post_arguments *post, unsigned kind, size_t bytes,
                    uint64_t from_key, size_t from, uint64_t to_key, size_t to)
{
    tuttiGinDescriptor *descriptor = &post->descriptor;
    descriptor->kind = kind;
    descriptor->bytes = bytes;
    descriptor->fromWindow = from_key;
    descriptor->fromOffset = from;
    descriptor->toWindow = to_key;
    descriptor->toOffset = to;
    run(rank, "post_descriptor", 1, 1, post, true);
}

/* What only NVIDIA's headers post, and transfers of more than one batch. */
static void gin_descriptors(struct rank *rank, int driven)
{
    const size_t half = MIB - 4;
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    char *memory = window.memory;
    uint64_t key = window.key;
    MUST(rank, runtime_fill(&rank->gpu, memory, 1 + rank->rank, half, rank->stream) ?: rank_wait(rank));
    job_barrier(rank, driven);
    post_as(rank, &post, TUTTI_GIN_GET, half, key, 0, key, half);
    post_as(rank, &post, TUTTI_GIN_FLUSH, 0, 0, 0, 0, 0);
    for (size_t at = half; at < 2 * half; at += (half - 4) / 2)
        CHECK(read_word(rank, memory + at) == (1 + post.peer) * 0x01010101U);
    job_barrier(rank, driven);

    post.descriptor.amountLow = 3;
    post.descriptor.amountHigh = 1 << 16;
    post.count = 100;
    post_as(rank, &post, TUTTI_GIN_WINDOW_SIGNAL | TUTTI_GIN_SIGNAL_ADD, 0, key, 2 * half, 0, 0);
    post.descriptor.signal = 0;
    post.count = post.awaited = 1;
    post_as(rank, &post, TUTTI_GIN_PUT | TUTTI_GIN_SIGNAL_INC, half, key, half, key, 0);
    CHECK(read_word(rank, memory + 2 * half) == 300 && read_word(rank, memory + 2 * half + 4) == 100);
    CHECK(read_word(rank, memory + half - 4) == (1 + rank->rank) * 0x01010101U);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, driven);
}

static void *read_pointer(const struct rank *rank, const void *address)
{
    return (void *)((uintptr_t)read_word(rank, (const char *)address + 4) << 32 | read_word(rank, address));
}

/* Puts of a value with signal 9 and counter 2, on the last of 3 contexts, as NVIDIA's earlier headers post them. */
BODY(gin_short_descriptors)
{
    static const struct {
        unsigned version, handle, context;
        uint64_t completion;
    } layouts[] = {{22903, 160, 0, UINT64_C(5) << 40 | 9 << 24 | 2 << 8},
                   {22907, 144, 96, UINT64_C(5) << 48 | 9 << 24 | 2 << 1}};
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    CHECK(read_word(rank, &window.handle->ginWins[2]) == window.key);
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        union {
            ncclDevComm comm;
            char *pointers[32];
        } out;
        ncclDevCommRequirements requirements = {sizeof requirements,    NCCL_API_MAGIC,       layouts[i].version,
                                                .ginForceEnable = true, .ginContextCount = 3, .ginSignalCount = 10,
                                                .ginCounterCount = 3};
        MUST(rank, ncclDevCommCreate(rank->comm, &requirements, &out.comm));
        const tuttiGinContext *context = post.comm.ginHandles[0] =
            out.pointers[layouts[i].handle / 8] + layouts[i].context;
        unsigned kind = TUTTI_GIN_PUT | TUTTI_GIN_INLINE | TUTTI_GIN_COUNTER | TUTTI_GIN_SIGNAL_ADD;
        post.descriptor = (tuttiGinDescriptor){
            {4 << 7 | kind << 1, layouts[i].version << 8, 0, 64 << 1, window.key << 1, layouts[i].completion}};
        post.is_short = true;
        post.count = 100;
        post.awaited = -1;
        run(rank, "post_descriptor", 1, 1, &post, true);
        const uint64_t *signals = read_pointer(rank, (const void *)&context->signals),
                       *counters = read_pointer(rank, (const void *)&context->counters);
        while (read_word(rank, signals + 9) != 500 || read_word(rank, counters + 2) != 100)
            MUST(rank, rank_wait(rank));
        CHECK(read_word(rank, window.memory + 64) == layouts[i].version);
        MUST(rank, ncclDevCommDestroy(rank->comm, &out.comm));
    }
}

/* Rank 0 posts far more than a queue holds. Both ranks wait for a signal that never comes. */
static void expect_refusal(struct rank *rank, unsigned kind, size_t bytes, size_t to, const char *words)
{
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    job_barrier(rank, 1);
    post.count = rank->rank ? 0 : 1000;
    post.awaited = 1;
    post_as(rank, &post, kind, bytes, window.key, 0, window.key, to);
    REFUSED(ncclInvalidUsage, words, rank_wait(rank));
    job_barrier(rank, 1);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

BODY(gin_past_the_window)
{
    expect_refusal(rank, TUTTI_GIN_PUT, 8, 2 * MIB - 7, "reaches byte 2097153");
}

BODY(gin_past_the_signals)
{
    expect_refusal(rank, TUTTI_GIN_PUT | TUTTI_GIN_SIGNAL_INC, 0, 0, "uses signal");
}

BODY(gin_past_the_counters)
{
    expect_refusal(rank, TUTTI_GIN_PUT | TUTTI_GIN_COUNTER, 0, 0, "uses counter");
}

/* Rank 0's kernel ends with its puts still in the queue. */
static void post_and_forget(struct rank *rank, bool exits)
{
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    job_barrier(rank, 1);
    post.descriptor.signal = 0;
    post.count = rank->rank ? 0 : 50;
    post.awaited = rank->rank ? 50 : -1;
    post_as(rank, &post, TUTTI_GIN_PUT | TUTTI_GIN_SIGNAL_INC, 2 * MIB, window.key, 0, window.key, 0);
    if (exits && !rank->rank)
        exit(0);
    MUST(rank, ncclCommWindowDeregister(rank->comm, window.handle));
    MUST(rank, rank_wait(rank));
    if (!exits)
        job_barrier(rank, 1);
}

BODY(gin_deregistration)
{
    post_and_forget(rank, false);
}

BODY(gin_exit)
{
    post_and_forget(rank, true);
}

/* A kernel that waits for the proxy could hold up an allocation, so the proxy must need none. */
BODY(gin_no_allocation)
{
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    setenv("STANDIN_FAIL", "out_of_memory", 1);
    job_barrier(rank, 1);
    post.descriptor.signal = 0;
    post.awaited = 1;
    post_as(rank, &post, TUTTI_GIN_PUT | TUTTI_GIN_SIGNAL_INC, MIB, window.key, 0, window.key, MIB);
    MUST(rank, rank_wait(rank));
    job_barrier(rank, 1);
}

/* The kernel goes on posting after its communicator has gone. */
BODY(gin_abort)
{
    struct test_window window;
    struct post_arguments post = prepare_post(rank, &window);
    job_barrier(rank, 1);
    post = (struct post_arguments){post.comm, post.peer, 20000, {.kind = TUTTI_GIN_GET}, 1};
    run(rank, "post_descriptor", 1, 1, &post, false);
    job_barrier(rank, 1);
    CHECK(runtime_stream_query(&rank->gpu, rank->stream) == ncclInProgress);
    job_barrier(rank, 1);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
}

/* Processes that share a GPU would otherwise take the relay. */
#define ON_HOSTS(count, each, function)                                                                                \
    {count, AS_THREADS, .hosts = (each), .settings = "TUTTI_GPU_PATH=spin NCCL_SOCKET_IFNAME=lo", .body = (function)}, \
        ON_GPU

void add_gin_cases(const char *image)
{
    static const struct test_case cases[] = {
        {"gin/2_threads", {2, AS_THREADS, .body = gin}, ON_GPU},
        {"gin/3_hosts", ON_HOSTS(3, "1", gin)},
        {"gin/2_hosts_of_2", ON_HOSTS(4, "2", gin)},
        {"gin/descriptors", ON_HOSTS(2, "1", gin_descriptors)},
        {"gin/short_descriptors", ON_HOSTS(2, "1", gin_short_descriptors)},
        {"gin/past_the_window", ON_HOSTS(2, "1", gin_past_the_window)},
        {"gin/past_the_signals", ON_HOSTS(2, "1", gin_past_the_signals)},
        {"gin/past_the_counters", ON_HOSTS(2, "1", gin_past_the_counters)},
        {"gin/deregistration", ON_HOSTS(2, "1", gin_deregistration)},
        {"gin/exit", ON_HOSTS(2, "1", gin_exit)},
        {"gin/no_allocation", ON_HOSTS(2, "1", gin_no_allocation)},
        {"gin/abort", ON_HOSTS(2, "1", gin_abort)},
    };
    add_cases(cases, COUNT_OF(cases), image);
}
