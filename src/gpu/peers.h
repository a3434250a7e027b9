/* How each pair of a team's GPU ranks reach each other. Every choice is made from what all of them have reported. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"

enum pair_path { PAIR_DEVICE, PAIR_HOST, PAIR_NETWORK, PAIR_PATHS };

/* What a rank tells the others of its GPU. */
struct gpu_report {
    struct gpu_device gpu;
    uint8_t uuid[16];
    uint64_t nonce;
    size_t granularity;
    int processors, resident_blocks, max_blocks;
    bool can_reserve, can_wait, incoherent, concurrent;
};

struct peers {
    /* The ranks that may be able to map each other, this one among them, in ascending order. */
    int near[GPU_MAX_NEAR], nnear, own_index;
    uint8_t *paths; /* by rank */

    /* The same on all ranks. */
    int most_near;
    int *domains; /* by rank, for the selector: each has faster paths inside it than out of it */
    bool uses[PAIR_PATHS];
    bool direct; /* all ranks are on one host and map each other, so a kernel can use their buffers directly */
};

/* Finds the near ranks. Until peers_map, `direct` says what to expect. */
ncclResult_t peers_open(struct gpu_rank *rank, const struct gpu_report *reports);
/* Collective. Maps the near ranks' homes, and settles each pair's path. */
ncclResult_t peers_map(struct gpu_rank *rank);
void peers_close(struct peers *peers);
