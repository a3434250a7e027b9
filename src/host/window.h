/* Shareable host memory, and windows and one-sided calls on it. */
#pragma once

#include "base/engine.h"
#include "host/host.h"
#include "mem/allocation.h"
#include "mem/signals.h"
#include "mem/window.h"

/* Zeroed whole pages of a memfd, in the list of allocations. */
ncclResult_t host_memory_alloc(size_t bytes, void **memory);
void host_memory_free(void *memory);

struct window_mapper *host_window_mapper(void);

/* Runs the call now if its stream is NULL, and otherwise queues a copy. */
ncclResult_t host_one_sided(struct engine_rank *handle, const struct one_sided *call);
