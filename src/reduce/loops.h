/* The host's loops. Each level's file includes this once, after it has defined store_uncached(), which takes an aligned
 * address, and order_uncached(), which orders those stores before all later ones. */
#pragma once

#include "base/util.h"
#include "reduce/arithmetic.h"
#include "reduce/block_loops.h"
#include "reduce/levels.h"
#include <string.h>
#include <sys/param.h>

/* Below this, aligning the output costs more than the stores that straddle cache lines. */
enum { ALIGN_FROM_BYTES = 32 * LANES_BYTES };

/* A processor's own prefetcher stops at each page, and does not take lines for writing. Short runs are in the cache. */
enum { PREFETCH_AHEAD = 16 * CACHE_LINE, PREFETCH_OVER_BYTES = 16384 };

INLINED lanes load_vector(const void *base, size_t offset)
{
    lanes value;
    memcpy(&value, (const char *)base + offset, sizeof value);
    return value;
}

/* A level that converts float16 a half of a vector at a time defines this, and float16_load(). */
INLINED struct accumulator load_acc(enum shape shape, enum element type, const void *base, size_t offset)
{
#ifdef FLOAT16_IN_HALVES
    if (shape == SHAPE_FLOAT16)
        return float16_load((const char *)base + offset);
#endif
    return acc_widen(shape, type, load_vector(base, offset));
}

/* Up to 8 bytes, in registers and touching no byte beyond them: the next cache line may be a peer's. */
INLINED lanes load_few(const void *base, size_t offset, size_t bytes)
{
    const char *from = (const char *)base + offset;
    uint64_t word = 0;
    if (__builtin_expect(bytes >= 8, 1)) {
        memcpy(&word, from, 8);
    } else if (bytes == 4) {
        uint32_t half;
        memcpy(&half, from, 4);
        word = half;
    } else {
        while (bytes--)
            word = word << 8 | (uint8_t)from[bytes];
    }
    return (lanes)(lanes_u64){word};
}

INLINED void store_few(void *base, size_t offset, size_t bytes, lanes value)
{
    char *to = (char *)base + offset;
    uint64_t word = ((lanes_u64)value)[0];
    if (__builtin_expect(bytes >= 8, 1)) {
        memcpy(to, &word, 8);
    } else if (bytes == 4) {
        memcpy(to, &word, 4);
    } else {
        for (; bytes--; word >>= 8)
            *to++ = (char)word;
    }
}

/* The ends of a buffer that fill no vector. */
INLINED void reduce_few(enum shape shape, struct reduction how, const void *const *sources, int nsources, void *out,
                        void *also, size_t at, size_t end)
{
    for (; at < end; at += 8) {
        struct accumulator acc = acc_widen(shape, how.type, load_few(sources[0], at, end - at));
        for (int s = 1; s < nsources; s++)
            acc = acc_apply(shape, how, acc, acc_widen(shape, how.type, load_few(sources[s], at, end - at)));
        lanes result = acc_result(shape, how, acc);
        store_few(out, at, end - at, result);
        if (also)
            store_few(also, at, end - at, result);
    }
}

INLINED void prefetch_operands(const void *const *sources, int nsources, const char *out, const char *also, size_t at)
{
    for (int s = 0; s < nsources; s++)
        __builtin_prefetch((const char *)sources[s] + at);
    if (out)
        prefetch_to_write(out + at);
    if (also)
        prefetch_to_write(also + at);
}

INLINED void reduce_vectors(enum shape shape, struct reduction how, const void *const *sources, int nsources, char *out,
                            char *also, size_t at, size_t end, bool uncached)
{
    size_t prefetch_end = end - at > PREFETCH_OVER_BYTES ? end - PREFETCH_AHEAD : 0;
    for (; at < end; at += LANES_BYTES) {
        if (at < prefetch_end && at % CACHE_LINE < LANES_BYTES)
            prefetch_operands(sources, nsources, uncached ? NULL : out, also, at + PREFETCH_AHEAD);
        struct accumulator acc = load_acc(shape, how.type, sources[0], at);
        for (int s = 1; s < nsources; s++)
            acc = acc_apply(shape, how, acc, load_acc(shape, how.type, sources[s], at));
        lanes result = acc_result(shape, how, acc);
        if (uncached)
            store_uncached(out + at, result);
        else
            memcpy(out + at, &result, sizeof result);
        if (also)
            memcpy(also + at, &result, sizeof result);
    }
}

/* Sums get loops of their own, and sums of two in the cache ones with no choices left. The rest choose their operator
 * at each vector, which a branch predictor makes cheap. */
INLINED void reduce_many(enum shape shape, struct reduction how, const void *const *sources, int nsources, void *out,
                         void *also, size_t at, size_t end, bool uncached)
{
    struct reduction sum = {how.type, OP_SUM};
    if (how.op != OP_SUM || shape == SHAPE_FLOAT8)
        reduce_vectors(shape, how, sources, nsources, out, also, at, end, uncached);
    else if (nsources != 2 || uncached)
        reduce_vectors(shape, sum, sources, nsources, out, also, at, end, uncached);
    else if (also)
        reduce_vectors(shape, sum, (const void *[]){sources[0], sources[1]}, 2, out, also, at, end, false);
    else
        reduce_vectors(shape, sum, (const void *[]){sources[0], sources[1]}, 2, out, NULL, at, end, false);
}

