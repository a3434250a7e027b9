/* The arithmetic of a reduction, on one vector of elements. CPUs and GPUs compile this same text, which needs no C
 * library. A caller that passes a constant shape or operator gets code for that case alone. */
#pragma once

#include "reduce/narrow_floats.h"

/* Types of one shape share their code. */
enum shape {
    SHAPE_INT8,
    SHAPE_INT32,
    SHAPE_INT64,
    SHAPE_FLOAT64,
    SHAPE_FLOAT32,
    SHAPE_FLOAT16,
    SHAPE_BFLOAT16,
    SHAPE_FLOAT8,
    SHAPES
};

INLINED enum shape shape_of(enum element type)
{
    /* A hexadecimal digit for each type, the first type last. */
    return (enum shape)(0x77776345221100ULL >> (4 * type) & 7);
}

INLINED bool integer_is_signed(enum element type)
{
    return type % 2 == 0;
}

/* The sign bit of each integer in 8 bytes. */
INLINED uint64_t sign_bits(enum shape shape)
{
    return shape == SHAPE_INT8 ? 0x8080808080808080 : shape == SHAPE_INT32 ? 0x8000000080000000 : 0x8000000000000000;
}

/* 8 bytes filled with the element in the low bytes of `bits`. */
INLINED uint64_t element_repeated(enum element type, uint64_t bits)
{
    unsigned width = 8 * element_bytes(type);
    for (bits &= ~0ULL >> (64 - width); width < 64; width *= 2)
        bits |= bits << width;
    return bits;
}

#define BY_WIDTH(shape, type8, type32, type64, a, operator, b)           \
    ((shape) == SHAPE_INT8    ? (lanes)((type8)(a) operator(type8)(b))   \
     : (shape) == SHAPE_INT32 ? (lanes)((type32)(a) operator(type32)(b)) \
                              : (lanes)((type64)(a) operator(type64)(b)))

INLINED lanes integer_apply(enum shape shape, struct reduction how, lanes a, lanes b)
{
    if (how.op == OP_SUM || how.op == OP_AVG)
        return BY_WIDTH(shape, lanes_u8, lanes, lanes_u64, a, +, b);
    if (how.op == OP_PROD)
        return BY_WIDTH(shape, lanes_u8, lanes, lanes_u64, a, *, b);
    if (how.op >= OP_AND)
        return how.op == OP_AND ? a & b : how.op == OP_OR ? a | b : a ^ b;

    /* Flipping the sign bit turns unsigned order into signed order, and flipping every bit reverses it. */
    uint64_t flip = (integer_is_signed(how.type) ? 0 : sign_bits(shape)) ^ (how.op == OP_MAX ? 0 : ~0ULL);
    lanes a_wins = BY_WIDTH(shape, lanes_i8, lanes_i32, lanes_i64, (lanes_u64)a ^ flip, >, (lanes_u64)b ^ flip);
    return CHOOSE(a_wins, a, b);
}

OUTLINED uint64_t integers_divide(enum element type, uint64_t packed, uint32_t divisor)
{
    unsigned width = 8 * element_bytes(type);
    uint64_t mask = ~0ULL >> (64 - width), quotients = 0;
    for (unsigned shift = 0; shift < 64; shift += width) {
        uint64_t value = packed >> shift & mask;
        bool negative = integer_is_signed(type) && value > mask / 2;
        uint64_t quotient = (negative ? -value & mask : value) / divisor;
        quotients |= (negative ? -quotient & mask : quotient) << shift;
    }
    return quotients;
}

/* Equal numbers differ at most in the sign of zero, which AND clears for max and OR sets for min. */
#define DEFINE_FLOAT_APPLY(name, floats)                                             \
    INLINED lanes name(enum reduce_op op, lanes first, lanes second)                 \
    {                                                                                \
        floats a = (floats)first, b = (floats)second;                                \
        if (op == OP_SUM || op == OP_AVG)                                            \
            return (lanes)(a + b);                                                   \
        if (op == OP_PROD)                                                           \
            return (lanes)(a * b);                                                   \
        lanes best = CHOOSE(op == OP_MAX ? a > b : a < b, a, b);                     \
        best = CHOOSE(a == b, op == OP_MAX ? first & second : first | second, best); \
        return CHOOSE(b == b, best, a);                                              \
    }
