/* What the proxy reads or writes lies in pinned memory, and what only kernels use in the GPU's. */
#include "gpu/gin.h"
#include "gpu/rank.h"
#include <tutti_device.h>

enum { QUEUE_DEPTH = 64 };
static const size_t MOST_PINNED = 4 * GIB;

size_t gin_device_bytes(const struct team *team, const struct dev_comm_needs *needs)
{
    return needs->contexts * (gin_context_bytes(needs->version) + 2 * needs->signals * sizeof(uint64_t) +
                              3 * (size_t)team->nranks * sizeof(uint32_t));
}

/* Takes an array from the start of some memory. */
static void *carve(char **memory, size_t count, size_t each)
{
    return (*memory += count * each) - count * each;
}

static ncclResult_t pin_queues(struct gin *gin, struct gpu_rank *rank, const struct dev_comm_needs *needs,
                               ptrdiff_t *to_device)
{
    size_t queues = needs->contexts * rank->team->nranks, signals = needs->contexts * needs->signals,
           counters = needs->contexts * needs->counters;
    size_t bytes = queues * (QUEUE_DEPTH * sizeof(tuttiGinDescriptor) + sizeof(uint32_t)) +
                   (signals + counters) * sizeof(uint64_t);
    if (bytes > MOST_PINNED)
        return fail(ncclInvalidArgument,
                    "ncclDevCommCreate: GIN's contexts, signals and counters need %zu MiB, and the most is %zu",
                    bytes / MIB, MOST_PINNED / MIB);
    struct pinned_range range;
    TRY(pinned_take(&rank->pinned, &rank->gpu, bytes, &range));
    *to_device = range.device - range.host;
    gin->queues =
        (struct rma_queues){needs->version, needs->contexts, QUEUE_DEPTH,
                            needs->signals, needs->counters, .signal_key = rma_key(RMA_SIGNALS, rank->resources_made)};
    gin->queues.descriptors = carve(&range.host, queues * QUEUE_DEPTH, sizeof(tuttiGinDescriptor));
    gin->signals = (struct rma_region){gin->queues.signal_key, carve(&range.host, signals, sizeof(uint64_t)),
                                       signals * sizeof(uint64_t)};
    gin->queues.counters = carve(&range.host, counters, sizeof(uint64_t));
    gin->queues.consumed = carve(&range.host, queues, sizeof(uint32_t));
    return ncclSuccess;
}

static ncclResult_t write_contexts(const struct gin *gin, const struct gpu_rank *rank,
                                   const struct dev_comm_needs *needs, ptrdiff_t to_device, char *memory, void *stream)
{
    size_t nranks = rank->team->nranks, bytes = needs->contexts * gin_context_bytes(needs->version);
    char *contexts = TRY_ALLOC(malloc(bytes), "GIN's contexts"), *place = carve(&memory, 1, bytes);
    uint64_t *resets = carve(&memory, needs->contexts * needs->signals, sizeof(uint64_t));
    for (size_t i = 0; i < needs->contexts; i++) {
        uint32_t *counts = carve(&memory, 3 * nranks, sizeof(uint32_t));
        tuttiGinContext context = {.nRanks = (int)nranks,
                                   .depth = QUEUE_DEPTH,
                                   .queues = (void *)((char *)descriptor_at(&gin->queues, i * nranks, 0) + to_device),
                                   .produced = counts,
                                   .consumed = (void *)((char *)&gin->queues.consumed[i * nranks] + to_device),
                                   .counters = (void *)((char *)&gin->queues.counters[i * needs->counters] + to_device),
                                   .signals = (uint64_t *)(gin->signals.base + to_device) + i * needs->signals,
                                   .signalResets = resets + i * needs->signals,
                                   .lastIssuedGet = counts + nranks,
                                   .lastVisibleGet = counts + 2 * nranks};
        memcpy(contexts + i * gin_context_bytes(needs->version), &context, gin_context_bytes(needs->version));
    }
    ncclResult_t result =
        runtime_copy(&rank->gpu, place, contexts, bytes, stream) ?: runtime_stream_synchronize(&rank->gpu, stream);
    free(contexts);
    return result;
}

ncclResult_t gin_open(struct gin *gin, struct gpu_rank *rank, const struct dev_comm_needs *needs,
                      struct rma_region buffers, char *memory, void *stream, ncclDevComm *comm)
{
    ptrdiff_t to_device = 0;
    TRY(pin_queues(gin, rank, needs, &to_device));
    comm->ginSignalShadows = carve(&memory, needs->contexts * needs->signals, sizeof(uint64_t));
    comm->ginHandles[0] = memory;
    comm->ginConnectionCount = 1;
    comm->ginNetDeviceTypes[0] = NCCL_GIN_TYPE_PROXY;
    comm->ginContextCount = needs->contexts;
    comm->ginSignalCount = (int)needs->signals;
    comm->ginCounterCount = (int)needs->counters;
    comm->ginStrongLegacySignals = true;
    TRY(write_contexts(gin, rank, needs, to_device, memory, stream));

    gin->windows = windows_hold(rank->team);
    gin->buffers = buffers;
    rma_expose(windows_signals(gin->windows)->rma, &gin->buffers);
    rma_expose(windows_signals(gin->windows)->rma, &gin->signals);
    return windows_serve_queues(rank->team, &gin->queues);
}

void gin_close(struct gin *gin)
{
    if (!gin->windows)
        return;
    struct rma *rma = windows_signals(gin->windows)->rma;
    rma_remove_queues(rma, &gin->queues);
    rma_conceal(rma, &gin->signals);
    rma_conceal(rma, &gin->buffers);
    windows_release(gin->windows);
}
