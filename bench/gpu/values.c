#include "values.h"
#include "kernels/intrinsics.h"

/* Inputs are whole numbers below 8, so that sums of up to 32 are exact in every type, in any order. */
KERNEL(values, struct values, args)
{
    size_t step = (size_t)grid_blocks() * block_threads();
    for (size_t i = block_index() * block_threads() + thread_index(); i < args->count; i += step) {
        float sum = 0;
        for (int rank = args->first_rank; rank < args->first_rank + args->nranks; rank++) {
            uint64_t hash = ((args->first + i) * 64 + rank + 1) * 0x9e3779b97f4a7c15;
            sum += (float)((hash ^ hash >> 31) * 0xbf58476d1ce4e5b9 >> 61);
        }
        uint32_t *wide = (uint32_t *)args->buffer + i;
        uint16_t *narrow = (uint16_t *)args->buffer + i;
        uint16_t bits = args->type == ELEMENT_FLOAT16 ? float_to_half(sum) : float_to_bfloat(sum);
        bool is_wide = args->type == ELEMENT_FLOAT32;
        if (!args->wrong && is_wide)
            *wide = float_to_bits(sum);
        else if (!args->wrong)
            *narrow = bits;
        else if (is_wide ? *wide != float_to_bits(sum) : *narrow != bits)
            store_relaxed(args->wrong, 1, system);
    }
}
