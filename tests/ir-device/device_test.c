/* Kernels that use the device API, and its calls on the host. */
#include "device_test.h"
#include "harness/runner.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REFUSED(code, words, call) \
    REQUIRE(rank, (call) == (code) && strstr(ncclGetLastError(NULL), words), "%s: %s", #call, ncclGetLastError(NULL))

extern const struct kernel_image device_test_images[];

/* Each rank keeps its copy, since a module is known by its image's address. */
static const void *linked_image(const struct rank *rank)
{
    static const void *images[MOST_RANKS];
    if (images[rank->rank])
        return images[rank->rank];
    struct gpu_properties properties;
    MUST(rank, runtime_properties(&rank->gpu, &properties));
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s.%s", (char *)rank->job->context,
             rank->gpu.kind == DEVICE_CUDA ? "ptx" : properties.architecture);
    char *image = calloc(1, 16 * MIB);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    REQUIRE(rank, image && file >= 0 && read(file, image, 16 * MIB - 1) > 0, "cannot read %s", path);
    close(file);
    return images[rank->rank] = image;
}

static void run(const struct rank *rank, const char *name, int blocks, int threads, const void *arguments, bool wait)
{
    struct gpu_kernel kernel;
    if (rank->job->context)
        MUST(rank, runtime_kernel_from(&rank->gpu, linked_image(rank), name, &kernel));
    else
        MUST(rank, runtime_kernel_in(&rank->gpu, device_test_images, "device_test_inline", name, &kernel));
    MUST(rank, runtime_launch(&rank->gpu, &kernel, blocks, threads, arguments, rank->stream));
    if (wait)
        MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
}

/* It is left for the end of the process, since freeing waits for other ranks' kernels. */
static void *pinned(const struct rank *rank, size_t bytes)
{
    void *memory = NULL;
    MUST(rank, runtime_alloc(&rank->gpu, MEMORY_PINNED, bytes, &memory));
    return memset(memory, 0, bytes);
}

static int warp_size(const struct rank *rank)
{
    struct gpu_properties properties;
    MUST(rank, runtime_properties(&rank->gpu, &properties));
    return properties.wave_lanes;
}

static void check_arithmetic(const struct rank *rank)
{
    static const struct {
        int lsa_rank, world_rank, peer;
        int64_t stride;
        ncclTeam team;
        size_t offset;
    } cases[] = {
        {0, 0, 0, 1, {1, 0, 1}, 0},
        {3, 11, 9, 2, {12, 11, 1}, 0xfffffff0},
        {6, 6, 0, 0xffff, {4, 3, 2}, 5 * GIB},
        {1, 17, 2, 3, {3, 0, 3}, 1},
    };
    char *base = (char *)0x7000f0000000;
    struct arithmetic_arguments arguments = {pinned(rank, sizeof *arguments.window), .answers = pinned(rank, 32)};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        int own = cases[i].lsa_rank, peer = arguments.peer = cases[i].peer;
        *arguments.window = (ncclWindow_vidmem){NULL, base, own, cases[i].world_rank, cases[i].stride};
        arguments.offset = cases[i].offset;
        arguments.team = cases[i].team;
        run(rank, "pointer_arithmetic", 1, 1, &arguments, true);
        int places[] = {own, peer, peer - (cases[i].world_rank - own),
                        own + (peer - cases[i].team.rank) * cases[i].team.stride};
        for (int form = 0; form < 4; form++)
            CHECK((uintptr_t)arguments.answers[form] ==
                  (uintptr_t)base + places[form] * cases[i].stride * 4 * GIB + cases[i].offset);
    }
}

static bool same_team(ncclTeam a, ncclTeam b)
{
    return a.nRanks == b.nRanks && a.rank == b.rank && a.stride == b.stride;
}

static uint32_t read_word(const struct rank *rank, const void *address)
{
    uint32_t word = 0;
    MUST(rank, runtime_copy(&rank->gpu, &word, address, sizeof word, rank->stream));
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    return word;
}

