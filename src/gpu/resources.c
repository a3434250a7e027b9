#include "gpu/resources.h"
#include "gpu/rank.h"
#include "gpu/window.h"
#include <tutti_device.h>

_Static_assert(sizeof(ncclWindow_vidmem) <= RESOURCES_START, "the description fits before the buffers");

struct resources {
    struct resources *next;
    struct region region;
    ncclWindow_t window;
};

struct attempt {
    size_t bytes;
    ncclResult_t result;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

const char *resources_obstacle(const struct engine_rank *handle)
{
    const struct gpu_rank *rank = handle->gpu;
    if (rank->team->nhosts > 1)
        return "the ranks are on several hosts";
    if (rank->peers.direct && !rank->can_reserve)
        return "the GPU's runtime lacks virtual memory for flags, which HIP has from version 7.14";
    if (rank->always_stages)
        return "running kernels of these GPUs cannot see each other's writes to a window";
    return rank->peers.direct ? NULL : "the ranks' GPUs do not map each other's memory";
}

static ncclResult_t open_and_clear(struct gpu_rank *rank, struct resources *resources, size_t bytes)
{
    const struct gpu_device *gpu = &rank->gpu;
    struct region *region = &resources->region;
    TRY(region_open(region, rank->team, gpu));
    int own = rank->team->rank;
    resources->window = (ncclWindow_t)(region->base + own * region->stride);
    ncclWindow_vidmem window = {
        .lsaFlatBase = region->base, .lsaRank = own, .worldRank = own, .stride4G = region->stride >> 32};
    void *stream;
    TRY(runtime_stream_create(gpu, &stream));
    ncclResult_t result = runtime_fill(gpu, resources->window, 0, bytes, stream) ?: runtime_copy(gpu, resources->window, &window, sizeof window, stream) ?: runtime_stream_synchronize(gpu, stream);
    runtime_stream_destroy(gpu, stream);
    return result;
}

/* Every rank fails if one did, and the communicator stays usable. */
static ncclResult_t agree(struct team *team, size_t bytes, ncclResult_t result)
{
    struct attempt own = {0}, all[GPU_MAX_RANKS];
    own.bytes = bytes;
    own.result = result;
    TRY(bootstrap_allgather(team, &own, all, sizeof own));
    TRY(result);
    for (int peer = 0; peer < team->nranks; peer++) {
        char name[RANK_TEXT_BYTES];
        if (all[peer].result != ncclSuccess)
            return fail(ncclRemoteError, "ncclDevCommCreate failed on %s", team_describe(team, peer, name));
        if (all[peer].bytes != bytes)
            return fail(ncclInvalidUsage,
                        "ncclDevCommCreate: the requirements come to %zu bytes here, and to %zu on %s. Every rank must "
                        "give the same",
                        bytes, all[peer].bytes, team_describe(team, peer, name));
    }
    return ncclSuccess;
}

static ncclResult_t share(struct gpu_rank *rank, struct resources *resources, size_t bytes)
{
    struct team *team = rank->team;
    struct region *region = &resources->region;
    *region = (struct region){.part_bytes = round_up(bytes, rank->granularity),
                              .stride = round_up(bytes, 4 * GIB),
                              .nowners = team->nranks,
                              .key = hash_mix(~rank->identity, ++rank->resources_made) >> 1};
    ncclResult_t result = agree(team, bytes, open_and_clear(rank, resources, bytes));
    if (result == ncclSuccess)
        result = agree(team, bytes, region_attach(region, team, &rank->gpu));
    region_withdraw(region, team);
    if (result != ncclSuccess)
        region_close(region, &rank->gpu);
    return result;
}

ncclResult_t resources_create(struct engine_rank *handle, size_t bytes, ncclDevComm *comm)
{
    struct gpu_rank *rank = handle->gpu;
    struct visit visit;
    TRY(visit_begin(&rank->gpu, &visit));
    struct resources *resources = calloc(1, sizeof *resources);
    ncclResult_t result = resources ? share(rank, resources, bytes)
                                    : team_fail(rank->team, ncclSystemError, "ncclDevCommCreate: out of host memory");
    visit_end(&rank->gpu, visit);
    if (!resources || result != ncclSuccess) {
        free(resources);
        return result;
    }
    comm->resourceWindow = resources->window;
    comm->resourceWindow_inlined.lsaFlatBase = resources->region.base;
    comm->resourceWindow_inlined.stride4G = resources->region.stride >> 32;
    comm->windowTable = gpu_window_table(rank->team);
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
    if (!found)
        return false;
    region_close(&found->region, &rank->gpu);
    free(found);
    return true;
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
