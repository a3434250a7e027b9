/* Windows and one-sided calls on GPU memory. None of these needs the GPU to be current. */
#pragma once

#include "gpu/memory.h"
#include "mem/window.h"

/* *mapper is NULL if the GPU, or a setting, rules windows out. *engine is read when a window is registered. */
ncclResult_t gpu_window_mapper(const struct gpu_device *gpu, const struct settings *settings,
                               struct gpu_rank *const *engine, struct window_mapper **mapper);
/* The device's list of the team's windows, laid out as NCCL's ncclDevCommWindowTable. NULL if it can have none. */
void *gpu_window_table(const struct team *team);

/* Enqueues the call on its stream. A rank's first opens its signals. */
struct gpu_signals;
ncclResult_t gpu_one_sided(struct engine_rank *handle, const struct one_sided *call);
/* Waits for the enqueued calls, unless the team fails. Both take NULL. */
void gpu_signals_drain(const struct team *team, const struct gpu_signals *signals);
/* Waits for neither streams nor graphs. */
void gpu_signals_close(struct gpu_signals *signals);
