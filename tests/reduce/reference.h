/* The arithmetic of reduce/reduction.h, one element at a time, sharing no code with it. */
#pragma once

#include "reduce/reduction.h"
#include <stdint.h>

/* The value of a float type's bits. */
double reference_value(enum element type, uint64_t bits);
/* The bits of the float nearest to a value. */
uint64_t reference_nearest(enum element type, double value);
uint64_t reference_reduce(struct reduction how, const uint64_t *elements, int count);
