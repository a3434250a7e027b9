/* Collectives that only copy, and the common sums. */
#define AS_COMMON_SUM(how) true
#include "kernels/collective.h"
#include "kernels/launch.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_collective(block);
}

KERNEL(sum_jobs, struct launch, launch)
{
    run_jobs(launch);
}
