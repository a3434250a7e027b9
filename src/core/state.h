/* Asks a communicator how it is, and pauses or retires it. */
#pragma once

#include "core/communicator.h"

/* The caller holds the communicator. All but the first submit an async job. */
ncclResult_t comm_state(struct ncclComm *comm);
ncclResult_t comm_finalize(struct ncclComm *comm);
ncclResult_t comm_revoke_and_drain(struct ncclComm *comm);
ncclResult_t comm_suspend(struct ncclComm *comm);

/* These hold it themselves. Its last holder frees it. */
ncclResult_t comm_destroy(struct ncclComm *comm);
ncclResult_t comm_abort(struct ncclComm *comm);
