/* Programs that only copy, and those of the common sums. */
#define AS_COMMON_SUM(how) true
#include "kernels/run_program.h"

KERNEL(run_program_sums, struct launch, launch)
{
    run_launch(launch, NULL, false, block_index());
}
