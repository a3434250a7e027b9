/* A GPU rank's life. A closed rank lingers until no stream or graph can use its memory. */
#include "gpu/rank.h"
#include "base/log.h"
#include "gpu/resources.h"
#include <stdlib.h>
#include <sys/mman.h>

/* Unpinning a status page waits for the whole GPU, and so for other communicators' kernels. It is put off until there
 * are no others, or until an init finds that this many status pages have piled up: an abort must not wait for them.
 * Closing a scattered home waits too, as does any unmapping on HIP. Being large, such a home counts as several status
 * pages, as FIFOs in host memory do. */
enum { MOST_LINGERING = 256, SCATTERED_WEIGHT = 8, PINNED_PER_WEIGHT = 4 * MIB };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct gpu_rank *closed;
static int nopen, nclosed;

/* Returns whether the rank now holds nothing. */
static bool release_unused(struct gpu_rank *rank, bool unpin)
{
    struct visit visit;
    if (rank->order.graphs || visit_begin(&rank->gpu, &visit) != ncclSuccess)
        return false;
    bool idle = rank_is_idle(rank);
    unpin = unpin && !net_memory_is_lent(&rank->fifos.net);
    if (idle) {
        rank->launched = 0;
        if (unpin || !rank->home.scattered) {
            staging_shrink(rank, true);
            region_close(&rank->home, &rank->gpu);
            registrations_close(rank);
        }
        order_close(rank);
        runtime_stream_destroy(&rank->gpu, rank->stream);
        rank->stream = NULL;
        windows_release(rank->windows);
        rank->windows = NULL;
    }
    if (idle && unpin && rank->blank.page) {
        runtime_unregister_host(&rank->gpu, rank->page);
        net_memory_close(rank);
        /* That has waited for the application's own kernels too. */
        resources_destroy_all(rank);
        pinned_close(&rank->pinned, &rank->gpu);
    }
    visit_end(&rank->gpu, visit);
    return idle && (unpin || !rank->blank.page);
}

static void linger(struct gpu_rank *rank)
{
    pthread_mutex_lock(&lock);
    rank->next_closed = closed;
    closed = rank;
    nclosed += (rank->home.scattered ? SCATTERED_WEIGHT : 1) +
               (int)((rank->pinned.bytes + rank->fifos.net.gpu_bytes) / PINNED_PER_WEIGHT);
    pthread_mutex_unlock(&lock);
}

static void sweep(int newly_open)
{
    pthread_mutex_lock(&lock);
    nopen += newly_open;
    bool unpin = nopen == 0 || (newly_open > 0 && nclosed >= MOST_LINGERING);
    struct gpu_rank *rank = closed;
    closed = NULL;
    nclosed = 0;
    pthread_mutex_unlock(&lock);
    for (struct gpu_rank *next; rank; rank = next) {
        next = rank->next_closed;
        if (!release_unused(rank, unpin)) {
            linger(rank);
            continue;
        }
        if (rank->page)
            munmap(rank->common, sizeof *rank->common);
        fifos_close(&rank->fifos);
        peers_close(&rank->peers);
        free(rank);
    }
}

static ncclResult_t load_kernel(const struct gpu_device *gpu, enum kernel_id id, struct gpu_kernel *kernel)
{
    static const char *const names[KERNELS][2] = {
        [KERNEL_LL] = {"ll", "run_ll"},
        [KERNEL_LL_NORM] = {"ll_norm", "run_ll_norm"},
        [KERNEL_TILED_SUMS] = {"tiled_sums", "run_tiled_sums"},
        [KERNEL_SUMS] = {"sums", "run_sums"},
        [KERNEL_REDUCTIONS] = {"reductions", "run_reductions"},
        [KERNEL_SUMS_NORM] = {"sums_norm", "run_sums_norm"},
        [KERNEL_PROGRAM_SUMS] = {"program_sums", "run_program_sums"},
        [KERNEL_PROGRAM_REDUCTIONS] = {"program_reductions", "run_program_reductions"},
        [KERNEL_PROGRAM_INFERENCE] = {"program_inference", "run_program_inference"},
        [KERNEL_SHORT_TRANSFERS] = {"short_transfers", "run_short_p2p"},
        [KERNEL_TRANSFERS] = {"transfers", "run_p2p"}};
    return runtime_kernel(gpu, names[id][0], names[id][1], kernel);
}

struct loader {
    const struct gpu_device *gpu;
    enum kernel_id id;
    pthread_t thread;
};

/* A failure comes up again, and is reported, when the rank's own thread asks for the kernel. */
static void *load_ahead(void *argument)
{
    const struct loader *loader = argument;
    struct gpu_kernel kernel;
    GPU_VISIT(loader->gpu);
    if (visit.result == ncclSuccess)
        (void)load_kernel(loader->gpu, loader->id, &kernel);
    return NULL;
}

