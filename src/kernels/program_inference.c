/* Programs of the common sums that are compressed, end with the norm, or both. */
#define AS_COMMON_SUM(how) true
#define COMPRESSES(work) ((work)->compresses)
#include "kernels/epilogue.h"
#include "kernels/run_program.h"

DEVICE enum outcome run_task(struct block *block)
{
    return run_epilogue(block, run_program(block));
}

KERNEL(run_program_inference, struct norm_p2p_launch, args)
{
    open_epilogue(&args->epilogue, args->p2p.launch.nworks);
    run_launch(&args->p2p.launch, args->p2p.transfers, false, block_index());
}
