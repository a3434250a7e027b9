/* Collectives that follow the selector's plan through FIFOs. A plan is compiled when a call first needs it. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/work.h"

struct programs;

/* After peers_map. *programs stays NULL if no call of the rank will need one. */
ncclResult_t programs_open(struct gpu_rank *rank, struct programs **programs);
/* Takes NULL. */
void programs_close(struct programs *programs);

/* Otherwise the ranks use each other's buffers directly. */
bool runs_as_program(const struct gpu_rank *rank, enum call_kind kind);
/* Completes a work descriptor that already describes the call. A short program goes in `room`, unless that is NULL. */
ncclResult_t program_describe(struct gpu_rank *rank, const struct call *call, struct work *work, struct p2p_work *room);
