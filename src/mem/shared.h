/* Memory that all the ranks of a host share. */
#pragma once

#include "bootstrap/team.h"

/* A set-up collective. The memory is zeroed, a page costs nothing until touched, and the caller unmaps it.
 * Unless `descriptor` is NULL, it takes that of the memfd, or -1, and the caller closes it even after a failure. */
ncclResult_t shared_memory_map(struct team *team, const char *name, size_t bytes, void **memory, int *descriptor);
