#include "matrix/reference.h"
#include "harness/random.h"
#include <math.h>
#include <stdlib.h>
#include <string.h>

enum { MOST_RANKS = 256, FLOAT32 = 7 };

const struct type *type_at(int index, bool fnuz)
{
    static const struct type types[NTYPES + 2] = {
        {"int8", 1, true},
        {"uint8", 1},
        {"int32", 4, true},
        {"uint32", 4},
        {"int64", 8, true},
        {"uint64", 8},
        {"float16", 2, true, 5, 10},
        {"float32", 4, true, 8, 23},
        {"float64", 8, true, 11, 52},
        {"bfloat16", 2, true, 8, 7},
        {"e4m3", 1, true, 4, 3, SPECIALS_ONE_NAN},
        {"e5m2", 1, true, 5, 2},
        {"e4m3", 1, true, 4, 3, SPECIALS_FNUZ},
        {"e5m2", 1, true, 5, 2, SPECIALS_FNUZ},
    };
    return &types[fnuz && index >= NTYPES - 2 ? index + 2 : index];
}

const char *operation_name(enum operation operation)
{
    static const char *const names[] = {"sum", "prod", "max", "min", "avg", "premulsum", "and", "or", "xor", "copy"};
    return names[operation];
}

bool operation_applies(enum operation operation, const struct type *type)
{
    return operation < AND || operation == COPY || type->exponent_bits == 0;
}

static uint64_t low_bits(int count)
{
    return count >= 64 ? UINT64_MAX : (UINT64_C(1) << count) - 1;
}

/* Integers. */

static uint64_t truncated(const struct type *type, uint64_t value)
{
    return value & low_bits(8 * (int)type->bytes);
}

static __int128 widened(const struct type *type, uint64_t bits)
{
    bool negative = type->is_signed && bits >> (8 * type->bytes - 1);
    return (__int128)bits - (negative ? (__int128)1 << 8 * type->bytes : 0);
}

static uint64_t fold_integers(const struct type *type, enum operation operation, uint64_t a, uint64_t b)
{
    switch (operation) {
    case PROD:
        return truncated(type, a * b);
    case MAX:
        return widened(type, a) > widened(type, b) ? a : b;
    case MIN:
        return widened(type, a) < widened(type, b) ? a : b;
    case AND:
        return a & b;
    case OR:
        return a | b;
    case XOR:
        return a ^ b;
    default:
        return truncated(type, a + b);
    }
}

static uint64_t reduce_integers(const struct type *type, enum operation operation, const uint64_t *terms, int nranks)
{
    uint64_t result = terms[0];
    for (int rank = 1; rank < nranks; rank++)
        result = fold_integers(type, operation, result, terms[rank]);
    return operation == AVG ? truncated(type, (uint64_t)(widened(type, result) / nranks)) : result;
}

/* A product of odd numbers never becomes 0, and each rank must matter to an AND or an OR. */
static uint64_t pick_integer(const struct type *type, enum operation operation, int nranks, uint64_t *random)
{
    uint64_t bits = random_bits(random);
    for (int thinned = 1; thinned < nranks && (operation == AND || operation == OR); thinned *= 2)
        bits &= random_bits(random);
    return truncated(type, operation == AND ? ~bits : operation == PROD ? bits | 1 : bits);
}

/* Floats. */

static int exponent_bias(const struct type *type)
{
    return (1 << (type->exponent_bits - 1)) - (type->specials != SPECIALS_FNUZ);
}

static uint64_t sign_bit(const struct type *type)
{
    return UINT64_C(1) << (8 * type->bytes - 1);
}

static uint64_t largest_finite(const struct type *type)
{
    if (type->specials == SPECIALS_IEEE)
        return sign_bit(type) - 2 - low_bits(type->fraction_bits);
    return sign_bit(type) - 1 - (type->specials == SPECIALS_ONE_NAN);
}

static double decode(const struct type *type, uint64_t bits)
{
    uint64_t magnitude = bits & (sign_bit(type) - 1), fraction = bits & low_bits(type->fraction_bits);
    int exponent = (int)(magnitude >> type->fraction_bits);
    double sign = bits & sign_bit(type) ? -1 : 1;
    if (type->specials == SPECIALS_FNUZ && bits == sign_bit(type))
        return NAN;
    if (magnitude > largest_finite(type))
        return fraction ? NAN : sign * INFINITY;
    if (exponent)
        fraction += UINT64_C(1) << type->fraction_bits;
    return sign * ldexp((double)fraction, (exponent ? exponent : 1) - exponent_bias(type) - type->fraction_bits);
}

