/* Vectors of a common float type at fixed places in an array, for work whose result depends on which elements go
 * together. Unlike in reduce_copy_access.h, they cannot shift to suit the array's alignment. */
#pragma once

#include "kernels/reduce_copy_access.h"

enum { MOST_PAIRS = 4 };

DEVICE int vector_pairs(enum shape shape)
{
    return shape == SHAPE_FLOAT32 ? MOST_PAIRS / 2 : MOST_PAIRS;
}

/* To pairs of float32, in an order that narrow_vector undoes. */
DEVICE void widen_vector(enum shape shape, vector16 vector, lanes_f32 *pairs)
{
    int each = vector_pairs(shape) / 2;
    UNROLL
    for (int i = 0; i < 2 * each; i++)
        pairs[i] = (lanes_f32)acc_widen(shape, 0, (lanes)pack_of(vector, i / each)).part[i % each];
}

/* A NaN stays some NaN. Making it the canonical one would take most of the time. */
DEVICE vector16 narrow_vector(enum shape shape, const lanes_f32 *pairs)
{
    lanes packs[2];
    UNROLL
    for (int i = 0; i < 2; i++)
        packs[i] = shape == SHAPE_FLOAT32   ? (lanes)pairs[i]
                   : shape == SHAPE_FLOAT16 ? float16_narrow((lanes)pairs[2 * i], (lanes)pairs[2 * i + 1])
                                            : bfloat16_narrow((lanes)pairs[2 * i], (lanes)pairs[2 * i + 1]);
    return vector_of((uint64_t)packs[0], (uint64_t)packs[1]);
}

OUTLINED vector16 load_halves(const char *address, size_t bytes)
{
    vector16 vector = {0};
    UNROLL
    for (unsigned at = 0; at < 16; at += 2)
        vector[at / 4] |= at < bytes ? (uint32_t)load_element(address, at, 2) << at % 4 * 8 : 0;
    return vector;
}

OUTLINED void store_halves(char *address, size_t bytes, vector16 vector)
{
    UNROLL
    for (unsigned at = 0; at < 16; at += 2)
        if (at < bytes)
            store_element(address, at, 2, vector[at / 4] >> at % 4 * 8);
}

DEVICE bool is_whole_vector(const char *array, size_t at, size_t bytes)
{
    return __builtin_expect((uintptr_t)array % 16 == 0 && at + 16 <= bytes, 1);
}

/* `at` is a multiple of 16. Beyond its `bytes`, the array reads as zeros. */
DEVICE vector16 load_vector(const char *array, size_t at, size_t bytes)
{
    return is_whole_vector(array, at, bytes) ? load16(array + at)
           : at < bytes                      ? load_halves(array + at, bytes - at)
                                             : (vector16){0};
}

DEVICE void store_vector(char *array, size_t at, size_t bytes, vector16 vector)
{
    if (is_whole_vector(array, at, bytes))
        store16(array + at, vector);
    else if (at < bytes)
        store_halves(array + at, bytes - at, vector);
}
