/* Runs calls on GPU streams. */
#pragma once

#include "base/engine.h"
#include "bootstrap/team.h"

struct gpu_rank;

/* Runs on the application's thread, whose current device it reads and leaves alone. DEVICE_AUTO gives DEVICE_HOST if
 * there is no driver or no GPU; a vendor asked for by name is then an error. */
ncclResult_t gpu_find_device(enum device_kind wanted, int ordinal, struct gpu_device *device);

/* Collective, on any thread. Host ranks of the same team call host_open(proxied) at this point.
 * `max_blocks` is the user's cap on a kernel's thread blocks, or 0. */
ncclResult_t gpu_open(struct team *team, const struct gpu_device *device, int max_blocks, struct gpu_rank **rank);
/* Waits for the rank's enqueued calls; they end promptly if the team has failed. */
ncclResult_t gpu_drain(struct gpu_rank *rank);
/* Whether work that no recorder shows may be running: graphs, or kernels of the device API. */
bool gpu_may_run_unseen(const struct gpu_rank *rank);
/* After gpu_drain. Waits for neither peers nor graphs: what they still need is freed later. */
void gpu_close(struct gpu_rank *rank);

/* Enqueues a group's recorded calls, of any number of ranks, on their streams. It may reorder the array. */
ncclResult_t gpu_submit(struct call *calls, size_t ncalls);
/* Turns a fault that a kernel has reported into the team's failure. Cheap, thread-safe, and makes no driver call. */
void gpu_poll(struct gpu_rank *rank);

/* On all ranks, after gpu_drain: frees the staging that has grown and that no graph uses. It grows again on demand. */
ncclResult_t gpu_suspend(struct engine_rank *handle);
/* The GPU memory that the rank holds now, and how much of it gpu_suspend would free. */
void gpu_memory_stats(const struct engine_rank *handle, size_t *total, size_t *suspendable);
