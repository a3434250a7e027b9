/* Sends and receives. */
#include "kernels/launch.h"
#include "kernels/transfer.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_transfers(block);
}

KERNEL(run_p2p, struct p2p_launch, args)
{
    run_launch(&args->launch, args->transfers, false, block_index());
}
