/* Reductions in registers, on packs of 8 bytes. The common sums are inlined, and so is what needs no wider accumulator.
 * All else is acc_start, acc_next for each further source in order, and acc_finish, which share one copy of most of
 * their code, so that a module is quick to load. */
#pragma once

#include "kernels/common_sum.h"
#include "kernels/intrinsics.h"

#define LANES_BYTES 8
#include "reduce/lanes.h"

#define NATIVE_FLOAT16
DEVICE struct accumulator float16_widen(lanes packed)
{
    return (struct accumulator){{(lanes)(lanes_f32){half_to_float(packed[0]), half_to_float(packed[1])},
                                 (lanes)(lanes_f32){half_to_float(packed[0] >> 16), half_to_float(packed[1] >> 16)}}};
}

DEVICE lanes float16_narrow(lanes first, lanes second)
{
    lanes_f32 low = (lanes_f32)first, high = (lanes_f32)second;
    return (lanes){floats_to_half2(low[0], high[0]), floats_to_half2(low[1], high[1])};
}

#define NATIVE_BFLOAT16
DEVICE lanes bfloat16_narrow(lanes first, lanes second)
{
    lanes_f32 low = (lanes_f32)first, high = (lanes_f32)second;
    return (lanes){floats_to_bfloat2(low[0], high[0]), floats_to_bfloat2(low[1], high[1])};
}

#include "reduce/arithmetic.h"

/* A module that defines this as a constant holds only one of the two paths. Both give a common sum the same bits. */
#ifndef AS_COMMON_SUM
#define AS_COMMON_SUM(how) is_common_sum((how).type, (how).op)
#endif

/* Evaluates `expression` with `shape` as a constant, for the type of a common sum. */
#define FOR_COMMON_SHAPE(type, expression)                               \
    ((type) == ELEMENT_FLOAT32   ? WITH_SHAPE(SHAPE_FLOAT32, expression) \
     : (type) == ELEMENT_FLOAT16 ? WITH_SHAPE(SHAPE_FLOAT16, expression) \
                                 : WITH_SHAPE(SHAPE_BFLOAT16, expression))
#define WITH_SHAPE(value, expression)   \
    ({                                  \
        const enum shape shape = value; \
        expression;                     \
    })

/* The element in the low bytes of `bits`. */
DEVICE float common_element(enum element type, uint32_t bits)
{
    return type == ELEMENT_FLOAT32   ? bits_to_float(bits)
           : type == ELEMENT_FLOAT16 ? half_to_float(bits)
                                     : bfloat_to_float(bits);
}

/* Adding -0 changes nothing. */
DEVICE struct accumulator common_nothing(void)
{
    lanes zeros = (lanes)(lanes_f32){-0.0F, -0.0F};
    return (struct accumulator){{zeros, zeros}};
}

DEVICE struct accumulator common_add(enum shape shape, struct accumulator sum, uint64_t pack)
{
    return acc_apply(shape, (struct reduction){.op = OP_SUM}, sum, acc_widen(shape, 0, (lanes)pack));
}

DEVICE struct accumulator common_scale(struct accumulator acc, float factor)
{
    return (struct accumulator){{(lanes)((lanes_f32)acc.part[0] * factor), (lanes)((lanes_f32)acc.part[1] * factor)}};
}

/* Whether a partial result fits its elements' own width, without rounding. */
DEVICE bool stays_packed(struct reduction how)
{
    enum shape shape = shape_of(how.type);
    return shape <= SHAPE_FLOAT32 || (shape != SHAPE_FLOAT8 && (how.op == OP_MIN || how.op == OP_MAX));
}

/* A GPU has no arithmetic on bytes, so these work on four at once and keep carries from crossing. */
DEVICE lanes bytes_add(lanes a, lanes b)
{
    return ((a & 0x7f7f7f7f) + (b & 0x7f7f7f7f)) ^ ((a ^ b) & 0x80808080);
}

DEVICE lanes bytes_extreme(struct reduction how, lanes a, lanes b)
{
    lanes a_leads = (a | 0x80808080) - (b & 0x7f7f7f7f), by_top_bit = integer_is_signed(how.type) ? b : a;
    lanes wins = (CHOOSE(a ^ b, by_top_bit, a_leads) ^ (how.op == OP_MAX ? 0 : ~0U)) & 0x80808080;
    return CHOOSE((wins >> 7) * 0xff, a, b);
}

#ifdef HAS_EXACT_EXTREMES
#define EXTREME(element, op, a, b)                                                         \
    ({                                                                                     \
        typedef __typeof__(element) elements __attribute__((vector_size(LANES_BYTES)));    \
        (lanes)((op) == OP_MAX ? __builtin_elementwise_max((elements)(a), (elements)(b))   \
                               : __builtin_elementwise_min((elements)(a), (elements)(b))); \
    })
#endif

