#include "reduce/levels.h"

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
