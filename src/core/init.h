/* Takes a communicator from comm_create to its first call. */
#pragma once

#include "core/async_job.h"

struct init_job {
    struct job job;
    ncclUniqueId id;
    ncclComm_t *handle; /* optional: cleared if a blocking init fails */
    bool has_run;
    /* Why this rank has no device. It still meets the others, to tell them. */
    ncclResult_t failure;
    char failure_text[ERROR_TEXT_BYTES];
};

/* Release: the communicator, before a handle that another thread may be polling, to use or to abort it. */
static inline void comm_publish(ncclComm_t *handle, struct ncclComm *comm)
{
    __atomic_store_n(handle, comm, __ATOMIC_RELEASE);
}

/* A job's `run`. The team's rank and size, and the communicator's device, are set by then. */
ncclResult_t init_run(struct job *job);

/* What every way to join by id comes down to. */
ncclResult_t init_rank(ncclComm_t *handle, int nranks, const ncclUniqueId *id, int rank, int ordinal,
                       const ncclConfig_t *config, const char *function);
