/* Where the slots of a rank's FIFOs to other hosts lie: in its GPU's memory if the adapter can use that, which is
 * GPUDirect RDMA, and otherwise in pinned memory. Their flags are always pinned, for the proxy to reach. */
#pragma once

#include "gpu/gpu.h"
#include "transport/link.h"

/* It starts as zeros. */
struct net_memory {
    bool uses_gpudirect; /* some rank of the team does, so no link between hosts may touch a slot */
    bool on_gpu[2];      /* this rank's, by whether it sends */
    size_t gpu_bytes;
    struct net_slots *slots;
};

/* Collective, with the GPU current. */
ncclResult_t net_memory_open(struct gpu_rank *rank);
/* NULL if the slots are to be pinned. */
struct link_memory *net_memory_on_gpu(struct gpu_rank *rank, bool sends, size_t bytes);
ncclResult_t net_memory_pinned(struct gpu_rank *rank, char *start, size_t bytes, struct link_memory **memory);
/* After the proxy has stopped, and before the rank leaves its team. */
void net_memory_stop(struct gpu_rank *rank);
bool net_memory_is_lent(const struct net_memory *net);
/* With the GPU current, once none is lent, and before pinned_close. It waits for the whole GPU. */
void net_memory_close(struct gpu_rank *rank);