DEFINE_FLOAT_APPLY(float32_apply, lanes_f32) // NOLINT(misc-redundant-expression)
DEFINE_FLOAT_APPLY(float64_apply, lanes_f64) // NOLINT(misc-redundant-expression)

INLINED struct accumulator acc_widen(enum shape shape, enum element type, lanes packed)
{
    if (shape == SHAPE_FLOAT16)
        return float16_widen(packed);
    if (shape == SHAPE_BFLOAT16)
        return bfloat16_widen(packed);
    if (shape == SHAPE_FLOAT8)
        return float8_widen(type, packed);
    return (struct accumulator){{packed}};
}

INLINED struct accumulator acc_apply(enum shape shape, struct reduction how, struct accumulator acc,
                                     struct accumulator next)
{
    if (shape <= SHAPE_INT64) {
        acc.part[0] = integer_apply(shape, how, acc.part[0], next.part[0]);
    } else if (shape == SHAPE_FLOAT64) {
        acc.part[0] = float64_apply(how.op, acc.part[0], next.part[0]);
    } else {
        acc.part[0] = float32_apply(how.op, acc.part[0], next.part[0]);
        if (shape > SHAPE_FLOAT32)
            acc.part[1] = float32_apply(how.op, acc.part[1], next.part[1]);
        if (shape == SHAPE_FLOAT8) {
            acc.part[2] = float32_apply(how.op, acc.part[2], next.part[2]);
            acc.part[3] = float32_apply(how.op, acc.part[3], next.part[3]);
        }
    }
    return acc;
}

/* divisor / 2^headroom */
INLINED double float_divisor(struct reduction how)
{
    return how.divisor * ((lanes_f64)(lanes_u64){(1023ULL - how.headroom) << 52})[0];
}

INLINED struct accumulator acc_divide(enum shape shape, struct reduction how, struct accumulator acc)
{
    if (shape <= SHAPE_INT64) {
        lanes_u64 packed = (lanes_u64)acc.part[0];
        for (int i = 0; i < LANES_BYTES / 8; i++)
            packed[i] = integers_divide(how.type, packed[i], how.divisor);
        acc.part[0] = (lanes)packed;
    } else if (shape == SHAPE_FLOAT64) {
        acc.part[0] = (lanes)((lanes_f64)acc.part[0] / float_divisor(how));
    } else {
        float divisor = (float)float_divisor(how);
        acc.part[0] = (lanes)((lanes_f32)acc.part[0] / divisor);
        if (shape > SHAPE_FLOAT32)
            acc.part[1] = (lanes)((lanes_f32)acc.part[1] / divisor);
        if (shape == SHAPE_FLOAT8) {
            acc.part[2] = (lanes)((lanes_f32)acc.part[2] / divisor);
            acc.part[3] = (lanes)((lanes_f32)acc.part[3] / divisor);
        }
    }
    return acc;
}

INLINED lanes acc_narrow(enum shape shape, enum element type, struct accumulator acc)
{
    lanes_f64 doubles = (lanes_f64)acc.part[0];
    switch (shape) {
    case SHAPE_FLOAT64:
        return CHOOSE(doubles == doubles, doubles, (lanes_i64){0} + INT64_MAX); // NOLINT(misc-redundant-expression)
    case SHAPE_FLOAT32:
        return float32_canonical(acc.part[0]);
    case SHAPE_FLOAT16:
        return halves_canonical(acc, float16_narrow(acc.part[0], acc.part[1]), 0x7c00);
    case SHAPE_BFLOAT16:
        return halves_canonical(acc, bfloat16_narrow(acc.part[0], acc.part[1]), 0x7f80);
    case SHAPE_FLOAT8:
        return float8_narrow(type, acc);
    default:
        return acc.part[0];
    }
}

INLINED lanes acc_result(enum shape shape, struct reduction how, struct accumulator acc)
{
    return acc_narrow(shape, how.type, how.op == OP_AVG ? acc_divide(shape, how, acc) : acc);
}
