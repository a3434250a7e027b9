/* Allocations that a GPU rank has registered on its own. It posts them in shared memory, each peer maps them when it
 * next enqueues a call, and once all have, the rank names them to its peers as it does a window. */
#pragma once

#include "bootstrap/team.h"

struct gpu_rank;

ncclResult_t loans_open(struct gpu_rank *rank);
/* After the rank's calls have ended, and before it leaves its team. */
void loans_retract(struct gpu_rank *rank);
/* When no stream or graph can use the rank any more. */
void loans_close(struct gpu_rank *rank);

/* Catches up with peers' registrations, before a call is enqueued. Cheap if there is no news. */
void loans_update(struct gpu_rank *rank);
/* The slot of the kernel's view that holds a range, and the range's offset in it; or -1. */
int loans_find(const struct gpu_rank *rank, const void *address, size_t bytes, size_t *offset);

/* *handle is NULL if the memory gains nothing by it. */
ncclResult_t gpu_register(struct gpu_rank *rank, void *buffer, size_t bytes, void **handle);
/* False if the handle is no registration. Never waits. */
bool gpu_deregister(struct gpu_rank *rank, void *handle);
