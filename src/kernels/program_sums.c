/* Programs that only copy, and those of the common sums. */
#define AS_COMMON_SUM(how) true
#include "kernels/run_program.h"

KERNEL(run_program_sums, struct p2p_launch, args)
{
    run_launch(&args->launch, args->transfers, false, block_index());
}
