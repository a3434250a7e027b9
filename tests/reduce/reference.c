#include "reference.h"
#include <math.h>
#include <string.h>

/* The narrow types, as their specifications give them. */
static const struct narrow {
    int mantissa_bits, bias;
    unsigned sign, largest, nan;
    bool infinite, saturates;
} narrows[ELEMENTS] = {
    [ELEMENT_FLOAT16] = {10, 15, 0x8000, 0x7bff, 0x7fff, true, false},
    [ELEMENT_BFLOAT16] = {7, 127, 0x8000, 0x7f7f, 0x7fff, true, false},
    [ELEMENT_E4M3] = {3, 7, 0x80, 0x7e, 0x7f, false, true},
    [ELEMENT_E5M2] = {2, 15, 0x80, 0x7b, 0x7f, true, true},
    [ELEMENT_E4M3_FNUZ] = {3, 8, 0x80, 0x7f, 0x80, false, true},
    [ELEMENT_E5M2_FNUZ] = {2, 16, 0x80, 0x7f, 0x80, false, true},
};

/* The values of the positive encodings, which ascend. The one after the largest is read as if it were finite. */
static const double *magnitudes(enum element type)
{
    static double tables[ELEMENTS][0x8000];
    const struct narrow *narrow = &narrows[type];
    for (unsigned code = tables[type][1] == 0 ? narrow->largest + 1 : 0; code > 0; code--) {
        int one = 1 << narrow->mantissa_bits, exponent = code / one;
        double fraction = (double)(code % one) / one;
        tables[type][code] =
            exponent ? ldexp(1 + fraction, exponent - narrow->bias) : ldexp(fraction, 1 - narrow->bias);
    }
    return tables[type];
}

double reference_value(enum element type, uint64_t bits)
{
    union {
        uint64_t bits;
        float single;
        double wide;
    } as = {bits};
    if (type == ELEMENT_FLOAT32 || type == ELEMENT_FLOAT64)
        return type == ELEMENT_FLOAT32 ? as.single : as.wide;
    const struct narrow *narrow = &narrows[type];
    unsigned code = bits % narrow->sign;
    if (bits == narrow->nan || code > narrow->largest + narrow->infinite)
        return NAN;
    return (code > narrow->largest ? INFINITY : magnitudes(type)[code]) * (bits & narrow->sign ? -1 : 1);
}

static uint64_t nearest_narrow(enum element type, double value)
{
    const struct narrow *narrow = &narrows[type];
    const double *table = magnitudes(type);
    if (isnan(value))
        return narrow->nan;
    unsigned below = 0, above = narrow->largest + !narrow->saturates;
    while (above - below > 1)
        *(table[(below + above) / 2] <= fabs(value) ? &below : &above) = (below + above) / 2;
    double middle = (table[below] + table[above]) / 2;
    unsigned code = fabs(value) < middle || (fabs(value) == middle && below % 2 == 0) ? below : above;
    bool has_negative_zero = narrow->nan != narrow->sign;
    return signbit(value) && (code || has_negative_zero) ? code + narrow->sign : code;
}

uint64_t reference_nearest(enum element type, double value)
{
    uint64_t bits = 0;
    float single = (float)value;
    if (type == ELEMENT_FLOAT64)
        memcpy(&bits, &value, sizeof value);
    else if (type == ELEMENT_FLOAT32)
        memcpy(&bits, &single, sizeof single);
    else
        return nearest_narrow(type, value);
    return !isnan(value) ? bits : type == ELEMENT_FLOAT64 ? INT64_MAX : INT32_MAX;
}

static double float_step(enum reduce_op op, double a, double b)
{
    if (op == OP_SUM || op == OP_AVG)
        return a + b;
    if (op == OP_PROD)
        return a * b;
    if (isnan(a) || isnan(b))
        return isnan(a) ? b : a;
    bool a_is_lower = a < b || (a == b && signbit(a));
    return a_is_lower == (op == OP_MIN) ? a : b;
}

/* A double has over twice a float's digits, so rounding an operation's result to one and then the other is exact. */
static uint64_t reduce_floats(struct reduction how, const uint64_t *elements, int count)
{
    double total = reference_value(how.type, elements[0]);
    for (int i = 1; i <= count; i++) {
        if (i < count)
            total = float_step(how.op, total, reference_value(how.type, elements[i]));
        else if (how.op == OP_AVG)
            total /= ldexp(how.divisor, -how.headroom);
        if (how.type != ELEMENT_FLOAT64)
            total = (float)total;
    }
    return reference_nearest(how.type, total);
}

static __int128 integer_value(enum element type, unsigned __int128 bits)
{
    __int128 range = (__int128)1 << 8 * element_bytes(type), value = bits & (range - 1);
    bool is_signed = type == ELEMENT_INT8 || type == ELEMENT_INT32 || type == ELEMENT_INT64;
    return is_signed && value >= range / 2 ? value - range : value;
}

static uint64_t reduce_integers(struct reduction how, const uint64_t *elements, int count)
{
    __int128 a = integer_value(how.type, elements[0]);
    for (int i = 1; i < count; i++) {
        __int128 b = integer_value(how.type, elements[i]);
        unsigned __int128 results[OPS] = {
            [OP_SUM] = a + b,         [OP_PROD] = (unsigned __int128)a * b,
            [OP_MAX] = a > b ? a : b, [OP_MIN] = a < b ? a : b,
            [OP_AVG] = a + b,         [OP_AND] = a & b,
            [OP_OR] = a | b,          [OP_XOR] = a ^ b,
        };
        a = integer_value(how.type, results[how.op]);
    }
    return (uint64_t)(how.op == OP_AVG ? a / how.divisor : a) & UINT64_MAX >> (64 - 8 * element_bytes(how.type));
}

uint64_t reference_reduce(struct reduction how, const uint64_t *elements, int count)
{
    return element_is_integer(how.type) ? reduce_integers(how, elements, count) : reduce_floats(how, elements, count);
}
