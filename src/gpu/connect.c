/* How a team's GPU ranks choose a path and set up their memory. Every choice is made from what all of them report. */
#include "base/log.h"
#include "gpu/proxy/net.h"
#include "gpu/rank.h"
#include "mem/shared.h"
#include "plan/overrides.h"
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    THREADS = 384,     /* at the 80 registers that the loops need, two blocks fit a processor */
    LINK_BLOCKS = 32,  /* enough to fill the links between GPUs, which leaves most of a GPU to the application */
    PCIE_BLOCKS = 16,  /* the same where data also crosses PCIe */
    MOST_RINGS = 2048, /* of one lane, in a rank's memory */
    /* Of one block. The LL protocol moves its packs one at a time, so it suits only short slices. */
    MOST_INBOX_SETS = 4,
};
/* A home has 2.75 times this, and a large one 6.25 times. */
static const size_t STAGING_UNIT = 8 * MIB, LEAST_UNIT = 64 * KIB;

struct team_report {
    struct gpu_report *reports; /* by rank */
    int most_sharers;
    bool one_process, one_context, processes_share, process_has_several, can_reserve, can_wait, incoherent;
};

/* Finds a size of block that suits every kernel, and how many such blocks a processor is sure to hold. */
static ncclResult_t size_blocks(struct gpu_rank *rank, int *resident)
{
    rank->threads = THREADS;
    for (int i = 0; i < KERNELS; i++)
        rank->threads = MIN(rank->threads, rank->kernels[i].max_threads);
    for (int i = 0; i < KERNELS; i++) {
        int blocks;
        TRY(runtime_occupancy(&rank->gpu, &rank->kernels[i], rank->threads, &blocks));
        *resident = i ? MIN(*resident, blocks) : blocks;
    }
    return ncclSuccess;
}

static ncclResult_t write_report(struct gpu_rank *rank, int max_blocks, struct gpu_report *report)
{
    const struct gpu_device *gpu = &rank->gpu;
    const struct gpu_properties *properties = &rank->properties;
    memset(report, 0, sizeof *report);
    TRY(size_blocks(rank, &report->resident_blocks));
    report->gpu = *gpu;
    memcpy(report->uuid, properties->uuid, sizeof report->uuid);
    report->nonce = hash_mix(now_ns(), (uintptr_t)rank);
    report->processors = properties->processors;
    report->resident_blocks *= properties->processors;
    report->max_blocks = max_blocks > 0 ? max_blocks : (int)MIN(MAX(rank->team->settings.max_ctas, 0), GPU_MAX_BLOCKS);
    report->can_reserve = properties->virtual_flags;
    report->can_wait = properties->stream_values;
    report->incoherent = properties->incoherent;
    report->concurrent = properties->concurrent_processes;
    peers_describe(rank, report);
    return report->can_reserve ? runtime_virtual_granularity(gpu, &report->granularity) : ncclSuccess;
}

struct gpu_user {
    uint64_t machine;
    uint8_t uuid[16];
    uint64_t process;
};

static int compare_users(const void *a, const void *b)
{
    return memcmp(a, b, sizeof(struct gpu_user));
}

static ncclResult_t sum_up(const struct team *team, struct team_report *all)
{
    struct gpu_user *users = calloc(team->nranks, sizeof *users);
    if (!users)
        return fail_errno("cannot allocate the reports of %d ranks", team->nranks);
    all->one_process = all->one_context = all->can_reserve = all->can_wait = true;
    bool concurrent = true;
    for (int i = 0; i < team->nranks; i++) {
        const struct gpu_report *report = &all->reports[i];
        users[i] = (struct gpu_user){team->members[i].machine, .process = team->members[i].process};
        memcpy(users[i].uuid, report->uuid, sizeof report->uuid);
        all->one_process &= users[i].process == users[0].process;
        all->one_context &= all->one_process && report->gpu.context == all->reports[0].gpu.context;
        all->can_reserve &= report->can_reserve;
        all->can_wait &= report->can_wait;
        all->incoherent |= report->incoherent;
        concurrent &= report->concurrent;
        for (int j = 0; j < i && team->nranks <= GPU_MAX_RANKS; j++)
            all->process_has_several |= users[i].process == users[j].process;
    }
    qsort(users, team->nranks, sizeof *users, compare_users);
    for (int i = 0, first = 0; i < team->nranks; i++) {
        first = memcmp(&users[i], &users[first], offsetof(struct gpu_user, process)) == 0 ? first : i;
        all->most_sharers = MAX(all->most_sharers, i - first + 1);
        all->processes_share |= users[i].process != users[first].process && !concurrent;
    }
    free(users);
    return ncclSuccess;
}

