/* The memory behind ncclDevCommCreate: zeroed, the same size on every rank, and mapped for all of its host. */
#pragma once

#include "gpu/gpu.h"

/* NULL if the rank's kernels can map the ranks of its host, or else why not. */
const char *resources_obstacle(const struct engine_rank *handle);
/* Collective. Sets the resource window, the window table, the abort flag and GIN's fields of `comm`. */
ncclResult_t resources_create(struct engine_rank *handle, const struct dev_comm_needs *needs, struct ncclDevComm *comm);
ncclResult_t resources_destroy(struct engine_rank *handle, ncclWindow_t window);
/* With the rank's GPU current, once no kernel can be using them. */
void resources_destroy_all(struct gpu_rank *rank);