/* Loading waits for the whole GPU, so the first communicator loads all that a later one may need. */
static ncclResult_t load_in_order(struct gpu_rank *rank)
{
    struct gpu_kernel other;
    TRY(runtime_kernel(&rank->gpu, "proxy", "proxy_copy", &other));
    TRY(runtime_kernel(&rank->gpu, "proxy", "proxy_flag", &other));
    TRY(runtime_kernel(&rank->gpu, "signals", "step_signal", &other));
    TRY(runtime_kernel(&rank->gpu, "upload", "upload", &rank->upload));
    if (rank->properties.may_cache_flags)
        TRY(runtime_kernel(&rank->gpu, "handshake", "handshake", &rank->handshake));
    TRY(runtime_kernel(&rank->gpu, "rms_norm", "add_rms_norm", &rank->rms_norm));
    for (enum kernel_id id = 0; id < KERNELS; id++)
        TRY(load_kernel(&rank->gpu, id, &rank->kernels[id]));
    return ncclSuccess;
}

/* With a cold cache the driver compiles each module, so the large ones get a thread each. */
static void load_side_by_side(const struct gpu_device *gpu, int first, int stride)
{
    struct loader loaders[KERNELS], *loader = loaders;
    for (int id = first; id < KERNELS; id += stride, loader++) {
        *loader = (struct loader){.gpu = gpu, .id = id};
        if (thread_start(&loader->thread, "tutti-load", load_ahead, loader) != ncclSuccess)
            break;
    }
    while (loader > loaders)
        pthread_join((--loader)->thread, NULL);
}

/* A host's ranks share the driver's cache, so each first compiles a part of the modules for all. */
static ncclResult_t load_kernels(struct gpu_rank *rank)
{
    struct team *team = rank->team;
    if (team->nhosts < team->nranks && devices_are_alike(team)) {
        load_side_by_side(&rank->gpu, team->local_rank, team->nlocal);
        TRY(bootstrap_allgather(team, NULL, NULL, 0));
    }
    load_side_by_side(&rank->gpu, 0, 1);
    return load_in_order(rank);
}

static ncclResult_t set_up(struct gpu_rank *rank, int max_blocks)
{
    TRY(runtime_properties(&rank->gpu, &rank->properties));
    TRY(load_kernels(rank));
    TRY(connect_peers(rank, max_blocks));
    if (rank->path == GPU_PATH_PROXY)
        TRY(proxy_open(rank->team, &rank->gpu, &rank->proxy));
    else
        TRY(health_start(rank));
    const struct team *team = rank->team;
    if (team->settings.compress_from && team->rank == 0 && team->nranks > 1 && !rank->proxy && !has_slow_links(rank))
        log_notice("TUTTI_COMPRESS_FROM has no effect here, since all the GPUs map each other's memory");
    TRY(registrations_open(rank));
    return order_open(rank);
}

ncclResult_t gpu_open(struct team *team, const struct gpu_device *device, int max_blocks, struct gpu_rank **opened)
{
    struct gpu_rank *rank = calloc(1, sizeof *rank);
    if (!rank)
        return fail_errno("cannot allocate a GPU rank");
    rank->team = team;
    rank->gpu = *device;
    rank->windows = windows_hold(team);
    sweep(1);
    struct visit visit;
    ncclResult_t result = visit_begin(device, &visit);
    if (result == ncclSuccess) {
        result = set_up(rank, max_blocks);
        visit_end(device, visit);
    }
    if (result != ncclSuccess)
        gpu_close(rank);
    else
        *opened = rank;
    return result;
}

/* A proxy's capture marks all earlier calls as ended in the recorder. */
bool gpu_may_run_unseen(const struct gpu_rank *rank)
{
    return rank->order.graphs || rank->resources || (rank->proxy && rank->order.capture_id);
}

void gpu_close(struct gpu_rank *rank)
{
    if (rank->proxy)
        proxy_close(rank->proxy);
    else
        health_stop(rank);
    fifos_stop(rank);
    programs_close(rank->programs);
    registrations_retract(rank);
    region_withdraw(&rank->home, rank->team);
    staging_withdraw(rank);
    rank->team = NULL;
    linger(rank);
    sweep(-1);
}

ncclResult_t gpu_suspend(struct engine_rank *handle)
{
    struct gpu_rank *rank = handle->gpu;
    struct visit visit;
    TRY(team_check(rank->team));
    TRY(visit_begin(&rank->gpu, &visit));
    staging_shrink(rank, false);
    visit_end(&rank->gpu, visit);
    return ncclSuccess;
}

void gpu_memory_stats(const struct engine_rank *handle, size_t *total, size_t *suspendable)
{
    *total = handle->gpu->home.part_bytes + handle->gpu->grown.bytes + handle->gpu->fifos.net.gpu_bytes;
    *suspendable = handle->gpu->grown.suspendable_bytes;
}
