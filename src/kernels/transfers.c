/* Sends and receives. */
#include "kernels/launch.h"
#include "kernels/transfer.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_transfers(block);
}

KERNEL(run_p2p, struct launch, launch)
{
    run_launch(launch);
}
