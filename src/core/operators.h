/* Reduction operators made at run time. */
#pragma once

#include "core/communicator.h"

/* Replaces a call's operator with a sum and a copy of its premultiplier. */
ncclResult_t operator_apply(const struct ncclComm *comm, struct call *call, const char *function);
void operators_forget(const struct ncclComm *comm);
