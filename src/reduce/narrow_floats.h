/* Conversions between float32 and the narrower floats, in integer arithmetic. A target that has instructions for a
 * type defines NATIVE_FLOAT16 or NATIVE_BFLOAT16, and the functions that it replaces, before it includes this. */
#pragma once

#include "reduce/lanes.h"

enum { FLOAT32_MAGNITUDE = 0x7fffffff, FLOAT32_INFINITY = 0x7f800000, FLOAT32_MANTISSA_BITS = 23, FLOAT32_BIAS = 127 };

struct float_format {
    uint32_t bits, mantissa_bits, bias;
    /* These four are encodings. */
    uint32_t largest;  /* finite value */
    uint32_t infinity; /* 0 if there is none */
    uint32_t overflow; /* what a value too large becomes */
    uint32_t nan;      /* the canonical one */
};

INLINED struct float_format float16_format(void)
{
    return (struct float_format){.bits = 16,
                                 .mantissa_bits = 10,
                                 .bias = 15,
                                 .largest = 0x7bff,
                                 .infinity = 0x7c00,
                                 .overflow = 0x7c00,
                                 .nan = 0x7fff};
}

INLINED struct float_format float8_format(enum element type)
{
    bool e4m3 = type == ELEMENT_E4M3 || type == ELEMENT_E4M3_FNUZ, fnuz = type >= ELEMENT_E4M3_FNUZ;
    uint32_t largest = fnuz ? 0x7f : e4m3 ? 0x7e : 0x7b;
    return (struct float_format){.bits = 8,
                                 .mantissa_bits = e4m3 ? 3 : 2,
                                 .bias = (e4m3 ? 7 : 15) + fnuz,
                                 .largest = largest,
                                 .infinity = type == ELEMENT_E5M2 ? 0x7c : 0,
                                 .overflow = largest,
                                 .nan = fnuz ? 0x80 : 0x7f};
}

INLINED lanes_i32 float32_is_nan(lanes value)
{
    return (lanes_f32)value != (lanes_f32)value; // NOLINT(misc-redundant-expression)
}

INLINED lanes float32_canonical(lanes value)
{
    return CHOOSE(float32_is_nan(value), lanes_of(FLOAT32_MAGNITUDE), value);
}

/* A target defines this if it can look for NaNs in less time than it takes to replace them. */
#ifndef MAY_HOLD_NAN
#define MAY_HOLD_NAN(first, second) ((void)(first), (void)(second), true)
#endif

/* For both 16-bit types, whose conversion of `acc` to `packed` may have given any NaN. */
INLINED lanes halves_canonical(struct accumulator acc, lanes packed, int16_t infinity)
{
    if (!MAY_HOLD_NAN(acc.part[0], acc.part[1]))
        return packed;
    return CHOOSE((lanes_i16)(packed & 0x7fff7fff) > infinity, lanes_of(0x7fff7fff), packed);
}

/* Widens the element in the low bits of each lane. */
INLINED lanes float_decode(struct float_format format, lanes word)
{
    uint32_t sign = 1U << (format.bits - 1), exponent_one = 1U << FLOAT32_MANTISSA_BITS;
    lanes smallest_normal = lanes_of((FLOAT32_BIAS + 1 - format.bias) * exponent_one);
    lanes_i32 magnitude = (lanes_i32)(word & (sign - 1));

    /* A subnormal is read as if it had the implicit one, which is then taken away. */
    lanes raised = ((lanes)magnitude << (FLOAT32_MANTISSA_BITS - format.mantissa_bits)) + smallest_normal;
    lanes_f32 subnormal = (lanes_f32)raised - (lanes_f32)smallest_normal;
    lanes value = CHOOSE(magnitude < (1 << format.mantissa_bits), subnormal, raised - exponent_one);

    lanes special = CHOOSE(magnitude == (int)format.infinity, lanes_of(FLOAT32_INFINITY), lanes_of(FLOAT32_MAGNITUDE));
    value = CHOOSE(magnitude > (int)format.largest, special, value);
    value = CHOOSE((word & (2 * sign - 1)) == format.nan, lanes_of(FLOAT32_MAGNITUDE), value);
    return value | (word & sign) << (32 - format.bits);
}

/* The top bits of each lane, rounded to even. */
INLINED lanes round_off_bits(lanes value, uint32_t bits)
{
    return (value + ((1U << (bits - 1)) - 1) + (value >> bits & 1)) >> bits;
}

INLINED lanes float_encode(struct float_format format, lanes value)
{
    uint32_t sign = 1U << (format.bits - 1), dropped = FLOAT32_MANTISSA_BITS - format.mantissa_bits;
    uint32_t exponent_one = 1U << FLOAT32_MANTISSA_BITS, rebias = (FLOAT32_BIAS - format.bias) * exponent_one;
    lanes magnitude = value & FLOAT32_MAGNITUDE;

    /* Adding a number whose last place is the smallest subnormal rounds to a multiple of that. */
    lanes rounder = lanes_of(rebias + (dropped + 1) * exponent_one);
    lanes subnormal = (lanes)((lanes_f32)magnitude + (lanes_f32)rounder) - rounder;
    lanes normal = round_off_bits(magnitude - rebias, dropped);
    lanes word = CHOOSE((lanes_i32)magnitude < (int)(rebias + exponent_one), subnormal, normal);
    word = CHOOSE((lanes_i32)word > (int)format.largest, lanes_of(format.overflow), word);

    /* Where -0 would spell NaN, zero has no sign. */
    lanes with_sign = word | (value >> (32 - format.bits) & sign);
    word = CHOOSE(with_sign == format.nan, word, with_sign);
    return CHOOSE(float32_is_nan(value), lanes_of(format.nan), word);
}

#ifndef NATIVE_FLOAT16
INLINED struct accumulator float16_widen(lanes packed)
{
    struct float_format format = float16_format();
    return (struct accumulator){{float_decode(format, packed), float_decode(format, packed >> 16)}};
}

INLINED lanes float16_narrow(lanes first, lanes second)
{
    struct float_format format = float16_format();
    return float_encode(format, first) | float_encode(format, second) << 16;
}
#endif

INLINED struct accumulator bfloat16_widen(lanes packed)
{
    return (struct accumulator){{packed << 16, packed & 0xffff0000}};
}

#ifndef NATIVE_BFLOAT16
/* Leaves the result in the top half of each lane. A NaN that a CPU makes from bfloat16 operands has a lower half of
 * zero, so it stays a NaN. */
INLINED lanes bfloat16_round(lanes value)
{
    return value + 0x7fff + (value >> 16 & 1);
}

INLINED lanes bfloat16_narrow(lanes first, lanes second)
{
    return bfloat16_round(first) >> 16 | (bfloat16_round(second) & 0xffff0000);
}
#endif

INLINED struct accumulator float8_widen(enum element type, lanes packed)
{
    struct float_format format = float8_format(type);
    return (struct accumulator){{float_decode(format, packed), float_decode(format, packed >> 8),
                                 float_decode(format, packed >> 16), float_decode(format, packed >> 24)}};
}

INLINED lanes float8_narrow(enum element type, struct accumulator acc)
{
    struct float_format format = float8_format(type);
    return float_encode(format, acc.part[0]) | float_encode(format, acc.part[1]) << 8 |
           float_encode(format, acc.part[2]) << 16 | float_encode(format, acc.part[3]) << 24;
}
