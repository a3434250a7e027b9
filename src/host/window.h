/* Windows and one-sided calls on host memory. */
#pragma once

#include "base/engine.h"
#include "host/host.h"
#include "mem/allocation.h"
#include "mem/shared.h"
#include "mem/window.h"

struct window_mapper *host_window_mapper(void);

/* Runs the call now if its stream is NULL, and otherwise queues a copy. */
ncclResult_t host_one_sided(struct engine_rank *handle, const struct one_sided *call);
