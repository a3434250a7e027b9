#include "values.h"
#include "kernels/intrinsics.h"

DEVICE uint64_t bits_of(enum element type, int value)
{
    switch (type) {
    case ELEMENT_FLOAT16:
        return float_to_half((float)value);
    case ELEMENT_BFLOAT16:
        return float_to_bfloat((float)value);
    case ELEMENT_FLOAT32:
        return float_to_bits((float)value);
    case ELEMENT_FLOAT64:
        return __builtin_bit_cast(uint64_t, (double)value);
    default:
        return value;
    }
}

/* Inputs are whole numbers below 8, so that sums of up to 32 are exact in every type, in any order. */
KERNEL(values, struct values, args)
{
    size_t step = (size_t)grid_blocks() * block_threads(), bytes = element_bytes(args->type);
    for (size_t i = block_index() * block_threads() + thread_index(); i < args->count; i += step) {
        int result = 0;
        for (int rank = args->first_rank; rank < args->first_rank + args->nranks; rank++) {
            uint64_t hash = ((args->first + i) * 64 + rank + 1) * 0x9e3779b97f4a7c15;
            int value = (int)((hash ^ hash >> 31) * 0xbf58476d1ce4e5b9 >> 61);
            result = args->op == OP_SUM ? result + value : value > result ? value : result;
        }
        uint64_t bits = bits_of(args->type, result);
        uint8_t *element = (uint8_t *)args->buffer + i * bytes;
        for (size_t at = 0; at < bytes; at++, bits >>= 8) {
            if (!args->wrong)
                element[at] = (uint8_t)bits;
            else if (element[at] != (uint8_t)bits)
                store_relaxed(args->wrong, 1, system);
        }
    }
}
