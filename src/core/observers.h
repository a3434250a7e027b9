/* Tells traces, vendors' profilers and profiler plug-ins of a rank's calls, and times the calls for them. */
#pragma once

#include "base/call.h"
#include "base/error.h"

struct ncclComm;

/* Sets the communicator's `observers`, and LOG_OBSERVED, if there are any. */
ncclResult_t observers_open(struct ncclComm *comm);
/* After the engine has drained. */
void observers_close(struct ncclComm *comm);

/* Right after the call is recorded. */
void observers_see(struct ncclComm *comm, const struct call *call);
/* Stands in for the engine's submit, for calls that have all been seen. */
ncclResult_t observers_submit(struct ncclComm *const *comms, struct call *calls, size_t ncalls);
