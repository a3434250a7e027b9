/* Where buffers stand in when peers cannot reach them. */
#pragma once

#include "gpu/region.h"

/* The staging that was added when calls needed it. */
struct grown_staging {
    struct growth *list;
    unsigned shrinks;
    _Atomic size_t bytes, suspendable_bytes;
};

struct staging {
    char *base;
    size_t stride, bytes; /* from one owner's to the next, and of each */
};

/* Finds or grows the staging for a call of the rank's share. Unless `attach`, that waits for no peer, and the result is
 * not ready for use. */
ncclResult_t staging_for_collective(struct gpu_rank *rank, const struct call *call, bool attach,
                                    struct staging *staging);
/* The same for a send or a receive: sets its FIFO and its slice. */
ncclResult_t staging_for_transfer(struct gpu_rank *rank, const struct call *call, enum lane lane, bool attach,
                                  struct p2p_work *transfer);
/* Replaces the inputs that the rank's share overwrites with copies. See base/overlap.h. */
ncclResult_t staging_copy_overwritten(struct gpu_rank *rank, void *stream);
/* Frees what has grown, or only what no graph can use. */
void staging_shrink(struct gpu_rank *rank, bool all);

/* Stops offering it to peers, before the rank leaves its team. */
void staging_withdraw(const struct gpu_rank *rank);

/* Less than this is not worth another block. */
static const size_t BLOCK_BYTES = 8 * KIB, LL_BLOCK_BYTES = 2 * KIB;

static inline size_t slice_for(size_t bytes, size_t least, int blocks)
{
    return round_up(MAX(least, divide_up(bytes, blocks)), GRAIN);
}
