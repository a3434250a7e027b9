/* Turns calls into the kernels' work descriptors, and launches them. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"

struct uploader {
    struct gpu_rank *rank;
    void *stream;
    unsigned nruns, nwords;
    struct upload upload;
};
void uploader_start(struct uploader *uploader, struct gpu_rank *rank, void *stream);
ncclResult_t uploader_add(struct uploader *uploader, void *to, const void *from, size_t bytes);
ncclResult_t uploader_flush(struct uploader *uploader);

/* How a collective runs: by a barrier, as a program, or as the sends of a root that runs ahead. */
enum task task_for(const struct gpu_rank *rank, const struct call *call);
/* Whether a TASK_COLLECTIVE with this call_bytes() takes the LL protocol. */
bool suits_ll(const struct gpu_rank *rank, size_t bytes);

/* Where a work descriptor of sends and receives goes. */
struct p2p_list {
    struct work *work;
    struct p2p_work *inline_transfers; /* takes them if it is not NULL and they fit; else the uploader does */
    struct uploader *uploader;
    size_t waits; /* counts how often the kernel can have to wait for a peer */
};

/* The first two take the next collective of the rank's share, as task_for says, and the last all its transfers. */
ncclResult_t work_for_collective(struct gpu_rank *rank, struct work *work, struct p2p_work *room);
ncclResult_t work_for_root_ahead(struct gpu_rank *rank, struct p2p_list *list);
ncclResult_t work_for_transfers(struct gpu_rank *rank, struct p2p_list *list);
enum kernel_id kernel_for(const struct work *work);
/* A kernel of direct collectives takes only the start of the launch. */
ncclResult_t launch_work(struct gpu_rank *rank, enum kernel_id id, const struct p2p_launch *launch, int blocks,
                         void *stream);