INLINED size_t bytes_to_alignment(const void *address)
{
    return -(uintptr_t)address % LANES_BYTES;
}

/* The short sum of two has a function of its own, which takes its arguments in registers and saves none. */
#define DEFINE_REDUCE(shape)                                                                                          \
    OUTLINED void pair_##shape(enum element type, const void *first, const void *second, void *out, void *also,       \
                               size_t bytes)                                                                          \
    {                                                                                                                 \
        reduce_few(shape, (struct reduction){type, OP_SUM}, (const void *[]){first, second}, 2, out, also, 0, bytes); \
    }                                                                                                                 \
    OUTLINED void few_##shape(struct reduction how, const void *const *sources, int nsources, void *out, void *also,  \
                              size_t at, size_t end)                                                                  \
    {                                                                                                                 \
        reduce_few(shape, how, sources, nsources, out, also, at, end);                                                \
    }                                                                                                                 \
    OUTLINED void many_##shape(struct reduction how, const void *const *sources, int nsources, void *out, void *also, \
                               size_t at, size_t end, bool uncached)                                                  \
    {                                                                                                                 \
        reduce_many(shape, how, sources, nsources, out, also, at, end, uncached);                                     \
    }
#define LOOPS_OF(shape) [shape] = {pair_##shape, few_##shape, many_##shape},
#define EACH_SHAPE(X) \
    X(SHAPE_INT8)     \
    X(SHAPE_INT32) X(SHAPE_INT64) X(SHAPE_FLOAT64) X(SHAPE_FLOAT32) X(SHAPE_FLOAT16) X(SHAPE_BFLOAT16) X(SHAPE_FLOAT8)

EACH_SHAPE(DEFINE_REDUCE)

static const struct loops {
    __typeof__(pair_SHAPE_INT8) *pair;
    __typeof__(few_SHAPE_INT8) *few;
    __typeof__(many_SHAPE_INT8) *many;
} loops_by_shape[SHAPES] = {EACH_SHAPE(LOOPS_OF)};

OUTLINED void reduce_bytes(struct reduction how, const void *const *sources, int nsources, void *out, void *also,
                           size_t bytes, bool uncached)
{
    const struct loops *loops = &loops_by_shape[shape_of(how.type)];
    size_t head = 0;
    /* An output off its element's alignment can never be brought into line. */
    if (bytes >= ALIGN_FROM_BYTES && ((uintptr_t)out & (element_bytes(how.type) - 1)) == 0)
        head = bytes_to_alignment(out);
    else
        uncached = false;
    size_t tail = bytes - (bytes - head) % LANES_BYTES;

    if (head)
        loops->few(how, sources, nsources, out, also, 0, head);
    loops->many(how, sources, nsources, out, also, head, tail, uncached);
    if (tail < bytes)
        loops->few(how, sources, nsources, out, also, tail, bytes);
    if (uncached)
        order_uncached();
}

static void reduce(struct reduction how, const void *const *sources, int nsources, void *out, void *also, size_t count,
                   bool uncached)
{
    size_t bytes = count * element_bytes(how.type);
    if (bytes < LANES_BYTES && nsources == 2 && how.op == OP_SUM)
        loops_by_shape[shape_of(how.type)].pair(how.type, sources[0], sources[1], out, also, bytes);
    else if (bytes < LANES_BYTES)
        loops_by_shape[shape_of(how.type)].few(how, sources, nsources, out, also, 0, bytes);
    else
        reduce_bytes(how, sources, nsources, out, also, bytes, uncached);
}

/* A product with a short run of the factor, piece by piece. */
static void scale(enum element type, const void *in, const void *factor, void *out, size_t count)
{
    _Alignas(LANES_BYTES) uint64_t factors[512];
    size_t bytes = count * element_bytes(type);
    uint64_t repeated = element_repeated(type, ((lanes_u64)load_few(factor, 0, element_bytes(type)))[0]);
    for (size_t i = 0; i * sizeof *factors < MIN(bytes, sizeof factors); i++)
        factors[i] = repeated;
    for (size_t at = 0; at < bytes; at += sizeof factors)
        reduce_bytes((struct reduction){type, OP_PROD}, (const void *[]){(const char *)in + at, factors}, 2,
                     (char *)out + at, NULL, MIN(bytes - at, sizeof factors), false);
}

static void copy_uncached(void *out, const void *in, size_t bytes)
{
    size_t at = MIN(bytes, bytes_to_alignment(out));
    memcpy(out, in, at);
    for (; bytes - at >= LANES_BYTES; at += LANES_BYTES)
        store_uncached((char *)out + at, load_vector(in, at));
    memcpy((char *)out + at, (const char *)in + at, bytes - at);
    order_uncached();
}

#define KERNELS_NAMED(name) {name, reduce, scale, copy_uncached, compress, expand, quantize, normalize_row}
