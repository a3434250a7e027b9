/* Direct all-reduces that end with the norm. */
#define AS_COMMON_SUM(how) true
#define HAS_TILES true
#include "kernels/collective.h"
#include "kernels/epilogue.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_epilogue(block, run_collective(block));
}

KERNEL(run_sums_norm, struct norm_launch, args)
{
    open_epilogue(&args->epilogue, args->launch.nworks);
    run_launch(&args->launch, NULL, true, block_index());
}
