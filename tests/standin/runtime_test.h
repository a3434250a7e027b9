/* The arguments of the kernels in runtime_test_kernels.c. */
#pragma once

#include <stdint.h>

/* Adds the sum of the words, and one for each block that holds a 7, to *total. */
struct sum_arguments {
    const uint32_t *words;
    uint64_t *total;
};

/* Passes a count back and forth with another kernel. */
struct rally_arguments {
    uint32_t *ball;
    uint32_t side, strokes;
};