static void peer_pointer(struct rank *rank, int driven)
{
    check_arithmetic(rank);
    struct greet_arguments arguments = {.answers = pinned(rank, sizeof *arguments.answers)};
    uint32_t *words = NULL;
    MUST(rank, ncclMemAlloc((void **)&words, 2 * 4096));
    uint32_t *own = words + 1024;
    MUST(rank, ncclDevCommCreate(rank->comm, &(ncclDevCommRequirements)NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER,
                                 &arguments.comm));
    MUST(rank, ncclCommWindowRegister(rank->comm, own, 4096, &arguments.window, NCCL_WIN_COLL_SYMMETRIC));
    run(rank, "greet_peers", 1, rank->nranks, &arguments, true);
    job_barrier(rank, driven);

    for (int i = 0; i < 4 * rank->nranks; i++)
        CHECK(read_word(rank, own + i) == (uint32_t)i / 4 + 1);
    const struct greet_answers *seen = arguments.answers;
    ncclTeam world = {rank->nranks, rank->rank, 1}, rail = {1, 0, rank->nranks};
    CHECK(same_team(seen->world, world) && same_team(seen->lsa, world) && same_team(seen->rail, rail));
    CHECK(same_team(ncclTeamLsa(rank->comm), world) && same_team(ncclTeamRail(rank->comm), rail));
    CHECK(seen->last_in_world == rank->nranks - 1 && seen->last_in_lsa == rank->nranks - 1 &&
          seen->session_bytes == 80);

    MUST(rank, runtime_fill(&rank->gpu, own + 100, rank->rank, 4, rank->stream));
    CHECK(read_word(rank, &arguments.comm.windowTable->entries[0].size) == 4096);
    job_barrier(rank, driven);
    for (int peer = 0; peer < rank->nranks; peer++) {
        void *by_lsa = NULL, *by_world = NULL;
        MUST(rank, ncclGetLsaDevicePointer(arguments.window, 400, peer, &by_lsa));
        MUST(rank, ncclGetPeerDevicePointer(arguments.window, 400, peer, &by_world));
        CHECK(by_lsa == by_world && read_word(rank, by_lsa) == peer * 0x01010101U);
    }
    void *pointer = NULL;
    REFUSED(ncclInvalidArgument, "the rank is", ncclGetPeerDevicePointer(arguments.window, 0, rank->nranks, &pointer));
    REFUSED(ncclInvalidArgument, "beyond", ncclGetLsaDevicePointer(arguments.window, 4096, 0, &pointer));
    REFUSED(ncclInvalidArgument, "not a window", ncclGetLsaDevicePointer((void *)&pointer, 0, 0, &pointer));
    job_barrier(rank, driven);
    MUST(rank, ncclCommWindowDeregister(rank->comm, arguments.window));
    MUST(rank, ncclMemFree(words));
}

/* Threads with the same number are one group. */
static int group_of(enum coop_kind kind, int thread, int lanes)
{
    int groups[] = {thread, thread / lanes, thread / lanes * 2 + (LANE_PATTERN >> thread % lanes & 1),
                    thread / lanes / 2, 0};
    return groups[kind];
}

static int members_before(enum coop_kind kind, int thread, int end, int lanes)
{
    int count = 0;
    for (int other = 0; other < end; other++)
        count += group_of(kind, other, lanes) == group_of(kind, thread, lanes);
    return count;
}

static void coop(struct rank *rank, int driven)
{
    (void)driven;
    int lanes = warp_size(rank), threads = WARPS * lanes;
    struct coop_arguments arguments = {.answers = pinned(rank, threads * sizeof *arguments.answers)};
    MUST(rank, runtime_alloc(&rank->gpu, MEMORY_DEVICE, sizeof(uint32_t[MOST_THREADS][MOST_THREADS]),
                             (void **)&arguments.scratch));
    for (int trial = 0; trial < 2 * COOP_KINDS; trial++) {
        arguments.kind = trial / 2;
        run(rank, "use_coop", 1, threads, &arguments, true);
        for (int thread = 0; thread < threads; thread++) {
            rank_doing(rank, "kind %d, thread %d", arguments.kind, thread);
            struct coop_answers seen = arguments.answers[thread];
            CHECK(seen.size == members_before(arguments.kind, thread, threads, lanes) && seen.threads == seen.size);
            CHECK(seen.rank == members_before(arguments.kind, thread, thread, lanes));
            CHECK(seen.full_mask_size == lanes && seen.stale == 0);
        }
    }
}

/* Each kind of group carries on from the epoch that the one before left, in a launch of its own. */
static void pass_letters(struct rank *rank, struct barrier_arguments *arguments, int lanes)
{
    arguments->rounds = 3;
    for (enum coop_kind kind = 0; kind < COOP_KINDS; kind++) {
        rank_doing(rank, "barriers of kind %d in a team of %d", kind, arguments->team.nRanks);
        arguments->kind = kind;
        memset(arguments->good, 0, sizeof(uint32_t[BARRIER_BLOCKS][MOST_THREADS]));
        if ((int)kind % rank->nranks == rank->rank)
            sleep_seconds(0.005);
        run(rank, "use_barrier", BARRIER_BLOCKS, WARPS * lanes, arguments, true);
        arguments->first_round += arguments->rounds;
        int size = members_before(kind, 0, WARPS * lanes, lanes);
        for (int i = 0; i < BARRIER_BLOCKS * MOST_THREADS; i++)
            CHECK(arguments->good[i] == (i % MOST_THREADS < size ? arguments->rounds * arguments->team.nRanks : 0));
    }
}

