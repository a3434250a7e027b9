/* The arithmetic of a compressed block, a vector at a time. CPUs and GPUs compile this same text. A caller that knows a
 * block to be `ordinary`, with no infinity, NaN or value near overflow, gets shorter code for the same bits. */
#pragma once

#include "reduce/narrow_floats.h"

enum { LARGEST_CODE = 126, INFINITY_CODE = 127, NAN_CODE = -128, CODE_FRACTION_BITS = 6 };

INLINED lanes_f32 power_of_two(int biased_exponent)
{
    return (lanes_f32)lanes_of((uint32_t)biased_exponent << FLOAT32_MANTISSA_BITS);
}

/* Of a float32's bits, as an integer of the same order. It is 0 for an infinity or a NaN. */
INLINED int32_t finite_magnitude(int32_t bits)
{
    int32_t magnitude = bits & FLOAT32_MAGNITUDE;
    return magnitude & -(magnitude < FLOAT32_INFINITY);
}

/* The magnitude from which a value of the type would round to more than LARGEST_CODE at the greatest scale. */
INLINED int32_t ordinary_limit(enum element type)
{
    int top = FLOAT32_BIAS + (type == ELEMENT_FLOAT16 ? (int)float16_format().bias : FLOAT32_BIAS);
    return ((top + 1) << FLOAT32_MANTISSA_BITS) - (3 << (FLOAT32_MANTISSA_BITS - 7));
}

/* The least at which the largest finite magnitude rounds to LARGEST_CODE or less, unless that could overflow. */
INLINED int scale_exponent(enum element type, int32_t largest)
{
    largest = largest < ordinary_limit(type) ? largest : ordinary_limit(type) - 1;
    int exponent = ((largest + (3 << (FLOAT32_MANTISSA_BITS - 7))) >> FLOAT32_MANTISSA_BITS) - CODE_FRACTION_BITS;
    return exponent > 1 ? exponent : 1;
}

/* Each lane's code is its low byte. */
INLINED lanes encode_lanes(lanes_f32 values, int exponent, bool ordinary)
{
    /* Adding it leaves a whole number, rounded to even, in the low bits. */
    const lanes_f32 rounder = (lanes_f32){0} + 0x1.8p23F, inverse = power_of_two(2 * FLOAT32_BIAS - exponent);
    if (ordinary)
        return (lanes)(values * inverse + rounder);
    lanes_i32 sign = (lanes_i32)values >> 31, magnitude = (lanes_i32)values & FLOAT32_MAGNITUDE;
    lanes_i32 code = (lanes_i32)((lanes_f32)magnitude * inverse + rounder) - (lanes_i32)rounder;
    code = (lanes_i32)CHOOSE(code > LARGEST_CODE, lanes_of(LARGEST_CODE), code) - (magnitude == FLOAT32_INFINITY);
    return CHOOSE(magnitude > FLOAT32_INFINITY, lanes_of(NAN_CODE), (code ^ sign) - sign);
}

INLINED lanes_f32 decode_lanes(lanes_i32 code, int exponent, bool ordinary)
{
    lanes value = (lanes)(__builtin_convertvector(code, lanes_f32) * power_of_two(exponent));
    if (ordinary)
        return (lanes_f32)value;
    lanes infinity = (value & ~(uint32_t)FLOAT32_MAGNITUDE) | FLOAT32_INFINITY;
    value = CHOOSE((code == INFINITY_CODE) | (code == -INFINITY_CODE), infinity, value);
    return (lanes_f32)CHOOSE(code == NAN_CODE, lanes_of(FLOAT32_MAGNITUDE), value);
}
