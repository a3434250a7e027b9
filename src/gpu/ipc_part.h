/* A region's parts where there is no uncached virtual memory, as in HIP before 7.1. Each is an allocation that other
 * processes open by its IPC handle, wherever their driver puts it. Ranks of one process share the allocation itself. */
#pragma once

#include "gpu/driver/runtime.h"

/* The descriptor, which the caller closes, is of a file that says how to open the part.
 * If either call sets *part, it needs closing, even after a failure. */
ncclResult_t ipc_part_create(const struct gpu_device *gpu, size_t bytes, char **part, int *descriptor);
ncclResult_t ipc_part_open(const struct gpu_device *gpu, int descriptor, bool own_process, char **part);
/* Takes NULL. It waits for the whole GPU. */
void ipc_part_close(const struct gpu_device *gpu, char *part);
