/* The norm as a launch of its own, after an all-reduce that is not one spinning kernel. */
#include "kernels/rms_norm.h"

KERNEL(add_rms_norm, struct rms_norm, norm)
{
    normalize_rows(norm, block_index(), rows_of_each(norm, grid_blocks()));
}
