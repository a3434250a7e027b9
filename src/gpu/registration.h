/* Allocations that a GPU rank has registered on its own. It announces them in shared memory, each peer puts them in its
 * registration cache when it next enqueues a call, and once all have, the rank names them as it does a window. */
#pragma once

#include "bootstrap/team.h"

struct gpu_rank;

/* A set-up collective. */
ncclResult_t registrations_open(struct gpu_rank *rank);
/* After the rank's calls have ended, and before it leaves its team. */
void registrations_retract(struct gpu_rank *rank);
/* When no stream or graph can use the rank any more. */
void registrations_close(struct gpu_rank *rank);

/* Catches up with peers' registrations, before a call is enqueued. Cheap if there is no news. */
void registrations_update(struct gpu_rank *rank);
/* The slot of the kernel's view that holds a range, and the range's offset in it; or -1. */
int registrations_find(const struct gpu_rank *rank, const void *address, size_t bytes, size_t *offset);

/* *handle is NULL if the memory gains nothing by it. */
ncclResult_t gpu_register(struct gpu_rank *rank, void *buffer, size_t bytes, void **handle);
/* False if the handle is no registration. Never waits. */
bool gpu_deregister(struct gpu_rank *rank, void *handle);
