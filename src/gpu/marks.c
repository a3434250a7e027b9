#include "gpu/marks.h"
#include "gpu/rank.h"

static ncclResult_t record(const struct gpu_device *gpu, void *stream, void **mark)
{
    void *event;
    TRY(runtime_event_create(gpu, true, &event));
    ncclResult_t result = runtime_event_record(gpu, event, stream, false);
    if (result == ncclSuccess)
        *mark = event;
    else
        runtime_event_destroy(gpu, event);
    return result;
}

static ncclResult_t place_mark(const struct gpu_device *gpu, void *stream, void **mark)
{
    struct capture capture;
    GPU_VISIT(gpu);
    TRY(visit.result);
    TRY(runtime_capture_info(gpu, stream, &capture));
    return capture.graph ? ncclSuccess : record(gpu, stream, mark);
}

static ncclResult_t mark_now(const struct gpu_device *gpu, void **mark, uint64_t *wall)
{
    void *stream;
    GPU_VISIT(gpu);
    TRY(visit.result);
    TRY(runtime_stream_create(gpu, &stream));
    ncclResult_t result = record(gpu, stream, mark) ?: runtime_event_synchronize(gpu, *mark);
    *wall = wall_ns();
    runtime_stream_destroy(gpu, stream);
    return result;
}

static ncclResult_t time_between(const struct gpu_device *gpu, void *from, void *to, int64_t *ns)
{
    float milliseconds;
    GPU_VISIT(gpu);
    TRY(visit.result);
    TRY(runtime_event_query(gpu, to));
    TRY(runtime_event_elapsed(gpu, from, to, &milliseconds));
    *ns = (int64_t)((double)milliseconds * MILLISECOND);
    return ncclSuccess;
}

static void free_mark(const struct gpu_device *gpu, void *mark)
{
    GPU_VISIT(gpu);
    if (visit.result == ncclSuccess)
        runtime_event_destroy(gpu, mark);
}

const struct mark_ops gpu_marks = {place_mark, mark_now, time_between, free_mark};
