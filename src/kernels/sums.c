/* Collectives that only copy, and the common sums. */
#define AS_COMMON_SUM(how) true
#include "kernels/collective.h"
#include "kernels/launch.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_collective(block);
}

KERNEL(run_sums, struct launch, launch)
{
    run_launch(launch, NULL, true, block_index());
}
