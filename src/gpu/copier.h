/* The RMA proxy's copies to and from GPU memory. */
#pragma once

#include "gpu/gpu.h"
#include "rma/rma.h"

/* The process's one copier for that GPU. It holds nothing until it is opened. */
ncclResult_t gpu_copier(const struct gpu_device *gpu, struct rma_copier **copier);
