/* Small collectives. */
#include "kernels/ll.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_ll_protocol(block);
}

KERNEL(run_ll, struct launch, launch)
{
    run_launch(launch, NULL, true, block_index());
}
