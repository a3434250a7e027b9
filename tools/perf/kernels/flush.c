#include "kernels/intrinsics.h"

/* Empties the instruction cache of each AMD compute unit that it runs on, so that the next kernel starts cold. */
KERNEL(flush_instruction_cache, int, unused)
{
    (void)unused;
#ifdef __AMDGCN__
    __asm__ volatile("s_icache_inv\n\ts_nop 15");
#endif
}
