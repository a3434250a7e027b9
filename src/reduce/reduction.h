/* What a reduction computes. Every vector width, and the GPU kernels, give the same bits:
 * - Sources are reduced from first to last. Types narrower than float32 accumulate in float32 and round once, to even.
 * - Integers wrap. fp8 saturates, infinities included. In min and max a NaN loses to a number, and -0 is below +0.
 * - Every NaN result is the type's one canonical NaN: all bits but the sign, or in an FNUZ type only the sign.
 * On a CPU this assumes the default floating-point mode: round to nearest, and keep subnormals. */
#pragma once

#include "base/element.h"

struct reduction {
    enum element type;
    enum reduce_op op;
    int divisor;  /* OP_AVG divides the sum by this, integers towards zero */
    int headroom; /* a float OP_AVG whose sources were already divided by 2 to this power */
};

/* Compressed, a block of floats is a signed byte for each, and then the float32 exponent of the power of two that
 * multiplies them. Three codes stand for the infinities and NaN. Every value that it can hold is exact in the element's
 * type, and compresses again without loss. */
enum { COMPRESSED_BLOCK = 32 };
