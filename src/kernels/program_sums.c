/* Programs that only copy, and those of the common sums. */
#define AS_COMMON_SUM(how) true
#define HAS_TILES true
#include "kernels/run_program.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_program(block);
}

KERNEL(run_program_sums, struct p2p_launch, args)
{
    run_launch(&args->launch, args->transfers, false, block_index());
}
