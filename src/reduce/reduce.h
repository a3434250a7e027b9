/* Arithmetic on host memory, with the vector instructions that the processor has. */
#pragma once

#include "base/rms_norm.h"
#include "base/settings.h"
#include "reduce/reduction.h"

static inline size_t compressed_bytes(size_t count)
{
    return (count + COMPRESSED_BLOCK - 1) / COMPRESSED_BLOCK * (COMPRESSED_BLOCK + 1);
}

struct reduce_kernels {
    const char *name;
    /* Reduces one or more sources into `out` and, unless it is NULL, `also`. Either may be one of the sources.
     * Pointers need only the element's alignment. With `uncached`, stores to `out` may bypass the cache. */
    void (*reduce)(struct reduction how, const void *const *sources, int nsources, void *out, void *also, size_t count,
                   bool uncached);
    /* out = in * *factor, all of one type. `out` may be `in`. */
    void (*scale)(enum element type, const void *in, const void *factor, void *out, size_t count);
    /* A memcpy whose stores bypass the cache, and are ordered before later ones when it returns. */
    void (*copy_uncached)(void *out, const void *in, size_t bytes);

    /* The rest take the common floats only. */
    void (*compress)(enum element type, const void *in, uint8_t *out, size_t count);
    void (*expand)(enum element type, const uint8_t *in, void *out, size_t count);
    /* Both in turn. `out` may be `in`. */
    void (*quantize)(enum element type, const void *in, void *out, size_t count);
    /* Divides a row by its root mean square, and multiplies it by the weight. */
    void (*normalize_row)(const struct rms_norm *norm, const void *row, void *out);
};

/* Fails if the processor lacks a level that was asked for by name. */
ncclResult_t reduce_kernels_for(enum simd_level level, const struct reduce_kernels **kernels);
