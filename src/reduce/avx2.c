/* AVX2 with F16C. */
#define LANES_BYTES 32
#include "reduce/lanes.h"
#include <immintrin.h>

#define NATIVE_FLOAT16
INLINED struct accumulator float16_widen(lanes packed)
{
    return (struct accumulator){{(lanes)_mm256_cvtph_ps(_mm256_castsi256_si128((__m256i)packed)),
                                 (lanes)_mm256_cvtph_ps(_mm256_extracti128_si256((__m256i)packed, 1))}};
}

#define FLOAT16_IN_HALVES
INLINED struct accumulator float16_load(const void *from)
{
    const __m128i_u *halves = from;
    return (struct accumulator){{(lanes)_mm256_cvtph_ps(halves[0]), (lanes)_mm256_cvtph_ps(halves[1])}};
}

INLINED lanes float16_narrow(lanes first, lanes second)
{
    return (lanes)_mm256_set_m128i(_mm256_cvtps_ph((__m256)second, _MM_FROUND_TO_NEAREST_INT),
                                   _mm256_cvtps_ph((__m256)first, _MM_FROUND_TO_NEAREST_INT));
}

#define MAY_HOLD_NAN(first, second) \
    __builtin_expect(_mm256_movemask_ps(_mm256_cmp_ps((__m256)(first), (__m256)(second), _CMP_UNORD_Q)), 0)

INLINED void store_uncached(void *to, lanes value)
{
    _mm256_stream_si256(to, (__m256i)value);
}

INLINED void order_uncached(void)
{
    _mm_sfence();
}

#include "reduce/loops.h"

const struct reduce_kernels reduce_avx2 = KERNELS_NAMED("avx2");
