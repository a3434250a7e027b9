/* Adds the residual to each row and normalises it. A block takes a row at a time. */
#include "base/rms_norm.h"
#include "kernels/reduce_copy_access.h"

enum { MOST_THREADS = 1024, FAN_IN = 16 };

DEVICE float load_float(const struct rms_norm *norm, const char *base, size_t i)
{
    unsigned bytes = element_bytes(norm->type);
    uint32_t bits = load_element(base, i * bytes, bytes);
    return bytes == 4                      ? bits_to_float(bits)
           : norm->type == ELEMENT_FLOAT16 ? half_to_float(bits)
                                           : bfloat_to_float(bits);
}

DEVICE void store_float(const struct rms_norm *norm, char *base, size_t i, float value)
{
    unsigned bytes = element_bytes(norm->type);
    struct accumulator acc = {{(lanes){float_to_bits(value)}}};
    store_element(base, i * bytes, bytes, FOR_COMMON_SHAPE(norm->type, acc_narrow(shape, norm->type, acc))[0]);
}

DEVICE float block_sum(float own)
{
    SHARED(float[MOST_THREADS], sums);
    unsigned thread = thread_index();
    (*sums)[thread] = own;
    for (unsigned stride = 1; stride < block_threads(); stride *= FAN_IN) {
        block_sync();
        for (unsigned i = 1; thread % (stride * FAN_IN) == 0 && i < FAN_IN && thread + i * stride < block_threads();
             i++)
            (*sums)[thread] += (*sums)[thread + i * stride];
    }
    block_sync();
    float total = (*sums)[0];
    /* Every thread reads it before the next row's sum begins. */
    block_sync();
    return total;
}

KERNEL(add_rms_norm, struct rms_norm, norm)
{
    for (size_t row = block_index(); row < norm->rows; row += grid_blocks()) {
        size_t start = row * norm->width * element_bytes(norm->type);
        char *data = norm->data + start, *residual = norm->residual + start;
        float squares = 0;
        for (size_t i = thread_index(); i < norm->width; i += block_threads()) {
            store_float(norm, residual, i, load_float(norm, data, i) + load_float(norm, residual, i));
            float rounded = load_float(norm, residual, i);
            squares += rounded * rounded;
        }
        float factor = 1 / __builtin_sqrtf(block_sum(squares) / (float)norm->width + norm->epsilon);
        for (size_t i = thread_index(); i < norm->width; i += block_threads())
            store_float(norm, data, i, load_float(norm, residual, i) * factor * load_float(norm, norm->weight, i));
    }
}
