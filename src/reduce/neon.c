/* AArch64's Advanced SIMD. Its cores notice a run of stores and stop caching them, so those need no instruction. */
#define LANES_BYTES 16
#include "reduce/lanes.h"
#include <arm_neon.h>

#define NATIVE_FLOAT16
INLINED struct accumulator float16_widen(lanes packed)
{
    float16x8_t halves = (float16x8_t)packed;
    return (struct accumulator){{(lanes)vcvt_f32_f16(vget_low_f16(halves)), (lanes)vcvt_high_f32_f16(halves)}};
}

INLINED lanes float16_narrow(lanes first, lanes second)
{
    return (lanes)vcvt_high_f16_f32(vcvt_f16_f32((float32x4_t)first), (float32x4_t)second);
}

INLINED void store_uncached(void *to, lanes value)
{
    vst1q_u8(to, (uint8x16_t)value);
}

INLINED void order_uncached(void)
{
}

#include "reduce/loops.h"

const struct reduce_kernels reduce_neon = KERNELS_NAMED("neon");
