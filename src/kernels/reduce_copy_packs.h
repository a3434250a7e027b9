/* Reductions in registers, on packs of 8 bytes. The common sums are inlined. All else is fold_start, fold_next for each
 * further source in order, and fold_finish, which share one copy of most of their code, so that a module is quick to
 * load. */
#pragma once

#include "kernels/common_sum.h"
#include "kernels/intrinsics.h"

#define LANES_BYTES 8
#include "reduce/lanes.h"

#define NATIVE_FLOAT16
DEVICE struct fold float16_widen(lanes packed)
{
    return (struct fold){{(lanes)(lanes_f32){half_to_float(packed[0]), half_to_float(packed[1])},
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
DEVICE struct fold common_nothing(void)
{
    lanes zeros = (lanes)(lanes_f32){-0.0F, -0.0F};
    return (struct fold){{zeros, zeros}};
}

DEVICE struct fold common_add(enum shape shape, struct fold sum, uint64_t pack)
{
    return fold_apply(shape, (struct reduction){.op = OP_SUM}, sum, fold_widen(shape, 0, (lanes)pack));
}

DEVICE struct fold common_scale(struct fold fold, float factor)
{
    return (struct fold){{(lanes)((lanes_f32)fold.part[0] * factor), (lanes)((lanes_f32)fold.part[1] * factor)}};
}

/* A struct fold as a vector, which a call passes in registers. No such call leaves the module. */
#pragma clang diagnostic ignored "-Wpsabi"
typedef uint32_t fold_bits __attribute__((vector_size(sizeof(struct fold))));

DEVICE fold_bits fold_to_bits(struct fold fold)
{
    return __builtin_shufflevector(__builtin_shufflevector(fold.part[0], fold.part[1], 0, 1, 2, 3),
                                   __builtin_shufflevector(fold.part[2], fold.part[3], 0, 1, 2, 3), 0, 1, 2, 3, 4, 5, 6,
                                   7);
}

DEVICE struct fold fold_from_bits(fold_bits bits)
{
    return (struct fold){{{bits[0], bits[1]}, {bits[2], bits[3]}, {bits[4], bits[5]}, {bits[6], bits[7]}}};
}

OUTLINED fold_bits any_fold_widen(enum element type, uint64_t pack)
{
    return fold_to_bits(fold_widen(shape_of(type), type, (lanes)pack));
}

OUTLINED fold_bits any_fold_apply(enum element type, enum reduce_op op, fold_bits fold, fold_bits next)
{
    return fold_to_bits(fold_apply(shape_of(type), (struct reduction){.type = type, .op = op}, fold_from_bits(fold),
                                   fold_from_bits(next)));
}

OUTLINED fold_bits any_fold_divide(enum element type, int divisor, fold_bits fold)
{
    return fold_to_bits(
        fold_divide(shape_of(type), (struct reduction){type, OP_AVG, divisor, 0}, fold_from_bits(fold)));
}

OUTLINED uint64_t any_fold_narrow(enum element type, fold_bits fold)
{
    return (uint64_t)fold_narrow(shape_of(type), type, fold_from_bits(fold));
}

DEVICE fold_bits fold_start(struct reduction how, uint64_t pack)
{
    if (shape_of(how.type) > SHAPE_FLOAT32)
        return any_fold_widen(how.type, pack);
    return fold_to_bits((struct fold){{(lanes)pack}});
}

DEVICE fold_bits fold_next(struct reduction how, fold_bits fold, uint64_t pack)
{
    return any_fold_apply(how.type, how.op, fold, fold_start(how, pack));
}

/* Elements of 4 or 8 bytes, whose arithmetic costs less than a call. */
DEVICE bool is_plain(enum shape shape)
{
    return shape >= SHAPE_INT32 && shape <= SHAPE_FLOAT32;
}

DEVICE fold_bits fold_next_in_loop(struct reduction how, fold_bits fold, uint64_t pack)
{
    enum shape shape = shape_of(how.type);
    if (is_plain(shape))
        return fold_to_bits(fold_apply(shape, how, fold_from_bits(fold), (struct fold){{(lanes)pack}}));
    return fold_next(how, fold, pack);
}

OUTLINED fold_bits any_fold_scale(enum element type, uint64_t factor, fold_bits fold)
{
    return fold_next((struct reduction){.type = type, .op = OP_PROD}, fold, element_repeated(type, factor));
}

/* Scaling and division are apart because they make calls, for which a linked function must save registers. */
DEVICE uint64_t fold_finish(struct reduction how, const uint64_t *factor, fold_bits fold)
{
    if (factor)
        fold = any_fold_scale(how.type, *factor, fold);
    else if (how.op == OP_AVG)
        fold = any_fold_divide(how.type, how.divisor, fold);
    enum shape shape = shape_of(how.type);
    return is_plain(shape) ? (uint64_t)fold_narrow(shape, how.type, fold_from_bits(fold))
                           : any_fold_narrow(how.type, fold);
}
