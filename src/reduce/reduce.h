/* Arithmetic on host memory, with the vector instructions that the processor has. */
#pragma once

#include "base/settings.h"
#include "reduce/reduction.h"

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
};

/* Fails if the processor lacks a level that was asked for by name. */
ncclResult_t reduce_kernels_for(enum simd_level level, const struct reduce_kernels **kernels);
