/* Reductions in registers, on packs of 8 bytes: fold_start, fold_next for each further source in order, and
 * fold_finish. The common sums are inlined. All else shares one copy of its code, which keeps a module quick to load.
 */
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

OUTLINED fold_bits any_fold_start(enum element type, uint64_t pack)
{
    return fold_to_bits(fold_widen(shape_of(type), type, (lanes)pack));
}

OUTLINED fold_bits any_fold_next(enum element type, enum reduce_op op, fold_bits fold, uint64_t pack)
{
    struct fold next = {{(lanes)pack}};
    if (shape_of(type) > SHAPE_FLOAT32)
        next = fold_from_bits(any_fold_start(type, pack));
    return fold_to_bits(
        fold_apply(shape_of(type), (struct reduction){.type = type, .op = op}, fold_from_bits(fold), next));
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

/* Division is apart because it makes calls, for which a linked function must save registers. */
DEVICE uint64_t any_fold_finish(enum element type, enum reduce_op op, int divisor, fold_bits fold)
{
    return any_fold_narrow(type, op == OP_AVG ? any_fold_divide(type, divisor, fold) : fold);
}

DEVICE struct fold fold_start(struct reduction how, uint64_t pack)
{
    if (!AS_COMMON_SUM(how))
        return fold_from_bits(any_fold_start(how.type, pack));
    return FOR_COMMON_SHAPE(how.type, fold_widen(shape, how.type, (lanes)pack));
}

DEVICE struct fold fold_next(struct reduction how, struct fold fold, uint64_t pack)
{
    if (!AS_COMMON_SUM(how))
        return fold_from_bits(any_fold_next(how.type, how.op, fold_to_bits(fold), pack));
    /* Both parts are added, though a float32 has nothing in its second. */
    return fold_apply(SHAPE_FLOAT16, (struct reduction){.op = OP_SUM}, fold, fold_start(how, pack));
}

DEVICE uint64_t fold_finish(struct reduction how, struct fold fold)
{
    if (!AS_COMMON_SUM(how))
        return any_fold_finish(how.type, how.op, how.divisor, fold_to_bits(fold));
    if (how.op == OP_AVG)
        fold = fold_divide(SHAPE_FLOAT16, (struct reduction){.divisor = how.divisor}, fold);
    return (uint64_t)FOR_COMMON_SHAPE(how.type, fold_narrow(shape, how.type, fold));
}

/* Multiplies each element by the one in the low bytes of `factor`. */
OUTLINED uint64_t scale_pack(enum element type, uint64_t factor, uint64_t pack)
{
    struct reduction sum = {.type = type, .op = OP_SUM}, product = {.type = type, .op = OP_PROD};
    uint64_t factors = element_repeated(type, factor);
    struct fold fold = fold_start(sum, pack);
    if (AS_COMMON_SUM(sum))
        return fold_finish(sum, fold_apply(SHAPE_FLOAT16, product, fold, fold_start(sum, factors)));
    return fold_finish(product, fold_next(product, fold, factors));
}
