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

/* The common sums. Sources are loaded in pairs. */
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
            lanes even_spills[SUM_BATCH], odd_spills[SUM_BATCH];
            bool paired = s + 1 < operands.nsources;
            const char *even_source = operands.sources[s], *odd_source = operands.sources[s + paired];
            unsigned even_shift = batch_load(batch, SUM_BATCH, even_source, even, even_spills);
            unsigned odd_shift = batch_load(batch, SUM_BATCH, odd_source, odd, odd_spills);
            batch_shift(SUM_BATCH, even, even_spills, even_shift);
            batch_shift(SUM_BATCH, odd, odd_spills, odd_shift);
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
            low = acc_next_in_loop(how, low, pack_of(vector, 0));
            high = acc_next_in_loop(how, high, pack_of(vector, 1));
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
