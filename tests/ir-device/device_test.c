/* Kernels that use the device API, and its calls on the host. */
#include "device_harness.h"
#include <stdlib.h>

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
        {"host_calls/2_threads", {2, AS_THREADS, .body = host_calls}, ON_ANY},
    };
    const char *image = runner_parse(
        argc, argv, "i:",
        "  -i IMAGE    IMAGE.ptx, or IMAGE.gfx942 and so on, is a build of device_test_kernels.c to run in place of\n"
        "              the one that has its functions from the headers\n");
    add_cases(cases, COUNT_OF(cases), image);
    add_gin_cases(image);
    return runner_finish();
}
