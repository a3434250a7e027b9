/* Programs of any type and operator. */
#define AS_COMMON_SUM(how) false
#include "kernels/run_program.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_program(block);
}

KERNEL(run_program_reductions, struct p2p_launch, args)
{
    run_launch(&args->launch, args->transfers, false, block_index());
}
