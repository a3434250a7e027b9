/* How a team's GPU ranks choose a path and map each other. Every choice is made from what all of them have reported. */
#include "base/log.h"
#include "gpu/rank.h"
#include "mem/shared.h"
#include <string.h>

enum {
    THREADS = 384,    /* at the 80 registers that the loops need, two blocks fit a processor */
    LINK_BLOCKS = 32, /* enough to fill the links between GPUs, which leaves most of a GPU to the application */
};
static const size_t FIRST_STAGING = 8 * MIB, LEAST_STAGING = 64 * KIB;

struct report {
    struct gpu_device gpu;
    uint8_t uuid[16];
    uint64_t nonce;
    size_t granularity;
    int processors, resident_blocks, max_blocks;
    bool can_reserve, can_wait;
};

struct team_report {
    struct report reports[GPU_MAX_RANKS];
    int most_sharers;
    bool one_process, one_context, processes_share, process_has_several, can_reserve, can_wait;
};

static bool must_proxy(const struct team *team)
{
    const struct settings *settings = &team->settings;
    bool mixed = false;
    for (int i = 0; i < team->nranks; i++)
        mixed |= team->members[i].device != team->device;
    return mixed || team->nhosts > 1 || team->nranks > GPU_MAX_RANKS || settings->gpu_path == GPU_PATH_PROXY ||
           (team->nranks > 1 && (settings->shm_disable || settings->p2p_disable));
}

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

static ncclResult_t write_report(struct gpu_rank *rank, int max_blocks, struct report *report)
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
    return report->can_reserve ? runtime_virtual_granularity(gpu, &report->granularity) : ncclSuccess;
}

static void sum_up(const struct team *team, struct team_report *all)
{
    all->one_process = all->one_context = all->can_reserve = all->can_wait = true;
    for (int i = 0; i < team->nranks; i++) {
        const struct report *report = &all->reports[i];
        int sharers = 1;
        for (int j = 0; j < i; j++) {
            bool same_gpu = memcmp(report->uuid, all->reports[j].uuid, sizeof report->uuid) == 0;
            bool same_process = team->members[i].process == team->members[j].process;
            sharers += same_gpu;
            all->one_process &= same_process;
            all->one_context &= same_process && report->gpu.context == all->reports[j].gpu.context;
            all->processes_share |= same_gpu && !same_process;
            all->process_has_several |= same_process;
        }
        all->most_sharers = MAX(all->most_sharers, sharers);
        all->can_reserve &= report->can_reserve;
        all->can_wait &= report->can_wait;
    }
}

/* Ranks of one process may share a stream, where one's wait would block the other, so they do not take turns. */
static enum gpu_path choose_path(const struct team *team, const struct team_report *all)
{
    enum gpu_path wanted = team->settings.gpu_path;
    if (team->nranks == 1 || !all->can_wait || wanted == GPU_PATH_SPIN)
        return GPU_PATH_SPIN;
    bool turns = wanted == GPU_PATH_TIME_SLICED || (all->processes_share && !all->process_has_several);
    return turns ? GPU_PATH_TIME_SLICED : GPU_PATH_SPIN;
}

/* Spinning blocks must all be resident. By default they take a processor each, which leaves room for another team. */
static void choose_sizes(struct gpu_rank *rank, const struct team_report *all)
{
    const struct team *team = rank->team;
    bool alone = rank->path == GPU_PATH_TIME_SLICED || team->nranks == 1;
    int sharers = alone ? 1 : all->most_sharers, usual = GPU_MAX_BLOCKS, most = GPU_MAX_BLOCKS, asked = 0;
    for (int i = 0; i < team->nranks; i++) {
        const struct report *report = &all->reports[i];
        most = MIN(most, report->resident_blocks / sharers);
        if (!alone)
            usual = MIN(usual, sharers > 1 ? report->processors / sharers : LINK_BLOCKS);
        if (report->max_blocks)
            asked = asked ? MIN(asked, report->max_blocks) : report->max_blocks;
        rank->granularity = MAX(rank->granularity, report->granularity);
    }
    rank->staging_bytes = MAX(LEAST_STAGING, MIN(FIRST_STAGING, team->settings.gpu_staging / 2 / GRAIN * GRAIN));
    most = MIN(most, (int)(rank->staging_bytes / GRAIN) / staged_pieces(CALL_ALL_TO_ALL, team->nranks));
    rank->max_blocks = MAX(1, MIN(most, asked ?: usual));
}

static ncclResult_t all_agree(struct team *team, bool mine, bool *all)
{
    bool each[GPU_MAX_RANKS];
    TRY(bootstrap_allgather(team, &mine, each, sizeof mine));
    *all = !memchr(each, false, team->nranks);
    return ncclSuccess;
}

static ncclResult_t choose_reach(struct gpu_rank *rank, const struct team_report *all)
{
    if (rank->path == GPU_PATH_TIME_SLICED || !all->one_process)
        return ncclSuccess;
    rank->reach = REACH_ALL;
    if (all->one_context)
        return ncclSuccess;
    bool enabled = true;
    for (int i = 0; i < rank->team->nranks; i++) {
        const struct gpu_device *peer = &all->reports[i].gpu;
        if (peer->context != rank->gpu.context)
            enabled = enabled && peer->ordinal != rank->gpu.ordinal &&
                      runtime_can_access_peer(&rank->gpu, peer->ordinal) &&
                      runtime_enable_peer(&rank->gpu, peer) == ncclSuccess;
    }
    TRY(all_agree(rank->team, enabled, &enabled));
    rank->reach = enabled ? REACH_ALLOCATIONS : REACH_NONE;
    return ncclSuccess;
}

