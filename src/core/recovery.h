/* Makes a communicator of whichever ranks survive. bootstrap/agreement.h has the protocol. */
#pragma once

#include "core/communicator.h"

/* Submits an async job of the parent, which the caller holds. `old_ranks` may be NULL. */
ncclResult_t comm_recover(ncclComm_t parent, const struct config *config, ncclComm_t *child, int *old_ranks);
