/* Ranges in the timelines of the vendors' profilers: NVTX for NVIDIA's, and ROCTx for AMD's. */
#pragma once

#include <stdbool.h>

/* Whether such a profiler has started this process. The other two need that. */
bool ranges_are_wanted(void);
void range_push(const char *name);
void range_pop(void);
