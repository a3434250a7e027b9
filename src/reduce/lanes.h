/* A vector of LANES_BYTES bytes, which the including file defines, seen as lanes of each width. */
#pragma once

#include "reduce/reduction.h"
#include <stdint.h>

#define INLINED static inline __attribute__((always_inline))
#define OUTLINED static __attribute__((noinline, unused))

typedef uint32_t lanes __attribute__((vector_size(LANES_BYTES)));
typedef int32_t lanes_i32 __attribute__((vector_size(LANES_BYTES)));
typedef int16_t lanes_i16 __attribute__((vector_size(LANES_BYTES)));
typedef int8_t lanes_i8 __attribute__((vector_size(LANES_BYTES)));
typedef uint8_t lanes_u8 __attribute__((vector_size(LANES_BYTES)));
typedef int64_t lanes_i64 __attribute__((vector_size(LANES_BYTES)));
typedef uint64_t lanes_u64 __attribute__((vector_size(LANES_BYTES)));
typedef float lanes_f32 __attribute__((vector_size(LANES_BYTES)));
typedef double lanes_f64 __attribute__((vector_size(LANES_BYTES)));

/* A vector's elements while they are being reduced. Narrow floats become float32 and so fill two or four parts, in
 * whatever order is cheapest to undo. Other types fill the first part as they are. */
struct accumulator {
    lanes part[4];
};

INLINED lanes lanes_of(uint32_t value)
{
    return (lanes){0} + value;
}

/* `mask` is the result of comparing vectors, and the three have lanes of one width. */
#define CHOOSE(mask, yes, no) ((lanes)(no) ^ ((lanes)(mask) & ((lanes)(yes) ^ (lanes)(no))))