/* To the nearest, ties to even; fp8 saturates. The value is not a NaN. */
static uint64_t encode(const struct type *type, double value)
{
    uint64_t magnitude = UINT64_MAX;
    if (isfinite(value)) {
        int lowest = 1 - exponent_bias(type);
        int exponent = value != 0 && ilogb(value) > lowest ? ilogb(value) : lowest;
        magnitude = (uint64_t)(exponent - lowest) * (low_bits(type->fraction_bits) + 1) +
                    (uint64_t)nearbyint(ldexp(fabs(value), type->fraction_bits - exponent));
    }
    if (magnitude > largest_finite(type))
        magnitude = largest_finite(type) + (type->bytes > 1);
    bool negative = signbit(value) && (magnitude || type->specials != SPECIALS_FNUZ);
    return magnitude | (negative ? sign_bit(type) : 0);
}

double element_value(const struct type *type, uint64_t bits)
{
    return type->exponent_bits ? decode(type, bits) : (double)widened(type, bits);
}

static double accumulated(const struct type *type, double value)
{
    return type->bytes == 8 ? value : (float)value;
}

static bool below(double a, double b)
{
    return a < b || (a == b && signbit(a) && !signbit(b));
}

static uint64_t reduce_floats(const struct type *type, enum operation operation, const uint64_t *terms, int nranks)
{
    double result = decode(type, terms[0]);
    for (int rank = 1; rank < nranks; rank++) {
        double term = decode(type, terms[rank]);
        if (operation != MAX && operation != MIN)
            result = accumulated(type, operation == PROD ? result * term : result + term);
        else if (isnan(result) || (operation == MAX ? below(result, term) : below(term, result)))
            result = term;
    }
    return encode(type, operation == AVG ? accumulated(type, result / nranks) : result);
}

static double either_sign(double value, uint64_t *random)
{
    return random_one_in(random, 2) ? value : -value;
}

/* In [1, 2), with all the digits that the type has. */
static double pick_significand(const struct type *type, uint64_t *random)
{
    return 1 + ldexp((double)(random_bits(random) & low_bits(type->fraction_bits)), -type->fraction_bits);
}

/* One rank has a number, so the result is never a NaN, whose bits are not the operator's to decide. */
static void pick_extremes(const struct type *type, int nranks, uint64_t *random, uint64_t *inputs)
{
    bool zeros = random_one_in(random, 16);
    int numeric = (int)random_below(random, nranks);
    for (int rank = 0; rank < nranks; rank++) {
        do {
            inputs[rank] = truncated(type, random_bits(random));
            if (zeros)
                inputs[rank] &= sign_bit(type);
            else if (random_one_in(random, 16))
                inputs[rank] |= sign_bit(type) - 1;
        } while ((rank == numeric && isnan(decode(type, inputs[rank]))) ||
                 (type->bytes == 1 && isinf(decode(type, inputs[rank]))));
    }
}

/* Signs, but for two ranks that double or halve, and as many full significands as the accumulator has room for. */
static void pick_factors(const struct type *type, int full, int nranks, uint64_t *random, double *values)
{
    for (int rank = 0; rank < nranks; rank++)
        values[rank] = either_sign(1, random);
    for (int i = 0; i < 2; i++)
        values[random_below(random, nranks)] *= random_one_in(random, 2) ? 2 : 0.5;
    int first = (int)random_below(random, nranks);
    for (int i = 0; i < full && i < nranks; i++)
        values[(first + i) % nranks] *= pick_significand(type, random);
}

/* Multiples of one unit, whose magnitudes add up to no more than the type holds exactly. */
static void pick_addends(const struct type *type, int nranks, uint64_t *random, double *values)
{
    uint64_t left = UINT64_C(2) << type->fraction_bits;
    int unit = (int)random_below(random, 4) - type->fraction_bits;
    int first = (int)random_below(random, nranks);
    for (int i = 0; i < nranks; i++) {
        uint64_t share = left / (nranks - i), units = random_below(random, (share ? share : left > 0) + 1);
        left -= units;
        values[(first + i) % nranks] = either_sign(ldexp((double)units, unit), random);
    }
}

