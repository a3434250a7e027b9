/* Reduction operators made at run time. */
#pragma once

#include "core/communicator.h"

ncclResult_t operator_create(const struct ncclComm *comm, enum element type, struct premultiplier factor,
                             ncclRedOp_t *op);
/* False if it is not an operator of the communicator. */
bool operator_destroy(const struct ncclComm *comm, ncclRedOp_t op);
/* Replaces a call's operator with a sum and a copy of its premultiplier. */
ncclResult_t operator_apply(const struct ncclComm *comm, struct call *call, const char *function);
void operators_forget(const struct ncclComm *comm);
