/* Reduces, scales and copies memory with a range of up to 2^24 threads, which need no barrier and may span blocks.
 *
 * The loops are inlined, since a linked function that needs many registers saves them all at each call. A kernel should
 * call `reduce_copy` and `copy_bytes` from one place each, or it will be slow to compile. */
#pragma once

#include "kernels/reduce_copy_access.h"

enum { SUM_BATCH = 2, SUM_PACKS = 2 * SUM_BATCH, COPY_BATCH = 4 };

DEVICE void sums_add(enum shape shape, struct accumulator *sums, const vector16 *vectors)
{
    UNROLL
    for (int i = 0; i < SUM_PACKS; i++)
        sums[i] = common_add(shape, sums[i], pack_of(vectors[i / 2], i % 2));
}

DEVICE void sums_narrow(enum shape shape, const struct accumulator *sums, vector16 *vectors)
{
    UNROLL
    for (int i = 0; i < SUM_BATCH; i++)
        vectors[i] =
            vector_of((uint64_t)acc_narrow(shape, 0, sums[2 * i]), (uint64_t)acc_narrow(shape, 0, sums[2 * i + 1]));
}

/* Loads source `s` and the next together. False if there is no next, and `odd` repeats `even`. */
DEVICE bool batch_load_pair(struct batch batch, struct operands operands, int s, vector16 *even, vector16 *odd)
{
    lanes even_spills[SUM_BATCH], odd_spills[SUM_BATCH];
    bool paired = s + 1 < operands.nsources;
    const char *even_source = operands.sources[s], *odd_source = operands.sources[s + paired];
    unsigned even_shift = batch_load(batch, SUM_BATCH, even_source, even, even_spills);
    unsigned odd_shift = batch_load(batch, SUM_BATCH, odd_source, odd, odd_spills);
    batch_shift(SUM_BATCH, even, even_spills, even_shift);
    batch_shift(SUM_BATCH, odd, odd_spills, odd_shift);
    return paired;
}

/* The common sums. */
DEVICE void sum_vectors(struct reduction how, struct operands operands, struct vector_span span, struct threads threads)
{
    enum element type = how.type;
    FOR_EACH_BATCH(batch, SUM_BATCH, span, threads) {
        if (operands.prefetches)
            batch_prefetch(batch, SUM_BATCH, operands, span);
        vector16 even[SUM_BATCH], odd[SUM_BATCH];
        struct accumulator sums[SUM_PACKS];
        UNROLL
        for (int i = 0; i < SUM_PACKS; i++)
            sums[i] = common_nothing();
        int s = 0;
        NO_UNROLL
        do {
            bool paired = batch_load_pair(batch, operands, s, even, odd);
            if (!paired) /* Adding -0 changes nothing. */
                odd[0] = odd[1] = (vector16){0} + (type == ELEMENT_FLOAT32 ? 0x80000000 : 0x80008000);
            FOR_COMMON_SHAPE(type, (sums_add(shape, sums, even), sums_add(shape, sums, odd)));
        } while ((s += 2) < operands.nsources);
        if (operands.factor) {
            float factor = common_element(type, *operands.factor);
            UNROLL
            for (int i = 0; i < SUM_PACKS; i++)
                sums[i] = common_scale(sums[i], factor);
        } else if (how.op == OP_AVG) {
            UNROLL
            for (int i = 0; i < SUM_PACKS; i++)
                sums[i] = acc_divide(SHAPE_FLOAT16, how, sums[i]);
        }
        FOR_COMMON_SHAPE(type, sums_narrow(shape, sums, even));
        batch_store(batch, SUM_BATCH, operands.destinations, operands.ndestinations, even);
    }
}

DEVICE void sum_element(struct reduction how, struct operands operands, size_t at)
{
    unsigned bytes = element_bytes(how.type);
    float sum = -0.0F;
    NO_UNROLL
    for (int s = 0; s < operands.nsources; s++)
        sum += common_element(how.type, load_element(operands.sources[s], at, bytes));
    if (operands.factor)
        sum *= common_element(how.type, *operands.factor);
    else if (how.op == OP_AVG)
        sum /= (float)float_divisor(how);
    lanes first = {float_to_bits(sum)};
    struct accumulator acc = {{first}};
    store_elements(operands, at, bytes, (uint64_t)FOR_COMMON_SHAPE(how.type, acc_narrow(shape, 0, acc)));
}

