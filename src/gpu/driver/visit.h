/* A visit makes a GPU current, and lets this thread allocate and wait although a graph is being captured. */
#pragma once

#include "gpu/driver/runtime.h"

struct visit {
    void *context;
    enum capture_mode mode;
};

static inline ncclResult_t visit_begin(const struct gpu_device *gpu, struct visit *visit)
{
    TRY(runtime_enter(gpu, &visit->context));
    visit->mode = runtime_swap_capture_mode(gpu, CAPTURE_RELAXED);
    return ncclSuccess;
}

static inline void visit_end(const struct gpu_device *gpu, struct visit visit)
{
    runtime_swap_capture_mode(gpu, visit.mode);
    runtime_leave(gpu, visit.context);
}

/* The same, to the end of the block. The GPU is current only if visit.result is ncclSuccess. */
#define GPU_VISIT(device)                                                            \
    __attribute__((cleanup(scoped_visit_end))) struct scoped_visit visit = {device}; \
    visit.result = visit_begin(visit.gpu, &visit.state)

struct scoped_visit {
    const struct gpu_device *gpu;
    ncclResult_t result;
    struct visit state;
};

static inline void scoped_visit_end(const struct scoped_visit *visit)
{
    if (visit->result == ncclSuccess)
        visit_end(visit->gpu, visit->state);
}
