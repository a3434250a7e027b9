/* Small all-reduces that end with the norm. */
#define AS_COMMON_SUM(how) true
#include "kernels/epilogue.h"
#include "kernels/ll.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_epilogue(block, run_ll_protocol(block));
}

KERNEL(run_ll_norm, struct norm_launch, args)
{
    open_epilogue(&args->epilogue, args->launch.nworks);
    run_launch(&args->launch, NULL, true, block_index());
}