/* Replaces each pack of a batch by `expression`, in which it is `pack`, and `v` and `half` say which it is. */
#define MAP_PACKS(vectors, expression)                       \
    do {                                                     \
        UNROLL for (int v = 0; v < SUM_BATCH; v++)           \
        {                                                    \
            uint64_t mapped[2];                              \
            UNROLL for (int half = 0; half < 2; half++)      \
            {                                                \
                uint64_t pack = pack_of((vectors)[v], half); \
                mapped[half] = (expression);                 \
            }                                                \
            (vectors)[v] = vector_of(mapped[0], mapped[1]);  \
        }                                                    \
    } while (0)

DEVICE void packed_reduce_as(enum shape shape, struct reduction how, vector16 *results, const vector16 *next)
{
    MAP_PACKS(results, (uint64_t)packed_apply(shape, how, (lanes)pack, (lanes)pack_of(next[v], half)));
}

/* The reductions that share their code have one number. */
#define PACKED_CODE(shape, op) ((shape) * 4 + (op))
DEVICE int packed_code(struct reduction how)
{
    enum shape shape = shape_of(how.type);
    if (how.op >= OP_AND)
        return PACKED_CODE(SHAPE_FLOAT8, how.op - OP_AND);
    return PACKED_CODE(shape, how.op == OP_AVG ? OP_SUM : shape <= SHAPE_INT64 && how.op == OP_MIN ? OP_MAX : how.op);
}

// clang-format off
DEVICE void packed_reduce(int code, struct reduction how, vector16 *results, const vector16 *next)
{
#define CASE_AS(number, shape, operation) \
    case number: how.op = (operation); packed_reduce_as(shape, how, results, next); break;
#define CASE(shape, op) CASE_AS(PACKED_CODE(shape, op), shape, op)
#define ARITHMETIC(shape) CASE(shape, OP_SUM) CASE(shape, OP_PROD)
#define EXTREMES(shape) CASE(shape, OP_MAX) CASE(shape, OP_MIN)
#define EITHER_EXTREME(shape) CASE_AS(PACKED_CODE(shape, OP_MAX), shape, how.op == OP_MAX ? OP_MAX : OP_MIN)
#define BITWISE(op) CASE_AS(PACKED_CODE(SHAPE_FLOAT8, (op) - OP_AND), SHAPE_INT32, op)
    switch (code) {
    ARITHMETIC(SHAPE_INT8) EITHER_EXTREME(SHAPE_INT8)
    ARITHMETIC(SHAPE_INT32) EITHER_EXTREME(SHAPE_INT32)
    ARITHMETIC(SHAPE_INT64) EITHER_EXTREME(SHAPE_INT64)
    ARITHMETIC(SHAPE_FLOAT64) EXTREMES(SHAPE_FLOAT64)
    ARITHMETIC(SHAPE_FLOAT32) EXTREMES(SHAPE_FLOAT32)
    EXTREMES(SHAPE_FLOAT16) EXTREMES(SHAPE_BFLOAT16)
    BITWISE(OP_AND) BITWISE(OP_OR) BITWISE(OP_XOR)
    default: __builtin_unreachable();
    }
}
// clang-format on

DEVICE void packed_finish(struct reduction how, vector16 *results)
{
    enum shape shape = shape_of(how.type);
    if (how.op == OP_AVG)
        MAP_PACKS(results, any_pack_divide(how, pack));
    if (shape == SHAPE_FLOAT64)
        MAP_PACKS(results, packed_result(SHAPE_FLOAT64, how.type, pack));
    else if (shape == SHAPE_FLOAT32)
        MAP_PACKS(results, packed_result(SHAPE_FLOAT32, how.type, pack));
    else if (shape > SHAPE_FLOAT32)
        MAP_PACKS(results, packed_result(SHAPE_FLOAT16, how.type, pack));
}

