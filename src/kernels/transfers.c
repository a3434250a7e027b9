/* Sends and receives. */
#include "kernels/launch.h"
#include "kernels/transfer.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_transfers(block);
}

KERNEL(transfer_jobs, struct launch, launch)
{
    run_jobs(launch);
}
