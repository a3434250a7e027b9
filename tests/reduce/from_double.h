/* Makes the elements that tests feed to reductions. */
#pragma once

#include "reduce/levels.h"
#include <math.h>
#include <string.h>

static inline uint64_t integer_from_double(enum element type, double value)
{
    bool is_signed = type == ELEMENT_INT8 || type == ELEMENT_INT32 || type == ELEMENT_INT64;
    uint64_t mask = UINT64_MAX >> (64 - 8 * element_bytes(type)), largest = mask >> is_signed;
    value = isnan(value) ? 0 : nearbyint(value);
    if (value >= (double)largest)
        return largest;
    if (value >= 0)
        return (uint64_t)value;
    return is_signed ? (uint64_t)(int64_t)fmax(value, -(double)largest - 1) & mask : 0;
}

/* Rounding to odd keeps enough of a double for a second rounding, to fewer bits, to be the correct one. */
static inline float round_to_odd(double value)
{
    float nearest = (float)value;
    uint32_t bits;
    memcpy(&bits, &nearest, sizeof bits);
    if (nearest == value || isnan(value) || bits % 2)
        return nearest;
    return nextafterf(nearest, value > nearest ? INFINITY : -INFINITY);
}

/* The element nearest to a value, in the low bytes. */
static inline uint64_t element_from_double(enum element type, double value)
{
    if (element_is_integer(type))
        return integer_from_double(type, value);
    if (isnan(value))
        value = NAN; /* with no payload */
    if (type != ELEMENT_FLOAT64)
        return element_from_float(type, type == ELEMENT_FLOAT32 ? (float)value : round_to_odd(value));
    uint64_t bits;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? INT64_MAX : bits;
}