static void pick_floats(const struct tables *tables, enum operation operation, enum inputs kind, int nranks,
                        uint64_t *random, uint64_t *inputs)
{
    const struct type *type = tables->type;
    if (operation == MAX || operation == MIN) {
        pick_extremes(type, nranks, random, inputs);
        return;
    }
    double values[MOST_RANKS];
    if (operation == PROD && kind != INPUTS_ORDERED) {
        pick_factors(type, kind == INPUTS_EXACT ? 1 : 24 / (type->fraction_bits + 1), nranks, random, values);
    } else if (kind == INPUTS_EXACT) {
        pick_addends(type, nranks, random, values);
        for (int rank = 0; rank < nranks && operation == PREMULSUM; rank++)
            values[rank] /= decode(type, tables->factors[rank]);
    } else {
        int octaves = kind == INPUTS_ORDERED && operation != PROD && type->bytes > 1 ? 12 : 3;
        for (int rank = 0; rank < nranks; rank++) {
            int exponent = (int)random_below(random, octaves) - octaves / 2;
            values[rank] = either_sign(ldexp(pick_significand(type, random), exponent), random);
        }
    }
    for (int rank = 0; rank < nranks; rank++)
        inputs[rank] = encode(type, values[rank]);
}

static uint64_t pick_premultiplier(const struct type *type, enum inputs kind, int rank, uint64_t *random)
{
    static const double exact[] = {2, -1, 0.5, -2, 1, -0.5};
    if (!type->exponent_bits)
        return truncated(type, random_bits(random) | 1);
    return encode(type, kind == INPUTS_EXACT ? exact[rank % 6] : either_sign(pick_significand(type, random), random));
}

/* One operation on two elements, rounded to their type. */
static uint64_t combine(const struct type *type, enum operation operation, uint64_t a, uint64_t b)
{
    if (!type->exponent_bits)
        return fold_integers(type, operation, a, b);
    if (isnan(decode(type, a) + decode(type, b)))
        return 0;
    return reduce_floats(type, operation, (uint64_t[]){a, b}, 2);
}

static void store(const struct type *type, char *tables, int table, int index, uint64_t bits)
{
    memcpy(tables + ((size_t)table * PERIOD + index) * type->bytes, &bits, type->bytes);
}

struct tables tables_make(const struct type *type, enum operation operation, enum inputs inputs, int nranks,
                          uint64_t seed)
{
    struct tables tables = {type, calloc(nranks, PERIOD * type->bytes), calloc(PERIOD, type->bytes),
                            calloc(nranks, PERIOD * type->bytes), calloc(nranks, sizeof(uint64_t))};
    if (!tables.inputs || !tables.result || !tables.biased || !tables.factors || nranks < 1 || nranks > MOST_RANKS)
        abort();
    if (inputs == INPUTS_ROUND_ONCE && type->bytes >= type_at(FLOAT32, false)->bytes)
        inputs = INPUTS_EXACT;
    for (int rank = 0; rank < nranks; rank++)
        tables.factors[rank] = pick_premultiplier(type, inputs, rank, &seed);

    bool floating = type->exponent_bits && operation != COPY;
    for (int index = 0; index < PERIOD; index++) {
        uint64_t picked[MOST_RANKS], terms[MOST_RANKS];
        if (floating)
            pick_floats(&tables, operation, inputs, nranks, &seed, picked);
        for (int rank = 0; rank < nranks; rank++) {
            if (!floating)
                picked[rank] = pick_integer(type, operation, nranks, &seed);
            store(type, tables.inputs, rank, index, picked[rank]);
            terms[rank] =
                operation == PREMULSUM ? combine(type, PROD, picked[rank], tables.factors[rank]) : picked[rank];
        }
        if (operation == COPY)
            continue;
        uint64_t result = (floating ? reduce_floats : reduce_integers)(type, operation, terms, nranks);
        store(type, tables.result, 0, index, result);
        for (int rank = 0; rank < nranks; rank++)
            store(type, tables.biased, rank, index, combine(type, SUM, result, picked[rank]));
    }
    return tables;
}

void tables_free(struct tables *tables)
{
    free(tables->inputs);
    free(tables->result);
    free(tables->biased);
    free(tables->factors);
}
