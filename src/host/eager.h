/* Short calls within a host, which take less time than setting up a group's queues would. */
#pragma once

#include "base/engine.h"

/* Runs the sends that need not wait, and then a last call if only one is left. It moves the calls that it has done to
 * the front, and returns their number. It leaves a failure for the queues to report. */
size_t eager_run(struct call *calls, size_t ncalls);
/* Runs one send if it need not wait. */
bool eager_send(const struct call *call);
/* The engine's `probe`. */
ncclResult_t eager_probe(struct engine_rank *rank, int peer, uint64_t timeout_ns);
