/* As sums.c, but quicker if the buffers are aligned, and slower if a peer's turn out not to be. */
#define AS_COMMON_SUM(how) true
#define HAS_TILES true
#include "kernels/collective.h"
#include "kernels/launch.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_collective(block);
}

KERNEL(run_tiled_sums, struct launch, launch)
{
    run_launch(launch, NULL, true, block_index());
}
