#include "reduce/levels.h"
#include <math.h>
#include <string.h>

/* NULL if the processor lacks the level. */
static const struct reduce_kernels *kernels_of(enum simd_level level)
{
#if defined(__x86_64__)
    /* Every processor with AVX2 has F16C. */
    if (level == SIMD_AVX2 && __builtin_cpu_supports("avx2"))
        return &reduce_avx2;
    if (level == SIMD_AVX512 && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
        __builtin_cpu_supports("avx512vl"))
        return &reduce_avx512;
#elif defined(__aarch64__)
    if (level == SIMD_NEON)
        return &reduce_neon;
#endif
    return level == SIMD_PORTABLE ? &reduce_portable : NULL;
}

ncclResult_t reduce_kernels_for(enum simd_level level, const struct reduce_kernels **kernels)
{
    static const char *const names[] = {[SIMD_AVX2] = "avx2", [SIMD_AVX512] = "avx512", [SIMD_NEON] = "neon"};
    if (level == SIMD_AUTO)
        for (level = SIMD_NEON; !kernels_of(level);)
            level--;
    if (!kernels_of(level))
        return fail(ncclInvalidUsage, "TUTTI_SIMD=%s, but this processor lacks those instructions", names[level]);
    *kernels = kernels_of(level);
    return ncclSuccess;
}

static uint64_t integer_from_double(enum element type, double value)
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
static float round_to_odd(double value)
{
    float nearest = (float)value;
    uint32_t bits;
    memcpy(&bits, &nearest, sizeof bits);
    if (nearest == value || isnan(value) || bits % 2)
        return nearest;
    return nextafterf(nearest, value > nearest ? INFINITY : -INFINITY);
}

uint64_t element_from_double(enum element type, double value)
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
