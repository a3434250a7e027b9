/* Runs the calls of processes that share a GPU, whose kernels must not spin. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"

struct time_slicing {
    uint64_t rounds; /* eager ones */
    struct {
        reference send, recv;
    } requested[GPU_MAX_RANKS]; /* what this rank's last request to each leader named */
};

/* These enqueue the next collective, or all the transfers, of the rank's share. A root that runs ahead is
 * a collective made of transfers. */
ncclResult_t time_sliced_collective(struct gpu_rank *rank, void *stream);
ncclResult_t time_sliced_transfers(struct gpu_rank *rank, bool of_root, void *stream);