/* Processes that share a GPU cannot spin, except under MPS. Ranks of one process may share a stream, where one's wait
 * would block the other, so they are not time-sliced. */
static enum gpu_path choose_path(const struct gpu_rank *rank, const struct team_report *all)
{
    enum gpu_path wanted = rank->team->settings.gpu_path;
    bool waits = wanted == GPU_PATH_TIME_SLICED || (all->processes_share && wanted != GPU_PATH_SPIN);
    if (all->most_sharers > GPU_MAX_RANKS || (waits && !rank->peers.direct))
        return GPU_PATH_PROXY;
    bool may_wait =
        rank->team->nranks > 1 && all->can_wait && (wanted == GPU_PATH_TIME_SLICED || !all->process_has_several);
    return waits && may_wait ? GPU_PATH_TIME_SLICED : GPU_PATH_SPIN;
}

/* Spinning blocks must all be resident. By default they take a processor each, which leaves room for another team. */
static void choose_blocks(struct gpu_rank *rank, const struct team_report *all, size_t unit)
{
    const struct team *team = rank->team;
    bool alone = rank->path == GPU_PATH_TIME_SLICED || team->nranks == 1, direct = rank->peers.direct;
    int sharers = alone ? 1 : MAX(1, all->most_sharers), asked = 0;
    int usual = direct ? GPU_MAX_BLOCKS : PCIE_BLOCKS, most = direct ? GPU_MAX_BLOCKS : NET_PROXY_BLOCKS;
    for (int i = 0; i < team->nranks; i++) {
        const struct gpu_report *report = &all->reports[i];
        most = MIN(most, report->resident_blocks / sharers);
        if (!alone)
            usual = MIN(usual, sharers > 1 ? report->processors / sharers : LINK_BLOCKS);
        if (report->max_blocks)
            asked = asked ? MIN(asked, report->max_blocks) : report->max_blocks;
        rank->granularity = MAX(rank->granularity, report->granularity);
    }
    if (direct)
        most = MIN(most, (int)(unit / GRAIN) / staged_pieces(CALL_ALL_TO_ALL, team->nranks));
    rank->resident_blocks = most;
    rank->max_blocks = MAX(1, MIN(most, asked ?: usual));
    /* A few blocks keep a link busy only with more loads in flight. Each then fills a processor. */
    rank->wide_threads = 2 * sharers * rank->max_blocks <= rank->properties.processors ? 2 * THREADS : rank->threads;
    for (int i = 0; i < KERNELS; i++)
        rank->wide_threads = MIN(rank->wide_threads, rank->kernels[i].max_threads);
    rank->fifos.blocks = MIN(rank->max_blocks, MOST_RINGS / rank->peers.most_near);
}

static ncclResult_t choose_reach(struct gpu_rank *rank, const struct team_report *all)
{
    if (!rank->peers.direct || rank->path == GPU_PATH_TIME_SLICED || !all->one_process ||
        rank->team->settings.p2p_direct_disable)
        return ncclSuccess;
    rank->reach = REACH_ALL;
    if (all->one_context)
        return ncclSuccess;
    bool enabled = true, each[GPU_MAX_RANKS];
    for (int i = 0; i < rank->team->nranks; i++) {
        const struct gpu_device *peer = &all->reports[i].gpu;
        if (peer->context != rank->gpu.context)
            enabled = enabled && peer->ordinal != rank->gpu.ordinal &&
                      runtime_can_access_peer(&rank->gpu, peer->ordinal) &&
                      runtime_enable_peer(&rank->gpu, peer) == ncclSuccess;
    }
    TRY(bootstrap_allgather(rank->team, &enabled, each, sizeof enabled));
    rank->reach = memchr(each, false, rank->team->nranks) ? REACH_NONE : REACH_ALLOCATIONS;
    return ncclSuccess;
}

