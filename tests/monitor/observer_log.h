/* What observer.c has seen. It exports this as `observer_log`. */
#pragma once

#include <stdint.h>

struct observer_log {
    char text[512];
    int open, groups, kernels; /* `open` counts the events and ranges that have started and not stopped */
    uint64_t first_kernel_ns;
};
