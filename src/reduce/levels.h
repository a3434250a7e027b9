/* The same loops, compiled for each set of vector instructions. */
#pragma once

#include "reduce/reduce.h"

extern const struct reduce_kernels reduce_portable, reduce_avx2, reduce_avx512, reduce_neon;

/* The element of a float type, up to float32, that is nearest to a float32, in the low bytes. */
uint64_t element_from_float(enum element type, float value);