/* A small team on one host shares its status page. Any other rank has one of its own. */
static ncclResult_t open_status_page(struct gpu_rank *rank, const struct team_report *all)
{
    struct team *team = rank->team;
    bool shared = team->nhosts == 1 && team->nranks <= GPU_MAX_RANKS;
    rank->blank = (struct work){.team_size = team->nranks,
                                .rank = shared ? team->rank : 0,
                                .nranks = shared ? team->nranks : 1,
                                .time_sliced = rank->path == GPU_PATH_TIME_SLICED};
    for (int i = 0; i < team->nranks && shared && rank->path == GPU_PATH_SPIN; i++)
        if (i != team->rank && team->members[i].process == team->members[team->rank].process &&
            all->reports[i].gpu.context == rank->gpu.context)
            rank->barrier.neighbours |= 1U << i;
    launch_barrier_check_queues(rank);
    if (shared) {
        TRY(shared_memory_map(team, "tutti-gpu", sizeof *rank->common, (void **)&rank->common, NULL));
    } else {
        void *page = mmap(NULL, sizeof *rank->common, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        if (page == MAP_FAILED)
            return fail_errno("cannot allocate a GPU rank's status page");
        rank->common = page;
    }
    return runtime_register_host(&rank->gpu, rank->page, sizeof *rank->page, (void **)&rank->blank.page);
}

/* A program's step moves at most a slot for each peer, so between GPUs it is only as fast as its slots are long. */
static bool has_large_home(const struct gpu_rank *rank, bool runs_programs)
{
    return rank->team->nhosts > 1 || (runs_programs && rank->peers.most_near > 1);
}

/* Returns the bytes of a home. */
static size_t lay_out_home(struct gpu_rank *rank, size_t unit, bool runs_programs)
{
    bool is_large = has_large_home(rank, runs_programs);
    rank->staging_bytes = unit * (rank->peers.most_near == 1 && runs_programs ? 3 : is_large ? 2 : 1);
    return fifos_lay_out(rank, ARENA_BYTES + rank->staging_bytes, unit / 4 * (is_large ? 17 : 7), runs_programs);
}

static ncclResult_t open_home(struct gpu_rank *rank, size_t bytes)
{
    rank->home.part_bytes = round_up(bytes, MAX(rank->granularity, 2 * MIB));
    rank->home.owners = rank->peers.near;
    rank->home.nowners = rank->peers.nnear;
    rank->home.key = rank->identity >> 1;
    TRY(peers_open_home(rank));
    struct arena *arena = own_arena(rank);
    const struct fifos *fifos = &rank->fifos;
    TRY(runtime_fill(&rank->gpu, arena->trial, 0, (char *)&arena->states[rank->max_blocks] - (char *)arena->trial,
                     rank->stream));
    TRY(runtime_fill(&rank->gpu, (char *)arena + fifos->cursors_at, 0, fifos->slots_at[0] - fifos->cursors_at,
                     rank->stream));
    /* A kernel's first launch may wait for the whole GPU, so it must not come while a peer's kernel waits for it. */
    for (enum kernel_id id = 0; id < KERNELS; id++)
        TRY(launch_work(rank, id, &(struct p2p_launch){.launch = {{.rings = 1}, .nworks = 1}}, 1, rank->stream));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

/* Unless the ranks use each other's buffers, every arena that a kernel asks for is its own. */
static ncclResult_t describe_home(struct gpu_rank *rank)
{
    struct work *blank = &rank->blank;
    bool direct = rank->peers.direct;
    blank->arenas = direct ? rank->home.base : (char *)own_arena(rank);
    blank->staging = blank->arenas + ARENA_BYTES;
    blank->arena_stride = blank->staging_stride = direct ? rank->home.stride : 0;
    blank->inbox_sets = MAX(1, MIN(MOST_INBOX_SETS, INBOXES / blank->nranks / rank->max_blocks));
    blank->distant = rank->reach != REACH_ALL;
    blank->shares_buffers = rank->reach != REACH_NONE;
    int64_t distances[GPU_MAX_RANKS] = {0};
    for (int peer = 0; peer < blank->nranks; peer++)
        distances[peer] = (char *)rank_arena(rank, peer) - blank->arenas;
    struct uploader uploader;
    uploader_start(&uploader, rank, rank->stream);
    TRY(uploader_add(&uploader, own_arena(rank)->distances, distances, sizeof distances));
    const struct peers *peers = &rank->peers;
    for (int i = 0; i < peers->nnear; i++)
        for (enum lane lane = 0; lane < LANES && peers->hdps[i]; lane++)
            TRY(uploader_add(&uploader, (void *)&fifo_words_of(rank, peers->own_index, i, lane)->hdp,
                             (const void *)&peers->hdps[i], sizeof(void *)));
    TRY(uploader_flush(&uploader));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

static bool forces_an_algorithm(const struct settings *settings)
{
    struct overrides overrides;
    bool forced = false;
    if (overrides_parse(settings, &overrides) == ncclSuccess)
        for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
            forced |= overrides_force(&overrides, kind);
    return forced;
}

static void log_path(const struct gpu_rank *rank)
{
    const struct team *team = rank->team;
    int counts[PAIR_PATHS] = {0};
    for (int peer = 0; peer < team->nranks; peer++)
        counts[rank->peers.paths[peer]] += peer != team->rank;
    log_info(
        LOG_INIT,
        "rank %d: GPU path %s on %s, at most %d blocks of %d threads, %zu MiB of GPU memory%s; peers: %d mapped, %d "
        "through host memory, %d through the network%s",
        team->rank, rank->path == GPU_PATH_TIME_SLICED ? "turns" : "spin", rank->properties.name, rank->max_blocks,
        rank->threads, rank->home.part_bytes / MIB, rank->home.scattered ? ", shared by IPC handle" : "",
        counts[PAIR_DEVICE], counts[PAIR_HOST], counts[PAIR_NETWORK],
        rank->fifos.net.on_gpu[true] ? " by GPUDirect" : "");
}

/* Hosts that are only pretended have to share their machine's GPUs, so that needs no notice. */
static void explain_proxy(const struct team *team, const struct team_report *all)
{
    static const char text[] = "processes share a GPU and do not all map each other's memory, so all data passes "
                               "through the CPU, which is much slower.\n  Give each process a GPU of its own. "
                               "TUTTI_GPU_PATH=relay accepts the slower path.";
    static _Atomic bool told;
    if (team->rank > 0 || !all->processes_share || team->settings.gpu_path != GPU_PATH_AUTO)
        return;
    bool one_machine = true;
    for (int i = 1; i < team->nranks; i++)
        one_machine &= team->members[i].machine == team->members[0].machine;
    if (one_machine || atomic_exchange(&told, true))
        log_info(LOG_INIT, "%s", text);
    else
        log_notice("%s", text);
}

static ncclResult_t connect_with(struct gpu_rank *rank, struct team_report *all)
{
    struct team *team = rank->team;
    TRY(sum_up(team, all));
    TRY(peers_open(rank, all->reports));
    rank->path = choose_path(rank, all);
    if (rank->path == GPU_PATH_PROXY)
        return ncclSuccess;
    rank->can_reserve = all->can_reserve;
    rank->home.scattered = !all->can_reserve || rank->properties.prefers_ipc;
    rank->always_stages = all->incoherent && all->most_sharers < team->nranks;
    rank->identity = hash_mix(team->job, all->reports[0].nonce) >> 1 | 1;
    bool runs_programs = !rank->peers.direct || (rank->path == GPU_PATH_SPIN && forces_an_algorithm(&team->settings));
    size_t unit = team->settings.gpu_staging / (has_large_home(rank, runs_programs) ? 8 : 4) / GRAIN * GRAIN;
    unit = MAX(LEAST_UNIT, MIN(STAGING_UNIT, unit));
    choose_blocks(rank, all, unit);
    TRY(runtime_stream_create(&rank->gpu, &rank->stream));
    TRY(open_status_page(rank, all));
    TRY(open_home(rank, lay_out_home(rank, unit, runs_programs)));
    TRY(peers_map(rank));

    rank->path = choose_path(rank, all);
    if (rank->path == GPU_PATH_PROXY) {
        region_close(&rank->home, &rank->gpu);
        rank->barrier.neighbours = 0;
        return ncclSuccess;
    }
    /* Some pair has turned out not to map. The rings keep their sizes, so fewer of them fit where these were. */
    if (!rank->peers.direct && rank->fifos.blocks > NET_PROXY_BLOCKS)
        rank->fifos.blocks = NET_PROXY_BLOCKS;
    TRY(choose_reach(rank, all));
    TRY(describe_home(rank));
    TRY(fifos_open(rank));
    log_path(rank);
    return programs_open(rank, &rank->programs);
}

ncclResult_t connect_peers(struct gpu_rank *rank, int max_blocks)
{
    struct team *team = rank->team;
    rank->path = GPU_PATH_PROXY;
    if (!devices_are_alike(team) || team->settings.gpu_path == GPU_PATH_PROXY)
        return ncclSuccess;
    struct gpu_report report;
    TRY(write_report(rank, max_blocks, &report));
    struct team_report all = {calloc(team->nranks, sizeof report)};
    if (!all.reports)
        return fail_errno("cannot allocate the reports of %d ranks", team->nranks);
    ncclResult_t result = bootstrap_allgather(team, &report, all.reports, sizeof report) ?: connect_with(rank, &all);
    free(all.reports);
    if (result == ncclSuccess && rank->path == GPU_PATH_PROXY)
        explain_proxy(team, &all);
    rank->peers.direct &= rank->path != GPU_PATH_PROXY;
    return result;
}
