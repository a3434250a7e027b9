#include "host/eager.h"
#include "host/rank.h"
#include "host/window.h"
#include "plan/predict.h"

static ncclResult_t open_rank(struct engine_rank *rank, struct team *team, const struct gpu_device *device, int blocks)
{
    (void)device, (void)blocks;
    bool proxied = false;
    for (int peer = 0; peer < team->nranks; peer++)
        proxied |= team->members[peer].device != DEVICE_HOST;
    return windows_open(team, host_window_mapper(), NULL) ?: host_open(team, proxied, &rank->host);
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

static ncclResult_t run_rms_norm(struct host_rank *rank, const void *argument)
{
    const struct rms_norm *norm = argument;
    size_t row_bytes = norm->width * element_bytes(norm->type);
    /* A sum that failed must not spoil the residual. */
    TRY(team_check(rank->team));
    for (size_t at = 0; at < norm->rows * row_bytes; at += row_bytes) {
        char *data = norm->data + at, *residual = norm->residual + at;
        rank->kernels->reduce((struct reduction){norm->type, OP_SUM, 1}, (const void *[]){data, residual}, 2, residual,
                              NULL, norm->width, false);
        rank->kernels->normalize_row(norm, residual, data);
    }
    return ncclSuccess;
}

static ncclResult_t rms_norm(struct engine_rank *rank, const struct rms_norm *norm, void *stream)
{
    return host_submit_function(rank->host, stream, run_rms_norm, norm, sizeof *norm);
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
    .rms_norm = rms_norm,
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