static void lsa_barrier(struct rank *rank, int driven)
{
    int lanes = warp_size(rank);
    struct barrier_arguments arguments = {.team = ncclTeamLsa(rank->comm),
                                          .good = pinned(rank, sizeof(uint32_t[BARRIER_BLOCKS][MOST_THREADS]))};
    ncclTeam alternate = {(rank->nranks + 1 - rank->rank % 2) / 2, rank->rank / 2, 2};
    ncclLsaBarrierHandle own_barrier;
    ncclDevResourceRequirements barriers, mail = {&barriers, sizeof(mailboxes), 16, &arguments.mail};
    MUST(rank, ncclLsaBarrierCreateRequirement((ncclTeam){(rank->nranks + 1) / 2, 0, 2}, BARRIER_BLOCKS, &own_barrier,
                                               &barriers));
    ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    requirements.lsaBarrierCount = BARRIER_BLOCKS;
    requirements.resourceRequirementsList = &mail;
    MUST(rank, ncclGroupStart());
    MUST(rank, ncclDevCommCreate(rank->comm, &requirements, &arguments.comm));
    MUST(rank, ncclGroupEnd());

    /* The epochs wrap on the way. A kernel's first launch may wait for the whole GPU, so it makes no round. */
    char *words = (char *)arguments.comm.resourceWindow + 128 * arguments.comm.lsaBarrier.bufHandle;
    MUST(rank, runtime_fill(&rank->gpu, words, 0xff, 4 * BARRIER_BLOCKS * (3 + rank->nranks), rank->stream));
    run(rank, "use_barrier", BARRIER_BLOCKS, WARPS * lanes, &arguments, true);
    job_barrier(rank, driven);
    pass_letters(rank, &arguments, lanes);
    arguments.team = alternate;
    arguments.barrier = own_barrier;
    pass_letters(rank, &arguments, lanes);
    job_barrier(rank, driven);

    rank_doing(rank, "waiting for a rank that aborts");
    arguments.team = ncclTeamLsa(rank->comm);
    arguments.barrier.nBarriers = 0;
    arguments.rounds = 1;
    if (rank->rank)
        run(rank, "use_barrier", BARRIER_BLOCKS, WARPS * lanes, &arguments, false);
    job_barrier(rank, driven);
    sleep_seconds(0.02);
    CHECK(runtime_stream_query(&rank->gpu, rank->stream) == (rank->rank ? ncclInProgress : ncclSuccess));
    job_barrier(rank, driven);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
    MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
}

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

/* The offsets are those of NVIDIA's headers. */
static void check_gin_layouts(const struct rank *rank)
{
    static const struct {
        unsigned version, dense, connections, type, world, context_bytes;
    } layouts[] = {{23004, 112, 144, 145, 232, 48},
                   {23007, 112, 144, 145, 232, 72},
                   {23102, 64, 96, 98, 192, 72},
                   {23203, 64, 96, 98, 192, 80}};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        rank_doing(rank, "GIN in the layout of %u", layouts[i].version);
        union {
            ncclDevComm comm;
            uint8_t bytes[256];
            int numbers[64];
            char *pointers[32];
        } out;
        ncclDevCommRequirements requirements = {
            sizeof requirements,  NCCL_API_MAGIC,         layouts[i].version,
            .barrierCount = 1,    .ginForceEnable = true, .ginContextCount = 3,
            .ginSignalCount = 10, .ginCounterCount = 7,   .worldGinBarrierCount = 1};
        MUST(rank, ncclDevCommCreate(rank->comm, &requirements, &out.comm));
        const int *counts = &out.numbers[layouts[i].connections / 4 + 10];
        CHECK(out.bytes[layouts[i].connections] == 1 && out.bytes[layouts[i].type] == NCCL_GIN_TYPE_PROXY);
        CHECK(counts[0] == 11 + 2 * rank->nranks && counts[1] == 7 && counts[4] == 3);
        CHECK(out.numbers[layouts[i].dense / 4] == 11 && out.numbers[layouts[i].world / 4] == 11 + rank->nranks);
        const char *last_context = out.pointers[layouts[i].connections / 8 + 1] + 2 * layouts[i].context_bytes;
        CHECK(read_word(rank, last_context) == (uint32_t)rank->nranks);
        MUST(rank, ncclDevCommDestroy(rank->comm, &out.comm));
    }
}

