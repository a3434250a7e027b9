/* Reduces, scales and copies memory with a range of up to 2^24 threads, which need no barrier and may span blocks.
 *
 * Each loop exists once in a module, however many callers it has. It takes scalars because clang passes a struct to a
 * GPU function through local memory. */
#pragma once

#include "kernels/combine_access.h"

enum { SUM_BATCH = 2, SUM_PACKS = 2 * SUM_BATCH, SCALE_BATCH = 2, COPY_BATCH = 4 };

DEVICE void sums_add(enum shape shape, struct fold *sums, const vector16 *vectors)
{
    UNROLL
    for (int i = 0; i < SUM_PACKS; i++)
        sums[i] = fold_apply(shape, (struct reduction){.op = OP_SUM}, sums[i],
                             fold_widen(shape, 0, (lanes)pack_of(vectors[i / 2], i % 2)));
}

DEVICE void sums_narrow(enum shape shape, const struct fold *sums, vector16 *vectors)
{
    UNROLL
    for (int i = 0; i < SUM_BATCH; i++)
        vectors[i] =
            vector_of((uint64_t)fold_narrow(shape, 0, sums[2 * i]), (uint64_t)fold_narrow(shape, 0, sums[2 * i + 1]));
}

/* The common sums, and averages if `divisor` is not 1. Sources are loaded in pairs. */
OUTLINED void sum_vectors(enum element type, int divisor, const void *const *sources, int nsources,
                          void *const *destinations, int ndestinations, size_t first, size_t end, unsigned row_bytes)
{
    FOR_EACH_BATCH(batch, SUM_BATCH, first, end, row_bytes) {
        vector16 even[SUM_BATCH], odd[SUM_BATCH];
        struct fold sums[SUM_PACKS];
        UNROLL
        for (int i = 0; i < SUM_PACKS; i++)
            sums[i].part[0] = sums[i].part[1] = (lanes)(lanes_f32){-0.0F, -0.0F};
        int s = 0;
        NO_UNROLL
        do {
            lanes even_spills[SUM_BATCH], odd_spills[SUM_BATCH];
            bool paired = s + 1 < nsources;
            const char *even_source = sources[s], *odd_source = sources[s + paired];
            unsigned even_shift = batch_load(batch, SUM_BATCH, even_source, even, even_spills);
            unsigned odd_shift = batch_load(batch, SUM_BATCH, odd_source, odd, odd_spills);
            batch_shift(SUM_BATCH, even, even_spills, even_shift);
            batch_shift(SUM_BATCH, odd, odd_spills, odd_shift);
            if (!paired) /* Adding -0 changes nothing. */
                odd[0] = odd[1] = (vector16){0} + (type == ELEMENT_FLOAT32 ? 0x80000000 : 0x80008000);
            FOR_COMMON_SHAPE(type, (sums_add(shape, sums, even), sums_add(shape, sums, odd)));
        } while ((s += 2) < nsources);
        if (divisor != 1) {
            UNROLL
            for (int i = 0; i < SUM_PACKS; i++)
                sums[i] = fold_divide(SHAPE_FLOAT16, (struct reduction){.divisor = divisor}, sums[i]);
        }
        FOR_COMMON_SHAPE(type, sums_narrow(shape, sums, even));
        batch_store(batch, SUM_BATCH, destinations, ndestinations, even);
    }
}

/* Any reduction. Each source is loaded while the one before it is folded. */
OUTLINED void fold_vectors(enum element type, enum reduce_op op, int divisor, const void *const *sources, int nsources,
                           void *const *destinations, int ndestinations, size_t first, size_t end, unsigned row_bytes)
{
    FOR_EACH_BATCH(batch, 1, first, end, row_bytes) {
        vector16 vector, next;
        lanes spill, next_spill;
        unsigned shift = batch_load(batch, 1, sources[0], &vector, &spill);
        unsigned next_shift = batch_load(batch, 1, sources[nsources > 1], &next, &next_spill);
        batch_shift(1, &vector, &spill, shift);
        fold_bits low = any_fold_start(type, pack_of(vector, 0)), high = any_fold_start(type, pack_of(vector, 1));
        NO_UNROLL
        for (int s = 1; s < nsources; s++) {
            vector = next;
            batch_shift(1, &vector, &next_spill, next_shift);
            if (s + 1 < nsources)
                next_shift = batch_load(batch, 1, sources[s + 1], &next, &next_spill);
            low = any_fold_next(type, op, low, pack_of(vector, 0));
            high = any_fold_next(type, op, high, pack_of(vector, 1));
        }
        vector = vector_of(any_fold_finish(type, op, divisor, low), any_fold_finish(type, op, divisor, high));
        batch_store(batch, 1, destinations, ndestinations, &vector);
    }
}

