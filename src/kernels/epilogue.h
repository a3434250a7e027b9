/* Ends an all-reduce's kernel with the norm. The all-reduce is cut as any other. Unless that happens to give each block
 * whole rows, the rank's blocks wait for each other in between, so they must all be resident at once. */
#pragma once

#include "kernels/launch.h"
#include "kernels/rms_norm.h"

DEVICE struct rms_norm *norm_in_hand(void)
{
    SHARED(struct rms_norm, norm);
    return norm;
}

/* Before run_launch, whose first barrier shows it to the block. */
DEVICE void open_epilogue(const struct epilogue *epilogue, unsigned nworks)
{
    if (epilogue->norms) {
        COPY_WORDS(norm_in_hand(), &epilogue->norms[block_index() % nworks], sizeof(struct rms_norm));
        /* As in run_launch, the branches must stay apart. */
        __asm__ volatile("" ::: "memory");
    } else {
        COPY_WORDS(norm_in_hand(), &epilogue->norm, sizeof(struct rms_norm));
    }
}

/* The blocks of a launch add a whole lap between them, so the counter needs no reset. False if the wait has failed. */
DEVICE bool await_own_blocks(const struct block *block)
{
    enum { LAP = 1 << 16 };
    uint32_t *arrivals = &arena_of(block, block->work.rank)->arrivals;
    /* This block's part of the sum comes before its arrival. */
    fence(device);
    uint32_t lap = fetch_add(arrivals, block->number ? 1 : LAP + 1 - block->work.blocks, device) / LAP;
    uint64_t polls = 0;
    /* Acquire: the others' arrivals, before this block's reads of their parts. */
    while (load_acquire(arrivals, device) / LAP == lap)
        if ((polls % 16 == 15 && has_failed(block)) || !keep_waiting(block, &polls, SOME_PEER, lap))
            return false;
    end_waiting(block, &polls);
    return true;
}

/* A sum that has failed leaves the residual alone. */
DEVICE enum outcome run_epilogue(const struct block *block, enum outcome outcome)
{
    if (outcome != OUTCOME_DONE || !block->work.normalizes)
        return outcome;
    const struct rms_norm *norm = norm_in_hand();
    size_t each = rows_of_each(norm, block->work.blocks);
    bool has_summed_them = block->work.blocks == 1 ||
                           (block->work.task == TASK_COLLECTIVE && block->work.slice == each * row_of(norm, 0).bytes);
    block_sync();
    if (!has_summed_them && block_any(thread_index() == 0 && !await_own_blocks(block)))
        return OUTCOME_FAILED;
    normalize_rows(norm, block->number, each);
    return OUTCOME_DONE;
}
