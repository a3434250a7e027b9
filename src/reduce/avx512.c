/* AVX-512 F, BW, DQ and VL. Its bfloat16 conversion flushes subnormals, and so is not used. */
#define LANES_BYTES 64
#include "reduce/lanes.h"
#include <immintrin.h>

#define NATIVE_FLOAT16
INLINED struct accumulator float16_widen(lanes packed)
{
    return (struct accumulator){{(lanes)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)packed)),
                                 (lanes)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)packed, 1))}};
}

#define FLOAT16_IN_HALVES
INLINED struct accumulator float16_load(const void *from)
{
    const __m256i_u *halves = from;
    return (struct accumulator){{(lanes)_mm512_cvtph_ps(halves[0]), (lanes)_mm512_cvtph_ps(halves[1])}};
}

INLINED lanes float16_narrow(lanes first, lanes second)
{
    __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph((__m512)first, _MM_FROUND_TO_NEAREST_INT));
    return (lanes)_mm512_inserti64x4(low, _mm512_cvtps_ph((__m512)second, _MM_FROUND_TO_NEAREST_INT), 1);
}

/* Rounds all 32 elements at once: up if the lower half is over 0x8000, or equal to it and the upper half is odd. */
#define NATIVE_BFLOAT16
INLINED lanes bfloat16_narrow(lanes first, lanes second)
{
    const __m512i swap_halves = _mm512_set4_epi32(0x0d0c0f0e, 0x09080b0a, 0x05040706, 0x01000302);
    __m512i upper = _mm512_mask_shuffle_epi8((__m512i)second, 0x3333333333333333, (__m512i)first, swap_halves);
    __m512i lower = _mm512_mask_shuffle_epi8((__m512i)first, 0xcccccccccccccccc, (__m512i)second, swap_halves);
    __m512i one = _mm512_set1_epi16(1);
    __mmask32 up = _mm512_cmpgt_epu16_mask(lower | (upper & one), _mm512_set1_epi16(INT16_MIN));
    return (lanes)_mm512_mask_add_epi16(upper, up, upper, one);
}

#define MAY_HOLD_NAN(first, second) __builtin_expect(_mm512_cmpunord_ps_mask((__m512)(first), (__m512)(second)), 0)

INLINED void store_uncached(void *to, lanes value)
{
    _mm512_stream_si512(to, (__m512i)value);
}

INLINED void order_uncached(void)
{
    _mm_sfence();
}

#include "reduce/loops.h"

const struct reduce_kernels reduce_avx512 = KERNELS_NAMED("avx512");
