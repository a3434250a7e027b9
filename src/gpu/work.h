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

/* These take the next collective, or all the transfers, from the rank's share. Transfers go in `launch` if it is not
 * NULL and they fit. `events` is how often the work can have to wait for a peer. */
ncclResult_t work_for_collective(struct gpu_rank *rank, struct work *work);
ncclResult_t work_for_transfers(struct gpu_rank *rank, struct work *work, struct launch *launch,
                                struct uploader *uploader, size_t *events);
enum kernel_id kernel_for(const struct work *work);
ncclResult_t launch_work(struct gpu_rank *rank, enum kernel_id id, const struct launch *launch, int blocks,
                         void *stream);
