/* Calls of lower layers that are not written yet. */
#pragma once

#include "gpu/gpu.h"

ncclResult_t gpu_suspend(struct gpu_rank *rank);
size_t gpu_suspendable_bytes(const struct gpu_rank *rank);
ncclResult_t tls_set_key(const char *psk);
void team_discard_id(const ncclUniqueId *id);
