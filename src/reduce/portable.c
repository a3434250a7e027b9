/* Whatever the compiler makes of 16-byte vectors on any processor. */
#define LANES_BYTES 16
#include "reduce/lanes.h"

INLINED void store_uncached(void *to, lanes value)
{
    __builtin_memcpy(to, &value, sizeof value);
}

INLINED void order_uncached(void)
{
}

#include "reduce/loops.h"

const struct reduce_kernels reduce_portable = KERNELS_NAMED("portable");

uint64_t element_from_float(enum element type, float value)
{
    return acc_narrow(shape_of(type), type, (struct accumulator){{(lanes)(lanes_f32){value}}})[0];
}
