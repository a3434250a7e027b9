/* Creates and destroys ranks: their devices, communicators and buffers. */
#pragma once

#include "workers.h"

/* Of each of a rank's two buffers. */
size_t ranks_buffer_bytes(void);
void ranks_open_device(struct rank *rank, int gpu_index);
/* `owner` is a thread with its own ranks, or the main thread with all of them. */
/* From now on, a call of this thread's that NCCL_COMM_BLOCKING=0 leaves in progress waits for these ranks. */
void ranks_drive(const struct worker *owner);
void ranks_connect(const struct worker *owner, const ncclUniqueId *id);
void ranks_allocate(const struct worker *owner);
void ranks_close(const struct worker *owner);
