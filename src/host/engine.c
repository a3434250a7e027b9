#include "host/eager.h"
#include "host/window.h"
#include "plan/predict.h"

static ncclResult_t open_rank(struct engine_rank *rank, struct team *team, const struct gpu_device *device, int blocks)
{
    (void)device, (void)blocks;
    bool proxied = false;
    for (int peer = 0; peer < team->nranks; peer++)
        proxied |= team->members[peer].device != DEVICE_HOST;
    return windows_open(team, host_window_mapper()) ?: host_open(team, proxied, &rank->host);
}

static ncclResult_t drain(struct engine_rank *rank)
{
    if (rank->host)
        host_drain(rank->host);
    return ncclSuccess;
}

static bool is_idle(const struct engine_rank *rank)
{
    return host_is_idle(rank->host);
}

static void close_rank(struct engine_rank *rank)
{
    if (rank->host)
        host_close(rank->host);
}

static ncclResult_t memory_alloc(const struct gpu_device *device, size_t bytes, void **memory)
{
    (void)device;
    return host_memory_alloc(bytes, memory);
}

static ncclResult_t memory_register(struct engine_rank *rank, void *buffer, size_t bytes, void **handle)
{
    (void)rank;
    *handle = allocation_register(buffer, bytes, 1) ? buffer : NULL;
    return ncclSuccess;
}

static bool memory_deregister(struct engine_rank *rank, void *handle)
{
    (void)rank;
    return allocation_register(handle, 1, -1);
}

const struct engine_ops host_engine = {
    .submit_order = 1,
    .open = open_rank,
    .drain = drain,
    .is_idle = is_idle,
    .close = close_rank,
    .submit = host_submit,
    .one_sided = host_one_sided,
    .predict = predict_on_hosts,
    .memory_alloc = memory_alloc,
    .memory_free = host_memory_free,
    .memory_register = memory_register,
    .memory_deregister = memory_deregister,
    .probe = eager_probe,
    .abort = drain,
    .stream_create = host_stream_create,
    .stream_destroy = host_stream_destroy,
    .stream_exists = host_stream_exists,
    .stream_mark = host_stream_mark,
    .stream_wait = host_stream_wait,
};
