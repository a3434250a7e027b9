/* What follows an all-reduce that is not fused: the residual and RMSNorm, tuned for one width. A row stays in
 * registers, and each thread reads and writes one vector of each array. */
#include "row_norm.h"
#include "base/rms_norm.h"
#include "kernels/intrinsics.h"

DEVICE float element_of(vector16 vector, int i)
{
    return bfloat_to_float(vector[i / 2] >> i % 2 * 16);
}

DEVICE float block_sum(float own)
{
    enum { COLUMNS = 32 };
    SHARED(float[NORM_THREADS + COLUMNS], sums);
    float *columns = *sums + NORM_THREADS, column = 0, total = 0;
    (*sums)[thread_index()] = own;
    block_sync();
    if (thread_index() < COLUMNS) {
        UNROLL
        for (int i = 0; i < NORM_THREADS; i += COLUMNS)
            column += (*sums)[i + thread_index()];
        columns[thread_index()] = column;
    }
    block_sync();
    UNROLL
    for (int i = 0; i < COLUMNS; i++)
        total += columns[i];
    return total;
}

KERNEL(row_norm, struct rms_norm, norm)
{
    size_t at = 16 * ((size_t)block_index() * NORM_THREADS + thread_index());
    vector16 data = load16(norm->data + at), residual = load16(norm->residual + at);
    vector16 weight = load16(norm->weight + 16 * (size_t)thread_index());
    float squares = 0;
    UNROLL
    for (int i = 0; i < 8; i += 2) {
        residual[i / 2] = floats_to_bfloat2(element_of(data, i) + element_of(residual, i),
                                            element_of(data, i + 1) + element_of(residual, i + 1));
        float low = element_of(residual, i), high = element_of(residual, i + 1);
        squares += low * low + high * high;
    }
    store16(norm->residual + at, residual);
    float factor = 1 / __builtin_sqrtf(block_sum(squares) / NORM_WIDTH + norm->epsilon);
    UNROLL
    for (int i = 0; i < 8; i += 2)
        data[i / 2] = floats_to_bfloat2(element_of(residual, i) * factor * element_of(weight, i),
                                        element_of(residual, i + 1) * factor * element_of(weight, i + 1));
    store16(norm->data + at, data);
}