static ncclResult_t open_home(struct gpu_rank *rank)
{
    struct team *team = rank->team;
    struct work *blank = &rank->blank;
    TRY(shared_memory_map(team, "tutti-gpu", sizeof *rank->common, (void **)&rank->common, NULL));
    TRY(runtime_register_host(&rank->gpu, rank->page, sizeof *rank->page, (void **)&blank->page));

    size_t arena_bytes = round_up(sizeof(struct arena), 4 * KIB);
    rank->home.part_bytes = round_up(arena_bytes + 2 * rank->staging_bytes, MAX(rank->granularity, 2 * MIB));
    rank->home.nowners = team->nranks;
    rank->home.key = rank->identity >> 1;
    TRY(region_open(&rank->home, team, &rank->gpu));
    blank->arenas = rank->home.base;
    blank->staging = rank->home.base + arena_bytes;
    blank->arena_stride = blank->staging_stride = rank->home.stride;
    blank->distant = rank->reach != REACH_ALL;
    blank->time_sliced = rank->path == GPU_PATH_TIME_SLICED;
    blank->shares_buffers = rank->reach != REACH_NONE;

    struct arena *arena = rank_arena(rank, team->rank);
    TRY(runtime_fill(&rank->gpu, arena->trial, 0, (char *)&arena->states[rank->max_blocks] - (char *)arena->trial,
                     rank->stream));
    /* A kernel's first launch may wait for the whole GPU, so it must not come while a peer's kernel waits for it. */
    for (enum kernel_id id = 0; id < KERNELS; id++)
        TRY(launch_work(rank, id, &(struct launch){.nworks = 1}, 1, rank->stream));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

static ncclResult_t write_trial(struct gpu_rank *rank)
{
    struct uploader uploader;
    uploader_start(&uploader, rank, rank->stream);
    for (int peer = 0; peer < rank->team->nranks; peer++)
        TRY(uploader_add(&uploader, &rank_arena(rank, peer)->trial[rank->team->rank], &rank->identity,
                         sizeof(uint64_t)));
    int64_t distances[GPU_MAX_RANKS] = {0};
    for (int peer = 0; peer < rank->team->nranks; peer++)
        distances[peer] = (uintptr_t)rank_arena(rank, peer) - (uintptr_t)rank->home.base;
    TRY(uploader_add(&uploader, rank_arena(rank, rank->team->rank)->distances, distances, sizeof distances));
    TRY(uploader_flush(&uploader));
    return runtime_stream_synchronize(&rank->gpu, rank->stream);
}

/* Some machines map a peer's memory and then lose what is written to it. */
static ncclResult_t try_mappings(struct gpu_rank *rank, bool *work)
{
    struct team *team = rank->team;
    TRY(all_agree(team, region_attach(&rank->home, team, &rank->gpu) == ncclSuccess, work));
    region_withdraw(&rank->home, team);
    if (!*work)
        return ncclSuccess;
    TRY(write_trial(rank));
    TRY(all_agree(team, true, work));
    uint64_t seen[GPU_MAX_RANKS];
    TRY(runtime_copy(&rank->gpu, seen, rank_arena(rank, team->rank)->trial, sizeof seen, rank->stream));
    TRY(runtime_stream_synchronize(&rank->gpu, rank->stream));
    for (int peer = 0; peer < team->nranks; peer++)
        *work &= seen[peer] == rank->identity;
    return all_agree(team, *work, work);
}

static ncclResult_t map_peers(struct gpu_rank *rank)
{
    bool work = false;
    TRY(runtime_stream_create(&rank->gpu, &rank->stream));
    TRY(open_home(rank));
    TRY(try_mappings(rank, &work));
    if (!work) {
        log_warn("rank %d: the GPUs cannot use each other's memory, so data will pass through the host",
                 rank->team->rank);
        region_close(&rank->home, &rank->gpu);
        rank->path = GPU_PATH_PROXY;
        rank->barrier.neighbours = 0;
        return ncclSuccess;
    }
    log_info(LOG_INIT, "rank %d: GPU path %s on %s, at most %d blocks of %d threads, %zu MiB of GPU memory%s",
             rank->team->rank, rank->path == GPU_PATH_TIME_SLICED ? "turns" : "spin", rank->properties.name,
             rank->max_blocks, rank->threads, rank->home.part_bytes / MIB,
             rank->home.scattered ? ", shared by IPC handle" : "");
    return ncclSuccess;
}

ncclResult_t connect_peers(struct gpu_rank *rank, int max_blocks)
{
    struct team *team = rank->team;
    rank->path = GPU_PATH_PROXY;
    if (must_proxy(team))
        return ncclSuccess;
    struct report report;
    struct team_report all = {0};
    TRY(write_report(rank, max_blocks, &report));
    TRY(bootstrap_allgather(team, &report, all.reports, sizeof report));
    sum_up(team, &all);
    rank->path = choose_path(team, &all);
    rank->home.scattered = !all.can_reserve;
    rank->identity = hash_mix(team->job, all.reports[0].nonce) >> 1 | 1;
    rank->blank = (struct work){.rank = team->rank, .nranks = team->nranks};
    for (int i = 0; i < team->nranks && rank->path == GPU_PATH_SPIN; i++)
        if (i != team->rank && team->members[i].process == team->members[team->rank].process &&
            all.reports[i].gpu.context == rank->gpu.context)
            rank->barrier.neighbours |= 1U << i;
    launch_barrier_check_queues(rank);
    choose_sizes(rank, &all);
    TRY(choose_reach(rank, &all));
    return map_peers(rank);
}
