/* Adds the residual to each row and normalises it. A row's squares are added in a fixed tree, so the bits depend on
 * neither the number of threads nor the buffers' alignment. */
#pragma once

#include "base/rms_norm.h"
#include "kernels/block.h"
#include "kernels/float_vectors.h"

enum {
    FAN_IN = 16,
    ROW_PARTS = FAN_IN * FAN_IN, /* a thread takes a part, whose vectors lie this many apart in a row */
    PART_BATCH = 2,              /* vectors of each array that it loads together */
    ROWS_AT_ONCE = 6,
};

struct row {
    char *data, *residual;
    size_t bytes;
};

// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_PART_BATCH(start, part, row)                               \
    NO_UNROLL for (size_t start = 16 * (size_t)(part); start < (row).bytes; \
                   start += (size_t)16 * ROW_PARTS * PART_BATCH)
#define FOR_EACH_IN_BATCH(v, at, start) \
    UNROLL for (size_t v = 0, at = (start); v < PART_BATCH; v++, at += (size_t)16 * ROW_PARTS)
// NOLINTEND(bugprone-macro-parentheses)

DEVICE struct row row_of(const struct rms_norm *norm, size_t number)
{
    size_t bytes = norm->width * element_bytes(norm->type);
    return (struct row){norm->data + number * bytes, norm->residual + number * bytes, bytes};
}

/* Gives the sum of the squares of the part's new residuals. */
DEVICE float add_residual(enum shape shape, struct row row, int part)
{
    lanes_f32 squares = {0};
    FOR_EACH_PART_BATCH(start, part, row) {
        vector16 data[PART_BATCH], residuals[PART_BATCH];
        FOR_EACH_IN_BATCH(v, at, start) {
            data[v] = load_vector(row.data, at, row.bytes);
            residuals[v] = load_vector(row.residual, at, row.bytes);
        }
        FOR_EACH_IN_BATCH(v, at, start) {
            lanes_f32 sums[MOST_PAIRS], terms[MOST_PAIRS];
            widen_vector(shape, data[v], sums);
            widen_vector(shape, residuals[v], terms);
            UNROLL
            for (int i = 0; i < vector_pairs(shape); i++)
                sums[i] += terms[i];
            vector16 rounded = narrow_vector(shape, sums);
            store_vector(row.residual, at, row.bytes, rounded);
            widen_vector(shape, rounded, sums);
            UNROLL
            for (int i = 0; i < vector_pairs(shape); i++)
                squares += sums[i] * sums[i];
        }
    }
    return squares[0] + squares[1];
}

DEVICE void scale_part(enum shape shape, struct row row, int part, const char *weight, float factor)
{
    FOR_EACH_PART_BATCH(start, part, row) {
        vector16 residuals[PART_BATCH], weights[PART_BATCH];
        FOR_EACH_IN_BATCH(v, at, start) {
            residuals[v] = load_vector(row.residual, at, row.bytes);
            weights[v] = load_vector(weight, at, row.bytes);
        }
        FOR_EACH_IN_BATCH(v, at, start) {
            lanes_f32 values[MOST_PAIRS], factors[MOST_PAIRS];
            widen_vector(shape, residuals[v], values);
            widen_vector(shape, weights[v], factors);
            UNROLL
            for (int i = 0; i < vector_pairs(shape); i++)
                values[i] = values[i] * factor * factors[i];
            store_vector(row.data, at, row.bytes, narrow_vector(shape, values));
        }
    }
}

DEVICE float sum_of_branch(const float *terms, int stride)
{
    float sum = 0;
    UNROLL
    for (int i = 0; i < FAN_IN; i++)
        sum += terms[i * stride];
    return sum;
}

DEVICE size_t rows_of_each(const struct rms_norm *norm, unsigned blocks)
{
    return (norm->rows - 1) / blocks + 1;
}

/* Those of block `number`, a few at a time so that many loads are in flight. */
DEVICE void normalize_rows(const struct rms_norm *norm, unsigned number, size_t each)
{
    SHARED(float[ROWS_AT_ONCE * ROW_PARTS], squares);
    SHARED(float[ROWS_AT_ONCE * FAN_IN], branches);
    size_t end = smaller((number + 1) * each, norm->rows);
    NO_UNROLL
    for (size_t first = number * each; first < end; first += ROWS_AT_ONCE) {
        int rows = (int)smaller(end - first, ROWS_AT_ONCE);
        FOR_EACH(i, rows * ROW_PARTS) {
            struct row row = row_of(norm, first + i / ROW_PARTS);
            (*squares)[i] = FOR_COMMON_SHAPE(norm->type, add_residual(shape, row, i % ROW_PARTS));
        }
        block_sync();
        FOR_EACH(i, rows * FAN_IN)
            (*branches)[i] = sum_of_branch(*squares + i / FAN_IN * ROW_PARTS + i % FAN_IN, FAN_IN);
        block_sync();
        FOR_EACH(i, rows * ROW_PARTS) {
            struct row row = row_of(norm, first + i / ROW_PARTS);
            float mean = sum_of_branch(*branches + i / ROW_PARTS * FAN_IN, 1) / (float)norm->width;
            float factor = 1 / __builtin_sqrtf(mean + norm->epsilon);
            FOR_COMMON_SHAPE(norm->type, scale_part(shape, row, i % ROW_PARTS, norm->weight, factor));
        }
    }
}
