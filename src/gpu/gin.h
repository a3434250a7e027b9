/* The memory behind a device communicator's networking from kernels (GIN), which the rank's RMA proxy serves. */
#pragma once

#include "gpu/gpu.h"
#include "mem/window.h"

/* It starts as zeros. */
struct gin {
    struct windows *windows; /* held, since kernels may post after the team is gone */
    struct rma_queues queues;
    struct rma_region signals, buffers;
};

size_t gin_device_bytes(const struct team *team, const struct dev_comm_needs *needs);
/* `memory` is that many zeroed bytes of the GPU's, and `buffers` is the resource window. It sets GIN's fields of
 * `comm`, and needs closing even after a failure. */
ncclResult_t gin_open(struct gin *gin, struct gpu_rank *rank, const struct dev_comm_needs *needs,
                      struct rma_region buffers, char *memory, void *stream, struct ncclDevComm *comm);
/* First sends what kernels have posted. Its pinned memory stays with the rank. */
void gin_close(struct gin *gin);
