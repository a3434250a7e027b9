/* Collectives of any type and operator. */
#define AS_COMMON_SUM(how) false
#define STEP OUTLINED /* this is the module that the first run waits for */
#include "kernels/collective.h"
#include "kernels/launch.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_collective(block);
}

KERNEL(run_reductions, struct launch, launch)
{
    run_launch(launch, NULL, true, block_index());
}