/* For a reduction that stays packed. A NaN may be any NaN until packed_result. */
DEVICE lanes packed_apply(enum shape shape, struct reduction how, lanes a, lanes b)
{
    bool extreme = how.op == OP_MIN || how.op == OP_MAX;
    if (shape == SHAPE_INT8 && (extreme || how.op == OP_SUM))
        return extreme ? bytes_extreme(how, a, b) : bytes_add(a, b);
#ifdef HAS_EXACT_EXTREMES
    if (shape >= SHAPE_FLOAT64 && extreme)
        return shape == SHAPE_FLOAT64   ? EXTREME(double, how.op, a, b)
               : shape == SHAPE_FLOAT32 ? EXTREME(float, how.op, a, b)
               : shape == SHAPE_FLOAT16 ? EXTREME(_Float16, how.op, a, b)
                                        : EXTREME(__bf16, how.op, a, b);
#endif
    struct accumulator acc = acc_apply(shape, how, acc_widen(shape, 0, a), acc_widen(shape, 0, b));
    return shape > SHAPE_FLOAT32 ? acc_narrow(shape, 0, acc) : acc.part[0];
}

DEVICE uint64_t packed_result(enum shape shape, enum element type, uint64_t pack)
{
    struct accumulator acc = {{(lanes)pack}};
    return (uint64_t)(shape > SHAPE_FLOAT32
                          ? halves_canonical(acc, (lanes)pack, type == ELEMENT_FLOAT16 ? 0x7c00 : 0x7f80)
                          : acc_narrow(shape, type, acc));
}

/* A struct accumulator as a vector, which a call passes in registers. No such call leaves the module. */
#pragma clang diagnostic ignored "-Wpsabi"
typedef uint32_t acc_bits __attribute__((vector_size(sizeof(struct accumulator))));

DEVICE acc_bits acc_to_bits(struct accumulator acc)
{
    return __builtin_shufflevector(__builtin_shufflevector(acc.part[0], acc.part[1], 0, 1, 2, 3),
                                   __builtin_shufflevector(acc.part[2], acc.part[3], 0, 1, 2, 3), 0, 1, 2, 3, 4, 5, 6,
                                   7);
}

DEVICE struct accumulator acc_from_bits(acc_bits bits)
{
    return (struct accumulator){{{bits[0], bits[1]}, {bits[2], bits[3]}, {bits[4], bits[5]}, {bits[6], bits[7]}}};
}

OUTLINED acc_bits any_acc_widen(enum element type, uint64_t pack)
{
    return acc_to_bits(acc_widen(shape_of(type), type, (lanes)pack));
}

OUTLINED acc_bits any_acc_apply(enum element type, enum reduce_op op, acc_bits acc, acc_bits next)
{
    return acc_to_bits(
        acc_apply(shape_of(type), (struct reduction){.type = type, .op = op}, acc_from_bits(acc), acc_from_bits(next)));
}

OUTLINED acc_bits any_acc_divide(enum element type, int divisor, int headroom, acc_bits acc)
{
    return acc_to_bits(
        acc_divide(shape_of(type), (struct reduction){type, OP_AVG, divisor, headroom}, acc_from_bits(acc)));
}

DEVICE uint64_t any_pack_divide(struct reduction how, uint64_t pack)
{
    acc_bits acc = acc_to_bits((struct accumulator){{(lanes)pack}});
    return (uint64_t)acc_from_bits(any_acc_divide(how.type, how.divisor, how.headroom, acc)).part[0];
}

OUTLINED uint64_t any_acc_narrow(enum element type, acc_bits acc)
{
    return (uint64_t)acc_narrow(shape_of(type), type, acc_from_bits(acc));
}

DEVICE acc_bits acc_start(struct reduction how, uint64_t pack)
{
    if (shape_of(how.type) > SHAPE_FLOAT32)
        return any_acc_widen(how.type, pack);
    return acc_to_bits((struct accumulator){{(lanes)pack}});
}

DEVICE acc_bits acc_next(struct reduction how, acc_bits acc, uint64_t pack)
{
    return any_acc_apply(how.type, how.op, acc, acc_start(how, pack));
}

/* Elements of 4 or 8 bytes, whose arithmetic costs less than a call. */
DEVICE bool is_plain(enum shape shape)
{
    return shape >= SHAPE_INT32 && shape <= SHAPE_FLOAT32;
}

OUTLINED acc_bits any_acc_scale(enum element type, uint64_t factor, acc_bits acc)
{
    return acc_next((struct reduction){.type = type, .op = OP_PROD}, acc, element_repeated(type, factor));
}

/* Scaling and division are apart because they make calls, for which a linked function must save registers. */
DEVICE uint64_t acc_finish(struct reduction how, const uint64_t *factor, acc_bits acc)
{
    if (factor)
        acc = any_acc_scale(how.type, *factor, acc);
    else if (how.op == OP_AVG)
        acc = any_acc_divide(how.type, how.divisor, how.headroom, acc);
    enum shape shape = shape_of(how.type);
    return is_plain(shape) ? (uint64_t)acc_narrow(shape, how.type, acc_from_bits(acc)) : any_acc_narrow(how.type, acc);
}
