/* Programs of any type and operator. */
#define AS_COMMON_SUM(how) false
#include "kernels/run_program.h"

KERNEL(run_program_reductions, struct launch, launch)
{
    run_launch(launch, NULL, false, block_index());
}
