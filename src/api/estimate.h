/* What the cost model expects of calls. */
#pragma once

#include "core/communicator.h"

/* Adds a checked call's predicted time. */
ncclResult_t estimate_add(const struct ncclComm *comm, const struct call *call, double *microseconds);
