#include "gpu/resources.h"
#include "gpu/gin.h"
#include "gpu/rank.h"
#include "gpu/window.h"
#include <tutti_device.h>

_Static_assert(sizeof(ncclWindow_vidmem) <= RESOURCES_START, "the description fits before the buffers");

struct resources {
    struct resources *next;
    struct region region;
    ncclWindow_t window;
    struct gin gin;
};

struct attempt {
    struct dev_comm_needs needs;
    ncclResult_t result;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Kernels find a peer's place on its host by arithmetic. */
static bool hosts_are_alike(const struct team *team)
{
    bool alike = team->nranks % team->nlocal == 0;
    for (int rank = 0; rank < team->nranks && alike; rank++)
        alike = team->members[rank].host == rank / team->nlocal;
    return alike;
}

const char *resources_obstacle(const struct engine_rank *handle)
{
    const struct gpu_rank *rank = handle->gpu;
    const struct team *team = rank->team;
    if (!hosts_are_alike(team))
        return "the hosts do not all have the same number of consecutive ranks";
    if (team->nhosts > 1 && rank->path == GPU_PATH_PROXY)
        return "the ranks use the relay, as processes that share a GPU do between hosts unless TUTTI_GPU_PATH=spin";
    if (team->nhosts == 1 ? !rank->peers.direct
                          : rank->peers.uses[PAIR_HOST] || team->settings.shm_disable || team->nlocal > GPU_MAX_RANKS)
        return "the ranks' GPUs do not map each other's memory";
    if (!rank->can_reserve)
        return "the GPU's runtime lacks virtual memory for flags, which HIP has from version 7.14";
    return rank->always_stages ? "running kernels of these GPUs cannot see each other's writes to a window" : NULL;
}

/* GIN's part of the device's memory follows the caller's buffers. */
static ncclResult_t open_and_clear(struct gpu_rank *rank, struct resources *resources,
                                   const struct dev_comm_needs *needs, ncclDevComm *comm)
{
    const struct gpu_device *gpu = &rank->gpu;
    struct team *team = rank->team;
    struct region *region = &resources->region;
    size_t gin_start = round_up(needs->bytes, RESOURCE_UNIT), bytes = gin_start + gin_device_bytes(team, needs);
    *region = (struct region){.part_bytes = round_up(bytes, rank->granularity),
                              .stride = round_up(bytes, 4 * GIB),
                              .first_owner = team->local_ranks[0],
                              .nowners = team->nlocal,
                              .key = hash_mix(~rank->identity, ++rank->resources_made) >> 1};
    TRY(region_open(region, team, gpu));
    char *own = region_part(region, team->local_rank);
    struct rma_region buffers = {rma_key(RMA_RESOURCES, rank->resources_made), own, needs->bytes};
    resources->window = (ncclWindow_t)own;
    ncclWindow_vidmem window = {NULL,
                                region->base,
                                team->local_rank,
                                team->rank,
                                region->stride >> 32,
                                .ginWins = {buffers.key, buffers.key, buffers.key, buffers.key},
                                .numSegments = 1};
    void *stream;
    TRY(runtime_stream_create(gpu, &stream));
    ncclResult_t result = runtime_fill(gpu, own, 0, bytes, stream) ?: runtime_copy(gpu, own, &window, sizeof window, stream) ?: runtime_stream_synchronize(gpu, stream);
    if (result == ncclSuccess && needs->contexts)
        result = gin_open(&resources->gin, rank, needs, buffers, own + gin_start, stream, comm);
    runtime_stream_destroy(gpu, stream);
    return result;
}

static ncclResult_t compare(struct team *team, const struct attempt *all)
{
    const struct dev_comm_needs *own = &all[team->rank].needs;
    for (int peer = 0; peer < team->nranks; peer++) {
        char name[RANK_TEXT_BYTES];
        const struct dev_comm_needs *other = &all[peer].needs;
        if (all[peer].result != ncclSuccess)
            return fail(ncclRemoteError, "ncclDevCommCreate failed on %s", team_describe(team, peer, name));
        if (memcmp(own, other, offsetof(struct dev_comm_needs, version)) != 0)
            return fail(ncclInvalidUsage,
                        "ncclDevCommCreate: the requirements come to %zu bytes, %zu contexts, %zu signals and %zu "
                        "counters here, and to %zu, %zu, %zu and %zu on %s. Every rank must give the same",
                        own->bytes, own->contexts, own->signals, own->counters, other->bytes, other->contexts,
                        other->signals, other->counters, team_describe(team, peer, name));
    }
    return ncclSuccess;
}

/* Every rank fails if one did, and the communicator stays usable. */
static ncclResult_t agree(struct team *team, const struct dev_comm_needs *needs, ncclResult_t result)
{
    struct attempt own, *all = calloc(team->nranks, sizeof own);
    if (!all)
        return team_fail(team, ncclSystemError, "ncclDevCommCreate: out of host memory");
    memset(&own, 0, sizeof own);
    own.needs = *needs;
    own.result = result;
    result = bootstrap_allgather(team, &own, all, sizeof own) ?: result ?: compare(team, all);
    free(all);
    return result;
}

static void close_resources(struct gpu_rank *rank, struct resources *resources)
{
    gin_close(&resources->gin);
    region_close(&resources->region, &rank->gpu);
    free(resources);
}

ncclResult_t resources_create(struct engine_rank *handle, const struct dev_comm_needs *needs, ncclDevComm *comm)
{
    struct gpu_rank *rank = handle->gpu;
    struct team *team = rank->team;
    GPU_VISIT(&rank->gpu);
    TRY(visit.result);
    struct resources *resources = calloc(1, sizeof *resources);
    if (!resources)
        return team_fail(team, ncclSystemError, "ncclDevCommCreate: out of host memory");
    ncclResult_t result = agree(team, needs, open_and_clear(rank, resources, needs, comm))
                              ?: agree(team, needs, region_attach(&resources->region, team, &rank->gpu));
    region_withdraw(&resources->region, team);
    if (result != ncclSuccess) {
        close_resources(rank, resources);
        return result;
    }
    comm->resourceWindow = resources->window;
    comm->resourceWindow_inlined.lsaFlatBase = resources->region.base;
    comm->resourceWindow_inlined.stride4G = resources->region.stride >> 32;
    comm->windowTable = gpu_window_table(team);
    comm->abortFlag = &rank->blank.page->stopped;
    LOCK_GUARD(&lock);
    resources->next = rank->resources;
    rank->resources = resources;
    return ncclSuccess;
}

static bool destroy(struct gpu_rank *rank, ncclWindow_t window)
{
    pthread_mutex_lock(&lock);
    struct resources **link = &rank->resources, *found;
    while ((found = *link) && found->window != window)
        link = &found->next;
    if (found)
        *link = found->next;
    pthread_mutex_unlock(&lock);
    if (found)
        close_resources(rank, found);
    return found != NULL;
}

ncclResult_t resources_destroy(struct engine_rank *handle, ncclWindow_t window)
{
    struct gpu_rank *rank = handle->gpu;
    bool found = false;
    if (rank) {
        GPU_VISIT(&rank->gpu);
        TRY(visit.result);
        found = destroy(rank, window);
    }
    return found ? ncclSuccess
                 : fail(ncclInvalidArgument, "ncclDevCommDestroy: the communicator has no such device communicator");
}

void resources_destroy_all(struct gpu_rank *rank)
{
    while (rank->resources)
        destroy(rank, rank->resources->window);
}