OUTLINED void fold_element(enum element type, enum reduce_op op, int divisor, const void *const *sources, int nsources,
                           void *const *destinations, int ndestinations, size_t at)
{
    unsigned bytes = element_bytes(type);
    struct reduction how = {type, op, divisor, 0};
    struct fold fold = fold_start(how, load_element(sources[0], at, bytes));
    NO_UNROLL
    for (int s = 1; s < nsources; s++)
        fold = fold_next(how, fold, load_element(sources[s], at, bytes));
    uint64_t result = fold_finish(how, fold);
    NO_UNROLL
    for (int d = 0; d < ndestinations; d++)
        store_element(destinations[d], at, bytes, result);
}

/* Folds one or more sources, in order, into every destination. */
DEVICE void combine(struct reduction how, struct operands operands, size_t count, struct threads threads)
{
    unsigned bytes_each = element_bytes(how.type);
    struct vector_span span = vector_span_of(operands, count * bytes_each);
    FOR_EACH_EDGE(at, operands, span, count * bytes_each, bytes_each, threads)
        fold_element(how.type, how.op, how.divisor, operands.sources, operands.nsources, operands.destinations,
                     operands.ndestinations, at);
    size_t first = span.begin + 16 * threads.index;
    if (AS_COMMON_SUM(how))
        sum_vectors(how.type, how.op == OP_AVG ? how.divisor : 1, operands.sources, operands.nsources,
                    operands.destinations, operands.ndestinations, first, span.end, 16 * threads.count);
    else
        fold_vectors(how.type, how.op, how.divisor, operands.sources, operands.nsources, operands.destinations,
                     operands.ndestinations, first, span.end, 16 * threads.count);
}

OUTLINED void copy_vectors(const char *source, void *const *destinations, int ndestinations, size_t first, size_t end,
                           unsigned row_bytes)
{
    FOR_EACH_BATCH(batch, COPY_BATCH, first, end, row_bytes) {
        vector16 vectors[COPY_BATCH];
        lanes spills[COPY_BATCH];
        batch_shift(COPY_BATCH, vectors, spills, batch_load(batch, COPY_BATCH, source, vectors, spills));
        batch_store(batch, COPY_BATCH, destinations, ndestinations, vectors);
    }
}

/* Copies the first source to every destination. */
DEVICE void combine_copy(struct operands operands, size_t bytes, struct threads threads)
{
    const char *source = operands.sources[0];
    operands.nsources = 1;
    struct vector_span span = vector_span_of(operands, bytes);
    FOR_EACH_EDGE(at, operands, span, bytes, 1, threads) {
        uint64_t value = load_element(source, at, 1);
        NO_UNROLL
        for (int d = 0; d < operands.ndestinations; d++)
            store_element(operands.destinations[d], at, 1, value);
    }
    copy_vectors(source, operands.destinations, operands.ndestinations, span.begin + 16 * threads.index, span.end,
                 16 * threads.count);
}

OUTLINED void scale_vectors(enum element type, uint64_t factor, const char *in, char *out, size_t first, size_t end,
                            unsigned row_bytes)
{
    FOR_EACH_BATCH(batch, SCALE_BATCH, first, end, row_bytes) {
        vector16 vectors[SCALE_BATCH];
        lanes spills[SCALE_BATCH];
        batch_shift(SCALE_BATCH, vectors, spills, batch_load(batch, SCALE_BATCH, in, vectors, spills));
        UNROLL
        for (int i = 0; i < SCALE_BATCH; i++)
            store16(out + batch_offset(batch, SCALE_BATCH, i),
                    vector_of(scale_pack(type, factor, pack_of(vectors[i], 0)),
                              scale_pack(type, factor, pack_of(vectors[i], 1))));
    }
}

/* out = in * the element in the low bytes of `factor`. `out` may be `in`. */
DEVICE void combine_scale(enum element type, uint64_t factor, const void *in, void *out, size_t count,
                          struct threads threads)
{
    struct operands operands = {&in, &out, 1, 1, 0};
    unsigned bytes_each = element_bytes(type);
    struct vector_span span = vector_span_of(operands, count * bytes_each);
    FOR_EACH_EDGE(at, operands, span, count * bytes_each, bytes_each, threads)
        store_element(out, at, bytes_each, scale_pack(type, factor, load_element(in, at, bytes_each)));
    scale_vectors(type, factor, in, out, span.begin + 16 * threads.index, span.end, 16 * threads.count);
}