/* The offsets are those of NVIDIA's headers. 2.28's requirements have no version. */
static void check_layouts(const struct rank *rank)
{
    static const struct {
        unsigned version, bytes, rank, window, base, stride, barrier, abort;
    } layouts[] = {{22809, 200, 0, 32, 48, 64, 120},
                   {22902, 200, 0, 32, 48, 64, 120},
                   {22907, 224, 0, 32, 48, 64, 120, 216},
                   {23007, 240, 8, 40, 56, 72, 128, 208},
                   {23203, 248, 8, 40, 48, 56, 80, 168}};
    for (size_t i = 0; i < COUNT_OF(layouts); i++) {
        rank_doing(rank, "the layout of %u", layouts[i].version);
        union {
            ncclDevComm comm;
            int numbers[64];
            char *pointers[32];
        } out;
        memset(&out, 0x77, sizeof out);
        ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
        requirements.version = layouts[i].version;
        requirements.lsaBarrierCount = 5;
        /* With a rail's barriers, as PyTorch asks for. */
        _Alignas(8) int unversioned[14] = {[6] = 5, [7] = 5};
        MUST(rank, ncclDevCommCreate(rank->comm, i ? &requirements : (void *)unversioned, &out.comm));
        const int *numbers = out.numbers + layouts[i].rank / 4;
        CHECK(numbers[0] == rank->rank && numbers[1] == rank->nranks && numbers[3] == rank->rank &&
              numbers[4] == rank->nranks);
        CHECK(rank->nranks != 2 || (numbers[2] == INT32_MIN && numbers[5] == INT32_MIN));
        CHECK(out.pointers[layouts[i].window / 8] == out.pointers[layouts[i].base / 8] + rank->rank * 4 * GIB);
        CHECK(out.numbers[layouts[i].stride / 4] == 1 && out.numbers[layouts[i].barrier / 4 + 1] == 5);
        CHECK(!layouts[i].abort || read_word(rank, out.pointers[layouts[i].abort / 8]) == 0);
        CHECK(out.numbers[layouts[i].bytes / 4 - 1] != 0x77777777 && out.numbers[layouts[i].bytes / 4] == 0x77777777);
        MUST(rank, ncclDevCommDestroy(rank->comm, &out.comm));
        REFUSED(ncclInvalidArgument, "no such", ncclDevCommDestroy(rank->comm, &out.comm));
    }
}

#define CREATE_WITH(...)                                                                                             \
    ncclDevCommCreate(                                                                                               \
        rank->comm,                                                                                                  \
        &(ncclDevCommRequirements){sizeof(ncclDevCommRequirements), NCCL_API_MAGIC, NCCL_VERSION_CODE, __VA_ARGS__}, \
        &made)

/* The sizes are those that NCCL's gin_scratch.h steps through. */
static void check_scratch_requirements(struct rank *rank)
{
    ncclDevResourceRequirements needs;
    ncclGinOutboxHandle outbox;
    ncclGinInboxA2AHandle inbox;
    MUST(rank, ncclGinOutboxCreateRequirement(3, 2, &outbox, &needs));
    CHECK(outbox.size_log2 == 7 && needs.bufferSize == 25344 && needs.outBufferHandle == &outbox.bufHandle);
    MUST(rank, ncclGinInboxA2ACreateRequirement((ncclTeam){4, 0, 1}, 2, 20, &inbox, &needs));
    CHECK(inbox.size_log2 == 20 && inbox.nPeers_rcp32 == 0x55555555 && needs.bufferSize == 2097408);
    CHECK(needs.bufferAlign == 128 && needs.ginSignalCount == 4120 && needs.outGinSignalStart == &inbox.signals);
    REFUSED(ncclInvalidArgument, "2^31 bytes", ncclGinOutboxCreateRequirement(1, 31, &outbox, &needs));
    REFUSED(ncclInvalidArgument, "at least 2", ncclGinInboxA2ACreateRequirement((ncclTeam){1}, 1, 8, &inbox, &needs));
    REFUSED(ncclInvalidArgument, "inboxes",
            ncclGinInboxA2ACreateRequirement((ncclTeam){2}, 1 << 30, 8, &inbox, &needs));
}

