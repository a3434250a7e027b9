/* AVX-512 F, BW, DQ and VL. Its bfloat16 conversion flushes subnormals, and so is not used. */
#define LANES_BYTES 64
#include "reduce/lanes.h"
#include <immintrin.h>

#define NATIVE_FLOAT16
INLINED struct fold float16_widen(lanes packed)
{
    return (struct fold){{(lanes)_mm512_cvtph_ps(_mm512_castsi512_si256((__m512i)packed)),
                          (lanes)_mm512_cvtph_ps(_mm512_extracti64x4_epi64((__m512i)packed, 1))}};
}

INLINED lanes float16_narrow(lanes first, lanes second)
{
    __m512i low = _mm512_castsi256_si512(_mm512_cvtps_ph((__m512)first, _MM_FROUND_TO_NEAREST_INT));
    return (lanes)_mm512_inserti64x4(low, _mm512_cvtps_ph((__m512)second, _MM_FROUND_TO_NEAREST_INT), 1);
}

INLINED void store_uncached(void *to, lanes value)
{
    _mm512_stream_si512(to, (__m512i)value);
}

INLINED void order_uncached(void)
{
    _mm_sfence();
}

#include "reduce/loops.h"

const struct reduce_kernels reduce_avx512 = {"avx512", reduce, scale, copy_uncached};
