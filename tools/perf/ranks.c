#include "ranks.h"
#include "check.h"
#include "common/library.h"
#include "device_kernel.h"
#include "kernels/images.h"
#include "measure.h"
#include "options.h"
#include <sched.h>
#include <stdlib.h>

extern const struct kernel_image perf_kernels[];

static const enum memory_kind memory_kinds[] = {
    [MEMORY_TYPE_COARSE] = MEMORY_DEVICE,
    [MEMORY_TYPE_FINE] = MEMORY_FINE_GRAINED,
    [MEMORY_TYPE_HOST] = MEMORY_PINNED,
    [MEMORY_TYPE_MANAGED] = MEMORY_MANAGED,
};

size_t ranks_buffer_bytes(void)
{
    size_t bytes = options.max_bytes + options.unalign * sizeof(double) + (options.rotate ? ROTATION_BYTES : 0);
    return round_up(bytes + GUARD_BYTES, NCCL_WIN_REQUIRED_ALIGNMENT);
}

/* Unless they are to be registered, buffers are ordinary memory, as most programs' are. */
static bool library_allocates(void)
{
    return options.registration && options.memory_type == MEMORY_TYPE_COARSE && library.ncclMemAlloc;
}

void ranks_open_device(struct rank *rank, int gpu_index)
{
    struct device *device = &rank->device;
    device_open(device, gpu_index);
    if (!device_is_gpu(device))
        return;
    if (options.cu_mask_text && device->gpu.kind == DEVICE_HIP)
        must(runtime_stream_create_masked(&device->gpu, options.cu_mask, COUNT_OF(options.cu_mask), &device->stream));
    else if (!options.null_stream)
        must(runtime_stream_create(&device->gpu, &device->stream));
    if (options.cache_flush && device->gpu.kind == DEVICE_HIP) {
        struct gpu_properties properties;
        must(runtime_properties(&device->gpu, &properties));
        must(runtime_kernel_in(&device->gpu, perf_kernels, "flush", "flush_instruction_cache", &rank->flush));
        rank->flush_blocks = 60 * properties.processors; /* so many that each processor gets one */
    }
    if (options.per_iteration)
        rank->events = allocate(2 * options.iterations, sizeof *rank->events);
    for (long i = 0; rank->events && i < 2 * options.iterations; i++)
        must(runtime_event_create(&device->gpu, true, &rank->events[i]));
}

static _Thread_local const struct worker *driven;

static ncclResult_t settle_driven(void)
{
    ncclResult_t state = ncclSuccess;
    FOR_EACH_RANK(rank, driven) {
        while (rank->comm && !library.ncclCommGetAsyncError(rank->comm, &state) && state == ncclInProgress)
            sched_yield();
        TRY(state);
    }
    return ncclSuccess;
}

void ranks_drive(const struct worker *owner)
{
    driven = owner;
    library_settle = settle_driven;
}

void ranks_connect(const struct worker *owner, const ncclUniqueId *id)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.CTAPolicy = options.cta_policy;
    LIBRARY(ncclGroupStart);
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        if (options.cta_policy)
            LIBRARY(ncclCommInitRankConfig, &rank->comm, rank->nranks, *id, rank->number, &config);
        else
            LIBRARY(ncclCommInitRank, &rank->comm, rank->nranks, *id, rank->number);
    }
    LIBRARY(ncclGroupEnd);
}

static void register_buffers(const struct worker *owner, int side)
{
    LIBRARY(ncclGroupStart);
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        if (options.registration == REGISTER_WINDOW)
            LIBRARY(ncclCommWindowRegister, rank->comm, rank->buffers[side], ranks_buffer_bytes(),
                    (ncclWindow_t *)&rank->registrations[side], NCCL_WIN_COLL_SYMMETRIC);
        else
            LIBRARY(ncclCommRegister, rank->comm, rank->buffers[side], ranks_buffer_bytes(),
                    &rank->registrations[side]);
    }
    LIBRARY(ncclGroupEnd);
}

void ranks_allocate(const struct worker *owner)
{
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        for (int side = SEND; side <= RECV; side++) {
            if (library_allocates())
                LIBRARY(ncclMemAlloc, (void **)&rank->buffers[side], ranks_buffer_bytes());
            else
                rank->buffers[side] =
                    device_alloc(&rank->device, memory_kinds[options.memory_type], ranks_buffer_bytes());
        }
        if (options.op == OP_RMS_NORM) {
            rank->weight =
                device_alloc(&rank->device, MEMORY_DEVICE, NORM_WIDTH * sizeof(float) + ranks_buffer_bytes());
            rank->residual = rank->weight + NORM_WIDTH * sizeof(float);
        }
        rank->scratch = device_alloc(&rank->device, MEMORY_DEVICE, rank->nranks);
        char *zeros = allocate(rank->nranks, 1);
        device_copy(&rank->device, rank->scratch, zeros, rank->nranks);
        must(device_wait(&rank->device, rank->comm));
        free(zeros);
    }
    for (int side = SEND; options.registration && side <= RECV; side++)
        register_buffers(owner, side);
    if (options.device_kernel)
        device_kernel_open(owner);
}

void ranks_close(const struct worker *owner)
{
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        for (int side = SEND; side <= RECV; side++) {
            if (options.registration == REGISTER_WINDOW)
                LIBRARY(ncclCommWindowDeregister, rank->comm, rank->registrations[side]);
            else if (options.registration)
                LIBRARY(ncclCommDeregister, rank->comm, rank->registrations[side]);
        }
    }
    FOR_EACH_RANK(rank, owner) {
        device_use(&rank->device);
        if (options.device_kernel)
            device_kernel_close(rank);
        ncclComm_t leaving = rank->comm;
        rank->comm = NULL;
        LIBRARY(ncclCommDestroy, leaving);
        for (int side = SEND; side <= RECV; side++) {
            if (library_allocates())
                LIBRARY(ncclMemFree, rank->buffers[side]);
            else
                device_free(&rank->device, memory_kinds[options.memory_type], rank->buffers[side]);
        }
        device_free(&rank->device, MEMORY_DEVICE, rank->scratch);
        if (rank->weight)
            device_free(&rank->device, MEMORY_DEVICE, rank->weight);
        for (long i = 0; rank->events && i < 2 * options.iterations; i++)
            runtime_event_destroy(&rank->device.gpu, rank->events[i]);
        free(rank->events);
        device_close(&rank->device);
    }
}
