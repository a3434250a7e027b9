/* The memory behind ncclDevCommCreate: zeroed, the same size on every rank, and mapped for all of them. */
#pragma once

#include "gpu/gpu.h"

/* NULL if the rank's kernels can reach all its peers, or else why not. */
const char *resources_obstacle(const struct engine_rank *handle);
/* Collective. Sets the resource window, the window table and the abort flag of `comm`. */
ncclResult_t resources_create(struct engine_rank *handle, size_t bytes, struct ncclDevComm *comm);
ncclResult_t resources_destroy(struct engine_rank *handle, ncclWindow_t window);
/* With the rank's GPU current, once no kernel can be using them. */
void resources_destroy_all(struct gpu_rank *rank);
