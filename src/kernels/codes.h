/* A thread's compressed block: 32 values, or their codes, in registers.
 *
 * In memory, a piece of n such blocks is the first 16 codes of each, then the other 16 of each, and then the n
 * exponents. So each access of a wave is one run of whole cache lines, which is what PCIe needs. */
#pragma once

#include "kernels/float_vectors.h"
#include "reduce/compression.h"

enum { BLOCK_PAIRS = COMPRESSED_BLOCK / 2, CODE_WORDS = COMPRESSED_BLOCK / 4 };

struct values {
    lanes_f32 pairs[BLOCK_PAIRS];
};

struct codes {
    vector16 halves[2];
    int exponent;
};

/* Block `number` of the `count` in a piece of `bytes`, as the application's type holds it. */
struct block_place {
    unsigned number, count, bytes;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_PAIR(i) UNROLL for (int i = 0; i < BLOCK_PAIRS; i++)
#define FOR_EACH_VECTOR(v, shape) UNROLL for (int v = 0; v < BLOCK_PAIRS / vector_pairs(shape); v++)
// NOLINTEND(bugprone-macro-parentheses)

DEVICE unsigned values_offset(enum shape shape, struct block_place place)
{
    return place.number * COMPRESSED_BLOCK * (shape == SHAPE_FLOAT32 ? 4 : 2);
}

DEVICE void load_values(enum shape shape, const char *piece, struct block_place place, struct values *values)
{
    unsigned at = values_offset(shape, place);
    vector16 vectors[BLOCK_PAIRS / 2];
    FOR_EACH_VECTOR(v, shape)
        vectors[v] = load_vector(piece + at, 16 * (size_t)v, place.bytes - at);
    FOR_EACH_VECTOR(v, shape)
        widen_vector(shape, vectors[v], &values->pairs[v * vector_pairs(shape)]);
}

DEVICE void store_values(enum shape shape, char *piece, struct block_place place, const struct values *values)
{
    unsigned at = values_offset(shape, place);
    FOR_EACH_VECTOR(v, shape)
        store_vector(piece + at, 16 * (size_t)v, place.bytes - at,
                     narrow_vector(shape, &values->pairs[v * vector_pairs(shape)]));
}

/* To the type, so that what overflows it becomes infinite, and what the codes stand for is exact in it. */
DEVICE void round_values(enum shape shape, struct values *values)
{
    FOR_EACH_VECTOR(v, shape) {
        lanes_f32 *pairs = &values->pairs[v * vector_pairs(shape)];
        if (shape != SHAPE_FLOAT32)
            widen_vector(shape, narrow_vector(shape, pairs), pairs);
    }
}

DEVICE struct codes load_codes(const char *piece, struct block_place place)
{
    return (struct codes){{load16(piece + 16 * place.number), load16(piece + 16 * (place.count + place.number))},
                          (int)load_element(piece, COMPRESSED_BLOCK * place.count + place.number, 1)};
}

DEVICE void store_codes(char *piece, struct block_place place, struct codes codes)
{
    store16(piece + 16 * place.number, codes.halves[0]);
    store16(piece + 16 * (place.count + place.number), codes.halves[1]);
    store_element(piece, COMPRESSED_BLOCK * place.count + place.number, 1, codes.exponent);
}

DEVICE int32_t largest_magnitude(const struct values *values, bool of_finite)
{
    int32_t largest = 0;
    UNROLL
    for (int i = 0; i < COMPRESSED_BLOCK; i++) {
        int32_t bits = (int32_t)float_to_bits(values->pairs[i / 2][i % 2]);
        largest = __builtin_elementwise_max(largest, of_finite ? finite_magnitude(bits) : bits & FLOAT32_MAGNITUDE);
    }
    return largest;
}

DEVICE struct codes encode_as(const struct values *values, int exponent, bool ordinary)
{
    struct codes codes = {.exponent = exponent};
    FOR_EACH_PAIR(i) {
        lanes pair = encode_lanes(values->pairs[i], exponent, ordinary) & 0xff;
        codes.halves[i / 8][i / 2 % 4] |= (pair[0] | pair[1] << 8) << i % 2 * 16;
    }
    return codes;
}

DEVICE struct codes encode(enum element type, const struct values *values)
{
    int32_t largest = largest_magnitude(values, false);
    if (__builtin_expect(largest < ordinary_limit(type), 1))
        return encode_as(values, scale_exponent(type, largest), true);
    return encode_as(values, scale_exponent(type, largest_magnitude(values, true)), false);
}

/* The three special codes are neighbours, so this turns them into the bytes 0 to 2 and looks for a borrow. */
DEVICE bool are_ordinary(struct codes codes)
{
    lanes borrows = {0};
    UNROLL
    for (int i = 0; i < CODE_WORDS / 2; i++) {
        lanes moved =
            bytes_add((lanes)pack_of(codes.halves[i / 2], i % 2), lanes_of((256 - INFINITY_CODE) * 0x01010101U));
        borrows |= (moved - 0x03030303) & ~moved;
    }
    return !((borrows[0] | borrows[1]) & 0x80808080);
}

DEVICE lanes_i32 pair_of_codes(uint32_t word, int half)
{
    return (lanes_i32){(int8_t)(word >> 16 * half), (int8_t)(word >> (16 * half + 8))};
}

/* Unrolled, this rare case would take registers from the usual one. So each turn takes the first word and rotates. */
DEVICE void add_special(struct codes codes, struct values *sums)
{
    NO_UNROLL
    for (int turn = 0; turn < CODE_WORDS; turn++) {
        lanes_f32 done[2];
        UNROLL
        for (int i = 0; i < 2; i++)
            done[i] = sums->pairs[i] + decode_lanes(pair_of_codes(codes.halves[0][0], i), codes.exponent, false);
        FOR_EACH_PAIR(i)
            sums->pairs[i] = i + 2 < BLOCK_PAIRS ? sums->pairs[i + 2] : done[i % 2];
        codes.halves[0] = __builtin_shufflevector(codes.halves[0], codes.halves[1], 1, 2, 3, 4);
        codes.halves[1] = __builtin_shufflevector(codes.halves[1], codes.halves[1], 1, 2, 3, 0);
    }
}

DEVICE void add_decoded(struct codes codes, struct values *sums)
{
    if (__builtin_expect(!are_ordinary(codes), 0))
        return add_special(codes, sums);
    FOR_EACH_PAIR(i)
        sums->pairs[i] += decode_lanes(pair_of_codes(codes.halves[i / 8][i / 2 % 4], i % 2), codes.exponent, true);
}

/* Adding -0 changes nothing. */
DEVICE void clear_values(struct values *values)
{
    FOR_EACH_PAIR(i)
        values->pairs[i] = (lanes_f32){-0.0F, -0.0F};
}
