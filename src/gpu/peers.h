/* How each pair of a team's GPU ranks reach each other. Every choice is made from what all of them have reported. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"
#include "plan/predict.h"
#include "topo/pci.h"

enum pair_path { PAIR_DEVICE, PAIR_HOST, PAIR_NETWORK, PAIR_PATHS };

/* What a rank tells the others of its GPU. */
struct gpu_report {
    struct gpu_device gpu;
    uint8_t uuid[16];
    pci_address address;
    uint64_t clique; /* 0 unless NVLink may join it to other hosts */
    uint64_t nonce;
    size_t granularity;
    int processors, resident_blocks, max_blocks;
    bool can_reserve, can_wait, incoherent, concurrent;
};

struct peers {
    /* The ranks that may be able to map each other, this one among them, in ascending order. */
    int near[GPU_MAX_NEAR], nnear, own_index;
    uint32_t *hdps[GPU_MAX_NEAR]; /* of the near ranks whose HDP this rank flushes */
    uint8_t *paths;               /* by rank */
    struct pair_survey *survey;

    /* The same on all ranks. */
    int most_near;
    struct machine_shape shape;
    bool uses[PAIR_PATHS];
    bool direct; /* all ranks are on one host and map each other, so a kernel can use their buffers directly */
};

/* Fills in where the GPU is. The rest of the report comes first. */
void peers_describe(const struct gpu_rank *rank, struct gpu_report *report);
/* Collective. Finds the near ranks. Until peers_map, `direct` says what to expect. */
ncclResult_t peers_open(struct gpu_rank *rank, const struct gpu_report *reports);
/* Collective. Opens the home in a way that the near ranks can map. */
ncclResult_t peers_open_home(struct gpu_rank *rank);
/* Collective. Maps the near ranks' homes, and settles each pair's path. */
ncclResult_t peers_map(struct gpu_rank *rank);
void peers_close(struct peers *peers);
