#include "pattern.h"
#include "common/tool.h"
#include "options.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

/* A reduction's table costs time for each rank, so it is the shorter. */
enum { COPY_PERIOD = 65521, REDUCTION_PERIOD = 4093 };

static const struct {
    int fraction_bits, bias;
} formats[ELEMENTS] = {
    [ELEMENT_FLOAT16] = {10, 15},  [ELEMENT_FLOAT32] = {23, 127}, [ELEMENT_FLOAT64] = {52, 1023},
    [ELEMENT_BFLOAT16] = {7, 127}, [ELEMENT_E4M3] = {3, 7},       [ELEMENT_E5M2] = {2, 15},
    [ELEMENT_E4M3_FNUZ] = {3, 8},  [ELEMENT_E5M2_FNUZ] = {2, 16},
};

/* One element of a reduction. */
struct column {
    enum element type;
    int op, nranks;
    uint64_t seed;
};

static uint64_t scramble(uint64_t seed, uint64_t index)
{
    return hash_mix(hash_mix(hash_mix(seed, 1), index), seed);
}

static bool is_signed(enum element type)
{
    return type != ELEMENT_UINT8 && type != ELEMENT_UINT32 && type != ELEMENT_UINT64;
}

/* For values within the type's range. Written apart from the library's conversions, which it checks. */
static uint64_t encode(enum element type, double value)
{
    if (element_is_integer(type) || value == 0)
        return (uint64_t)(int64_t)value;
    int fraction_bits = formats[type].fraction_bits, bias = formats[type].bias;
    int exponent = MAX(ilogb(value), 1 - bias);
    uint64_t significand = llrint(ldexp(fabs(value), fraction_bits - exponent));
    uint64_t sign = (uint64_t)(value < 0) << (8 * element_bytes(type) - 1);
    return sign | (((uint64_t)(exponent + bias - 1) << fraction_bits) + significand);
}

static int factor_of(int rank)
{
    return 2 - rank % 2;
}

uint64_t pattern_factor(enum element type, int rank)
{
    return encode(type, factor_of(rank));
}

/* The type holds every whole number up to this. */
static int64_t exact_limit(enum element type)
{
    int bits = element_is_integer(type) ? 8 * (int)element_bytes(type) - 2 : formats[type].fraction_bits + 1;
    return (int64_t)1 << MIN(bits, 48);
}

static bool average_is_inexact(const struct column *column)
{
    return column->op == OP_AVG && !element_is_integer(column->type) &&
           (!powerof2(column->nranks) || column->nranks > 64);
}

/* Integers wrap, so they take any bits. An average does not, since a library may sum it in a wider type. */
static bool takes_any_bits(const struct column *column)
{
    return element_is_integer(column->type) && column->op != OP_AVG && column->op != OP_MAX && column->op != OP_MIN;
}

static uint64_t bits_of(const struct column *column, int rank)
{
    return scramble(column->seed, rank) | (column->op == OP_PROD);
}

/* Where a narrow type has room for only a few ranks' values, the ranks take turns from element to element. */
static double value_of(const struct column *column, int rank)
{
    uint64_t random = scramble(column->seed, rank);
    int turn = (rank + column->seed % column->nranks) % column->nranks;
    /* An average's terms have one sign, or most integer results would be 0. */
    int sign = is_signed(column->type) && (column->op == OP_AVG ? column->seed : random) >> 63 ? -1 : 1;
    /* Whole numbers up to 126 are exact in 8 bits too. */
    int64_t limit = column->op > OP_MULSUM ? 120 : exact_limit(column->type);
    if (column->op == OP_PROD)
        return sign * (turn == 0 ? 3 + 2 * (double)(random % 3) : turn < 3 ? ldexp(1, (int)(random % 4) - 1) : 1);
    if (column->op == OP_MAX || column->op == OP_MIN) {
        /* Unsigned values lie around the top bit, and signed ones around 0, to expose the wrong comparison. */
        int64_t middle = is_signed(column->type) ? 0 : 2 * limit;
        int64_t winner = middle - limit / 2 + (int64_t)((column->seed >> 8) % limit);
        int64_t margin = turn == 0 ? 0 : 1 + (int64_t)(random % (limit / 2));
        return (double)(column->op == OP_MAX ? winner - margin : winner + margin);
    }
    /* Two powers of two: scaling each by a rounded 1/n, as NCCL does, ends within two units. */
    if (average_is_inexact(column))
        return turn < 2 ? ldexp(sign, (int)(random % 6) + 1) : 0;
    if (column->op == OP_MULSUM)
        limit /= 2;
    int64_t contributors = MIN(column->nranks, MAX(limit / 4, 2));
    return turn < contributors ? sign * (double)(1 + random % (limit / contributors)) : 0;
}

