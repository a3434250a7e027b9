/* The host's loops that take floats a block at a time, in order: compression, and RMSNorm. A block has the same length
 * at every vector width, so that all give the same bits. */
#pragma once

#include "base/util.h"
#include "reduce/arithmetic.h"
#include "reduce/compression.h"
#include "reduce/reduce.h"
#include <math.h>

enum { BLOCK_VECTORS = COMPRESSED_BLOCK * sizeof(float) / LANES_BYTES };
#define FOR_EACH_VECTOR(v) _Pragma("GCC unroll 8") for (int v = 0; v < BLOCK_VECTORS; v++) // NOLINT(*-parentheses)

/* Compilers change the width of elements best in a plain loop. */
#define FOR_EACH_ELEMENT(i) for (int i = 0; i < COMPRESSED_BLOCK; i++) // NOLINT(*-parentheses)

typedef lanes loose_lanes __attribute__((aligned(1), may_alias));
typedef uint16_t loose_half __attribute__((may_alias));

union floats {
    lanes_f32 vectors[BLOCK_VECTORS];
    lanes bits[BLOCK_VECTORS];
    float each[COMPRESSED_BLOCK];
    int32_t words[COMPRESSED_BLOCK];
};

/* The block that starts at element `at`, with zeros beyond element `count`. */
INLINED union floats load_floats(enum element type, const char *base, size_t at, size_t count)
{
    union floats block;
    char padded[sizeof block] __attribute__((aligned(sizeof(float))));
    const char *from = base + at * element_bytes(type);
    if (count - at < COMPRESSED_BLOCK)
        from = memcpy(memset(padded, 0, sizeof padded), from, (count - at) * element_bytes(type));
    if (type == ELEMENT_FLOAT32) {
        FOR_EACH_VECTOR(v)
            block.bits[v] = ((const loose_lanes *)from)[v];
        return block;
    }
    FOR_EACH_ELEMENT(i)
        block.words[i] = ((const loose_half *)from)[i];
    FOR_EACH_VECTOR(v)
        block.bits[v] = type == ELEMENT_FLOAT16 ? float_decode(float16_format(), block.bits[v]) : block.bits[v] << 16;
    return block;
}

INLINED void store_floats(enum element type, char *base, size_t at, size_t count, union floats block)
{
    char padded[sizeof block] __attribute__((aligned(sizeof(float))));
    char *place = base + at * element_bytes(type), *to = count - at < COMPRESSED_BLOCK ? padded : place;
    FOR_EACH_VECTOR(v) {
        lanes bits = float32_canonical(block.bits[v]);
        if (type == ELEMENT_FLOAT32)
            ((loose_lanes *)to)[v] = bits;
        else if (type == ELEMENT_FLOAT16)
            block.bits[v] = float_encode(float16_format(), bits);
        else
            block.bits[v] = CHOOSE(float32_is_nan(bits), bits >> 16, round_off_bits(bits, 16));
    }
    if (type != ELEMENT_FLOAT32)
        FOR_EACH_ELEMENT(i)
            ((loose_half *)to)[i] = (uint16_t)block.words[i];
    if (to != place)
        memcpy(place, to, (count - at) * element_bytes(type));
}

INLINED void encode_block(enum element type, union floats block, uint8_t *out)
{
    int32_t largest = 0;
    FOR_EACH_ELEMENT(i) {
        int32_t finite = finite_magnitude(block.words[i]);
        largest = MAX(largest, finite);
    }
    int exponent = out[COMPRESSED_BLOCK] = (uint8_t)scale_exponent(type, largest);
    FOR_EACH_VECTOR(v)
        block.bits[v] = encode_lanes(block.vectors[v], exponent, false);
    FOR_EACH_ELEMENT(i)
        out[i] = (uint8_t)block.words[i];
}

INLINED union floats decode_block(const uint8_t *in)
{
    union floats block;
    FOR_EACH_ELEMENT(i)
        block.words[i] = (int8_t)in[i]; // NOLINT(*-signed-char-misuse)
    FOR_EACH_VECTOR(v)
        block.vectors[v] = decode_lanes((lanes_i32)block.bits[v], in[COMPRESSED_BLOCK], false);
    return block;
}

static void compress(enum element type, const void *in, uint8_t *out, size_t count)
{
    for (size_t at = 0; at < count; at += COMPRESSED_BLOCK)
        encode_block(type, load_floats(type, in, at, count), out + compressed_bytes(at));
}

static void expand(enum element type, const uint8_t *in, void *out, size_t count)
{
    for (size_t at = 0; at < count; at += COMPRESSED_BLOCK)
        store_floats(type, out, at, count, decode_block(in + compressed_bytes(at)));
}

static void quantize(enum element type, const void *in, void *out, size_t count)
{
    enum { BLOCKS = 32, RUN = BLOCKS * COMPRESSED_BLOCK };
    uint8_t codes[RUN + BLOCKS];
    for (size_t at = 0; at < count; at += RUN) {
        compress(type, (const char *)in + at * element_bytes(type), codes, MIN(count - at, RUN));
        expand(type, codes, (char *)out + at * element_bytes(type), MIN(count - at, RUN));
    }
}

static void normalize_row(const struct rms_norm *norm, const void *residual, void *out)
{
    union floats squares = {0};
    for (size_t at = 0; at < norm->width; at += COMPRESSED_BLOCK) {
        union floats block = load_floats(norm->type, residual, at, norm->width);
        FOR_EACH_VECTOR(v)
            squares.vectors[v] += block.vectors[v] * block.vectors[v];
    }
    float total = 0;
    FOR_EACH_ELEMENT(i)
        total += squares.each[i];
    float factor = 1 / sqrtf(total / (float)norm->width + norm->epsilon);
    for (size_t at = 0; at < norm->width; at += COMPRESSED_BLOCK) {
        union floats block = load_floats(norm->type, residual, at, norm->width);
        union floats weights = load_floats(norm->type, norm->weight, at, norm->width);
        FOR_EACH_VECTOR(v)
            block.vectors[v] = block.vectors[v] * factor * weights.vectors[v];
        store_floats(norm->type, out, at, norm->width, block);
    }
}
