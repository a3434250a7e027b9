#include "base/rms_norm.h"
#include "base/timing.h"
#include "gpu/copier.h"
#include "gpu/marks.h"
#include "gpu/proxy/net.h"
#include "gpu/rank.h"
#include "gpu/resources.h"
#include "gpu/window.h"

static ncclResult_t open_rank(struct engine_rank *rank, struct team *team, const struct gpu_device *device, int blocks)
{
    struct window_mapper *mapper;
    struct rma_copier *copier;
    TRY(gpu_copier(device, &copier));
    TRY(gpu_window_mapper(device, &team->settings, &rank->gpu, &mapper));
    return windows_open(team, mapper, copier) ?: gpu_open(team, device, blocks, &rank->gpu);
}

static ncclResult_t drain(struct engine_rank *rank)
{
    if (!rank->gpu)
        return ncclSuccess;
    gpu_signals_drain(rank->gpu->team, rank->gpu->signals);
    TRY(gpu_drain(rank->gpu));
    rma_flush(windows_signals(rank->gpu->windows)->rma);
    return ncclSuccess;
}

static bool is_idle(const struct engine_rank *rank)
{
    return !rank->gpu->signals && !gpu_may_run_unseen(rank->gpu) && net_proxy_flush(rank->gpu->fifos.proxy, GRACE_TIME);
}

static void close_rank(struct engine_rank *rank)
{
    if (!rank->gpu)
        return;
    struct gpu_signals *signals = rank->gpu->signals;
    gpu_close(rank->gpu);
    gpu_signals_close(signals);
}

static ncclResult_t memory_register(struct engine_rank *rank, void *buffer, size_t bytes, void **handle)
{
    return gpu_register(rank->gpu, buffer, bytes, handle);
}

static bool memory_deregister(struct engine_rank *rank, void *handle)
{
    return rank->gpu && gpu_deregister(rank->gpu, handle);
}

static void poll_rank(struct engine_rank *rank)
{
    gpu_poll(rank->gpu);
}

static ncclResult_t record_event(struct engine_rank *rank, void *event, void *stream)
{
    const struct gpu_device *gpu = &rank->gpu->gpu;
    void *previous;
    TRY(runtime_enter(gpu, &previous));
    ncclResult_t result = runtime_event_record(gpu, event, stream, false);
    runtime_leave(gpu, previous);
    return result;
}

static ncclResult_t rms_norm(struct engine_rank *handle, const struct rms_norm *norm, void *stream)
{
    enum { THREADS = 256, MOST_BLOCKS = 4096 };
    const struct gpu_rank *rank = handle->gpu;
    if (fuses_norm(rank))
        return ncclSuccess;
    GPU_VISIT(&rank->gpu);
    return visit.result
               ?: runtime_launch(&rank->gpu, &rank->rms_norm, (int)MIN(norm->rows, MOST_BLOCKS),
                                 MIN(THREADS, rank->rms_norm.max_threads), norm, stream);
}

static ncclResult_t predict(const struct engine_rank *handle, const struct team *team, const struct call *call,
                            struct prediction *prediction)
{
    const struct gpu_rank *rank = handle->gpu;
    if (rank->path == GPU_PATH_PROXY)
        return predict_on_hosts(handle, team, call, prediction);
    bool planned = runs_as_program(rank, call->kind);
    TRY(predict_call(team, &rank->peers.shape, !planned, call, prediction));
    prediction->low_latency = task_for(rank, call) == TASK_COLLECTIVE && suits_ll(rank, call_bytes(call));
    prediction->channels = planned ? rank->fifos.blocks : rank->max_blocks;
    return ncclSuccess;
}

const struct engine_ops gpu_engine = {
    .submit_order = 0,
    .open = open_rank,
    .drain = drain,
    .is_idle = is_idle,
    .close = close_rank,
    .submit = gpu_submit,
    .one_sided = gpu_one_sided,
    .rms_norm = rms_norm,
    .predict = predict,
    .memory_alloc = gpu_memory_alloc,
    .memory_free = gpu_memory_free,
    .memory_register = memory_register,
    .memory_deregister = memory_deregister,
    .poll = poll_rank,
    .record_event = record_event,
    .marks = &gpu_marks,
    .suspend = gpu_suspend,
    .memory_stats = gpu_memory_stats,
    .dev_comm_obstacle = resources_obstacle,
    .dev_comm_create = resources_create,
    .dev_comm_destroy = resources_destroy,
    .find_device = gpu_find_device,
    .count_devices = runtime_count_devices,
    .enter = runtime_enter,
    .leave = runtime_leave,
};
