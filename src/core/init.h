/* Takes a communicator from comm_create to its first call. */
#pragma once

#include "core/communicator.h"

/* Where this thread's new communicators and memory go: DEVICE_AUTO leaves it to the settings. */
extern _Thread_local enum device_kind chosen_device_kind;
/* `ordinal` may be CURRENT_DEVICE. */
ncclResult_t device_choose(const struct settings *settings, int ordinal, struct gpu_device *device);

/* What every way to join by id comes down to. */
ncclResult_t init_rank(ncclComm_t *handle, int nranks, const ncclUniqueId *id, int rank, int ordinal,
                       const struct config *config);
/* Starts to build a communicator that has its device, on another thread, whether or not a group is open. */
ncclResult_t init_start(struct ncclComm *comm, const ncclUniqueId *id);