/* The reductions that stay packed. They load as the common sums do, and choose their code once for a whole batch. */
DEVICE void reduce_packed_vectors(struct reduction how, struct operands operands, struct vector_span span,
                                  struct threads threads)
{
    int code = packed_code(how);
    FOR_EACH_BATCH(batch, SUM_BATCH, span, threads) {
        if (operands.prefetches)
            batch_prefetch(batch, SUM_BATCH, operands, span);
        vector16 results[SUM_BATCH], next[SUM_BATCH], after_next[SUM_BATCH] = {0};
        batch_load_pair(batch, operands, 0, results, next);
        NO_UNROLL
        for (int s = 1; s < operands.nsources; s++) {
            if (s % 2 == 0)
                batch_load_pair(batch, operands, s, next, after_next);
            packed_reduce(code, how, results, next);
            __builtin_memcpy(next, after_next, sizeof next);
        }
        packed_finish(how, results);
        batch_store(batch, SUM_BATCH, operands.destinations, operands.ndestinations, results);
    }
}

/* Any reduction. Each source is loaded while the one before it is reduced. */
DEVICE void reduce_any_vectors(struct reduction how, struct operands operands, struct vector_span span,
                               struct threads threads)
{
    const void *const *sources = operands.sources;
    int nsources = operands.nsources;
    FOR_EACH_BATCH(batch, 1, span, threads) {
        vector16 vector, next;
        lanes spill, next_spill;
        unsigned shift = batch_load(batch, 1, sources[0], &vector, &spill);
        unsigned next_shift = batch_load(batch, 1, sources[nsources > 1], &next, &next_spill);
        batch_shift(1, &vector, &spill, shift);
        acc_bits low = acc_start(how, pack_of(vector, 0)), high = acc_start(how, pack_of(vector, 1));
        NO_UNROLL
        for (int s = 1; s < nsources; s++) {
            vector = next;
            batch_shift(1, &vector, &next_spill, next_shift);
            if (s + 1 < nsources)
                next_shift = batch_load(batch, 1, sources[s + 1], &next, &next_spill);
            low = acc_next(how, low, pack_of(vector, 0));
            high = acc_next(how, high, pack_of(vector, 1));
        }
        vector = vector_of(acc_finish(how, operands.factor, low), acc_finish(how, operands.factor, high));
        batch_store(batch, 1, operands.destinations, operands.ndestinations, &vector);
    }
}

DEVICE void reduce_one_element(struct reduction how, struct operands operands, size_t at)
{
    unsigned bytes = element_bytes(how.type);
    acc_bits acc = acc_start(how, load_element(operands.sources[0], at, bytes));
    NO_UNROLL
    for (int s = 1; s < operands.nsources; s++)
        acc = acc_next(how, acc, load_element(operands.sources[s], at, bytes));
    store_elements(operands, at, bytes, acc_finish(how, operands.factor, acc));
}

/* Reduces one or more sources, in order, into every destination. */
DEVICE void reduce_copy(struct reduction how, struct operands operands, size_t count, struct threads threads)
{
    unsigned bytes_each = element_bytes(how.type);
    struct vector_span span = vector_span_of(operands, count * bytes_each);
    FOR_EACH_EDGE(at, operands, span, count * bytes_each, bytes_each, threads) {
        if (AS_COMMON_SUM(how))
            sum_element(how, operands, at);
        else
            reduce_one_element(how, operands, at);
    }
    if (AS_COMMON_SUM(how))
        sum_vectors(how, operands, span, threads);
    else if (stays_packed(how) && !operands.factor)
        reduce_packed_vectors(how, operands, span, threads);
    else
        reduce_any_vectors(how, operands, span, threads);
}

/* Copies the first source to every destination. */
DEVICE void copy_bytes(struct operands operands, size_t bytes, struct threads threads)
{
    const char *source = operands.sources[0];
    operands.nsources = 1;
    struct vector_span span = vector_span_of(operands, bytes);
    FOR_EACH_EDGE(at, operands, span, bytes, 1, threads)
        store_elements(operands, at, 1, load_element(source, at, 1));
    FOR_EACH_BATCH(batch, COPY_BATCH, span, threads) {
        vector16 vectors[COPY_BATCH];
        lanes spills[COPY_BATCH];
        batch_shift(COPY_BATCH, vectors, spills, batch_load(batch, COPY_BATCH, source, vectors, spills));
        batch_store(batch, COPY_BATCH, operands.destinations, operands.ndestinations, vectors);
    }
}
