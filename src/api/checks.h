/* The argument checks of collectives, sends and receives. */
#pragma once

#include "core/communicator.h"

/* Turns the application's type and operator into the engines', and fills in the rest of the call. */
ncclResult_t check_call(const struct ncclComm *comm, struct call *call, const char *function);