static uint64_t input_of(const struct column *column, int rank)
{
    return takes_any_bits(column) ? bits_of(column, rank) : encode(column->type, value_of(column, rank));
}

/* The residual brings each sum to 4 or -4, so any row's root mean square is 4. */
enum { NORM_MAGNITUDE = 4, NORM_WEIGHT = 3 };

static int normalized(const struct column *column)
{
    return column->seed >> 40 & 1 ? 1 : -1;
}

static uint64_t residual_of(const struct column *column)
{
    double residual = normalized(column) * NORM_MAGNITUDE;
    for (int rank = 0; rank < column->nranks; rank++)
        residual -= value_of(column, rank);
    return encode(column->type, residual);
}

static uint64_t result_of(const struct column *column)
{
    int op = column->op;
    if (op == OP_RMS_NORM)
        return encode(column->type, normalized(column) * NORM_WEIGHT);
    if (takes_any_bits(column)) {
        uint64_t total = op == OP_PROD;
        for (int rank = 0; rank < column->nranks; rank++) {
            uint64_t bits = bits_of(column, rank) * (op == OP_MULSUM ? factor_of(rank) : 1);
            total = op == OP_PROD ? total * bits : total + bits;
        }
        return total;
    }
    double total = op == OP_PROD ? 1 : op == OP_MAX ? -INFINITY : op == OP_MIN ? INFINITY : 0;
    for (int rank = 0; rank < column->nranks; rank++) {
        double value = value_of(column, rank) * (op == OP_MULSUM ? factor_of(rank) : 1);
        total = op == OP_PROD  ? total * value
                : op == OP_MAX ? fmax(total, value)
                : op == OP_MIN ? fmin(total, value)
                               : total + value;
    }
    return encode(column->type, op == OP_AVG ? total / column->nranks : total);
}

static void store(const struct pattern *pattern, char *table, size_t index, uint64_t bits)
{
    memcpy(table + index * pattern->element_bytes, &bits, pattern->element_bytes);
    memcpy(table + (index + pattern->period) * pattern->element_bytes, &bits, pattern->element_bytes);
}

void pattern_create(struct pattern *pattern, enum element type, int op, int rank, int nranks)
{
    bool copies = op == NO_REDUCTION;
    struct column column = {type, op, nranks};
    size_t period = copies ? COPY_PERIOD : REDUCTION_PERIOD, bytes = 2 * period * element_bytes(type);
    char *tables = allocate(6, bytes);
    *pattern = (struct pattern){element_bytes(type),
                                period,
                                copies ? 7919 : 0,
                                average_is_inexact(&column) ? 2 : 0,
                                tables,
                                tables + bytes,
                                tables + 2 * bytes,
                                tables + 3 * bytes,
                                tables + 4 * bytes,
                                tables + 5 * bytes};
    for (size_t i = 0; i < period; i++) {
        column.seed = scramble(type * 8 + op, i);
        uint64_t result = copies ? column.seed : result_of(&column);
        store(pattern, pattern->input, i, copies ? result : input_of(&column, rank));
        store(pattern, pattern->result, i, result);
        store(pattern, pattern->poison, i, ~result);
        if (op == OP_RMS_NORM) {
            store(pattern, pattern->residual, i, residual_of(&column));
            store(pattern, pattern->new_residual, i, encode(type, normalized(&column) * NORM_MAGNITUDE));
            store(pattern, pattern->weight, i, encode(type, NORM_WEIGHT));
        }
    }
}

void pattern_destroy(struct pattern *pattern)
{
    free(pattern->input);
}

size_t pattern_count_wrong(const struct pattern *pattern, const char *table, size_t start, const char *data,
                           size_t count)
{
    size_t bytes = pattern->element_bytes, wrong = 0;
    const char *expected = table + start % pattern->period * bytes;
    for (size_t run; (run = MIN(count, pattern->period)); count -= run, data += run * bytes) {
        if (memcmp(data, expected, run * bytes) == 0)
            continue;
        for (size_t i = 0; i < run; i++) {
            uint64_t got = 0, wanted = 0;
            memcpy(&got, data + i * bytes, bytes);
            memcpy(&wanted, expected + i * bytes, bytes);
            wrong += MAX(got, wanted) - MIN(got, wanted) > pattern->tolerance;
        }
    }
    return wrong;
}
