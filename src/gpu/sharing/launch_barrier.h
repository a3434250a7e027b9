/* Keeps in step the threads whose ranks spin on one GPU. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"

/* How far a rank's thread has got in launching eager calls. */
struct launch_counts {
    _Alignas(CACHE_LINE) _Atomic uint64_t reached; /* the collective that it is about to launch, or the last */
    _Atomic uint64_t collectives;
    void *_Atomic stream;
    _Atomic uint64_t sent[GPU_MAX_RANKS], received[GPU_MAX_RANKS];
};

struct launch_barrier {
    uint32_t neighbours;   /* a bit for each other rank that spins on this GPU in this process */
    uint64_t shortened_by; /* how much of its limit the wait has lost */
    /* The receives that each neighbour must have launched. The last sends need none if they fit their FIFO. */
    uint64_t needed[GPU_MAX_RANKS];
};

void launch_barrier_check_queues(const struct gpu_rank *rank);
/* These go in order, the first two before a share's launches. Each is called for all ranks of a team before
 * the next. launch_barrier_gather says whether a neighbour that is not in `batch` uses the share's stream. */
void launch_barrier_arrive(struct gpu_rank *rank);
bool launch_barrier_gather(struct gpu_rank *rank, uint32_t batch);
void launch_barrier_count(struct gpu_rank *rank);
void launch_barrier_leave(struct gpu_rank *rank);
