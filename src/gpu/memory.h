/* GPU memory that other ranks can map. A mapper's context is the GPU that does the mapping. */
#pragma once

#include "gpu/driver/runtime.h"
#include "mem/allocation.h"
#include "mem/handle.h"

/* Memory that a window may cover, if the GPU has virtual memory. It is in the list of allocations, and not cleared. */
ncclResult_t gpu_memory_alloc(const struct gpu_device *gpu, size_t bytes, void **memory);
/* Takes NULL. */
void gpu_memory_free(void *memory);

/* Its handle is a descriptor. Like the two calls above, it does not need the GPU to be current. */
extern const struct memory_methods gpu_virtual_memory;

/* For where there is no uncached virtual memory, as in HIP before 7.1. Other processes open an allocation by its IPC
 * handle, wherever their driver puts it, and ranks of one process share the allocation itself. Unmapping waits for the
 * whole GPU. */
extern const struct memory_methods gpu_ipc_memory;
/* Allocates memory for flags, which is freed when the last rank of this process unmaps it. */
ncclResult_t gpu_ipc_create(const struct gpu_device *gpu, size_t bytes, struct mapping *mapping,
                            union memory_handle *handle);
