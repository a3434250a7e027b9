/* Host memory that processes can share. */
#pragma once

#include "mem/handle.h"

/* It exports what host_memory_alloc has made. Mapping 0 bytes maps the whole allocation. */
extern const struct mapper host_memory, host_memory_read_only;

/* Zeroed whole pages of a memfd, in the list of allocations. */
ncclResult_t host_memory_alloc(size_t bytes, void **memory);
void host_memory_free(void *memory);

/* A set-up collective that gives a host's ranks the same zeroed memory. A page costs nothing until touched, and the
 * caller unmaps it. Unless `descriptor` is NULL, it takes that of the memfd, or -1, and the caller closes it even after
 * a failure. */
ncclResult_t shared_memory_map(struct team *team, const char *name, size_t bytes, void **memory, int *descriptor);