static void host_calls(struct rank *rank, int driven)
{
    (void)driven;
    ncclCommProperties properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    ncclDevComm made = {0};
    MUST(rank, ncclCommQueryProperties(rank->comm, &properties));
    CHECK(properties.rank == rank->rank && properties.nRanks == rank->nranks && !properties.multimemSupport);
    CHECK(ncclTeamRankToWorld(rank->comm, (ncclTeam){4, 1, 2}, 3) == rank->rank + 4);
    CHECK(ncclTeamWorld(NULL).nRanks == 0 && ncclLLA2ACalcSlots(3, 9) == 6);
    check_scratch_requirements(rank);
    CHECK(properties.deviceApiSupport == (rank->gpu.kind != DEVICE_HOST));
    if (!properties.deviceApiSupport) {
        REFUSED(ncclInvalidUsage, "not on a GPU", CREATE_WITH(.lsaBarrierCount = 1));
        REFUSED(ncclInvalidArgument, "no such", ncclDevCommDestroy(rank->comm, &made));
        return;
    }
    ncclDevResourceHandle handle = 99;
    ncclDevResourceRequirements huge = {.bufferSize = SIZE_MAX}, first = {&huge, 8, 8, &handle};
    ncclDevResourceRequirements crooked = {.bufferAlign = 24}, loop = {&loop},
                                too_much = {.bufferSize = rank->rank ? 8 : 255 * GIB};
    REFUSED(ncclInvalidArgument, "multimem", CREATE_WITH(.lsaMultimem = true));
    REFUSED(ncclInvalidArgument, "need a ginConnectionType", CREATE_WITH(.ginSignalCount = 1));
    REFUSED(ncclInvalidArgument, "only type", CREATE_WITH(.ginForceEnable = true, .ginType = 3));
    REFUSED(ncclInvalidArgument, "ginContextCount is -1", CREATE_WITH(.ginForceEnable = true, .ginContextCount = -1));
    REFUSED(ncclInvalidArgument, "16777216 signals", CREATE_WITH(.ginForceEnable = true, .ginSignalCount = -1));
    REFUSED(ncclInvalidUsage, "the same", CREATE_WITH(.ginForceEnable = true, .ginSignalCount = rank->rank));
    REFUSED(ncclInvalidArgument, "-1 barriers", CREATE_WITH(.lsaBarrierCount = -1));
    REFUSED(ncclInvalidArgument, "256 GiB", CREATE_WITH(.resourceRequirementsList = &first));
    REFUSED(ncclInvalidArgument, "power of two", CREATE_WITH(.resourceRequirementsList = &crooked));
    REFUSED(ncclInvalidArgument, "loop", CREATE_WITH(.resourceRequirementsList = &loop));
    REFUSED(ncclInvalidUsage, "the same", CREATE_WITH(.lsaBarrierCount = 100 * rank->rank));
    REFUSED(rank->rank ? ncclRemoteError : ncclUnhandledCudaError, rank->rank ? "rank 0" : "out of memory",
            CREATE_WITH(.resourceRequirementsList = &too_much));
    CHECK(handle == 99 && !made.magic);
    check_layouts(rank);
    check_gin_layouts(rank);
}

/* Processes that share a GPU would otherwise take the relay. */
#define ON_HOSTS(count, each, function)                                                                                \
    {count, AS_THREADS, .hosts = (each), .settings = "TUTTI_GPU_PATH=spin NCCL_SOCKET_IFNAME=lo", .body = (function)}, \
        ON_GPU

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {
        {"peer_pointer/2_threads", {2, AS_THREADS, .body = peer_pointer}, ON_GPU},
        {"peer_pointer/3_processes", {3, AS_PROCESSES, .body = peer_pointer}, ON_GPU},
        {"peer_pointer/4_processes", {4, AS_PROCESSES, .body = peer_pointer}, ON_GPU},
        {"coop/1_threads", {1, AS_THREADS, .body = coop}, ON_GPU},
        {"lsa_barrier/2_processes", {2, AS_PROCESSES, .body = lsa_barrier}, ON_GPU},
        {"lsa_barrier/2_threads", {2, AS_THREADS, .body = lsa_barrier}, ON_GPU},
        {"lsa_barrier/4_threads", {4, AS_THREADS, .body = lsa_barrier}, ON_GPU},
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
        {"host_calls/2_threads", {2, AS_THREADS, .body = host_calls}, ON_ANY},
    };
    const char *image = runner_parse(
        argc, argv, "i:",
        "  -i IMAGE    IMAGE.ptx, or IMAGE.gfx942 and so on, is a build of device_test_kernels.c to run in place of\n"
        "              the one that has its functions from the headers\n");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct test_case test = cases[i];
        test.job.context = (void *)image;
        runner_add(&test);
    }
    return runner_finish();
}
