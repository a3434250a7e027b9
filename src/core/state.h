/* Asks a communicator how it is, and pauses or retires it. */
#pragma once

#include "core/communicator.h"

/* What ncclCommGetAsyncError gives. The caller holds the communicator. */
ncclResult_t comm_state(struct ncclComm *comm);

/* The `run` of an async job. Revoking starts with comm_revoke, which does not wait. */
ncclResult_t comm_run_finalize(struct async_job *job);
void comm_start_revoke(struct async_job *job);
ncclResult_t comm_run_revoke(struct async_job *job);
ncclResult_t comm_run_suspend(struct async_job *job);

/* These hold it themselves. Its last holder frees it. */
ncclResult_t comm_destroy(struct ncclComm *comm);
ncclResult_t comm_abort(struct ncclComm *comm);
