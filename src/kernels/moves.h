/* A block plans the moves of a step in shared memory, and then all its threads perform them. */
#pragma once

#include "kernels/block.h"
#include "kernels/reduce_copy_tiles.h"
#include "reduce/compression.h"

/* A module of common sums may define this, and so hold the loops of reduce_copy_tiles.h too. */
#ifndef HAS_TILES
#define HAS_TILES false
#endif

DEVICE void plan_move(struct block *block, int i, const void *source, void *destination, size_t length)
{
    block->sources[i] = source;
    block->destinations[i] = destination;
    block->lengths[i] = length;
}

DEVICE uint64_t factor_of(const struct work *work)
{
    const char *address = work->premultiplier.address;
    return address ? load_element(address, 0, element_bytes(work->type)) : work->premultiplier.bits;
}

DEVICE size_t longest_move(const struct block *block, int count)
{
    size_t longest = 0;
    NO_UNROLL
    for (int i = 0; i < count; i++)
        longest = block->lengths[i] > longest ? block->lengths[i] : longest;
    return longest;
}

/* What to do with the block's planned moves. Each has as many sources, and as many destinations. */
struct step {
    int count, nsources, ndestinations;
    bool reduces; /* rather than copies */
    uint8_t op;
    bool scaled; /* by the block's factor */
};

DEVICE struct step copies(int count)
{
    return (struct step){count, 1, 1, false, 0, false};
}

DEVICE struct operands operands_of(const struct block *block, struct step step, const void *const *sources, int i)
{
    return (struct operands){&sources[i * step.nsources],
                             &block->destinations[i * step.ndestinations],
                             step.nsources,
                             step.ndestinations,
                             0,
                             step.scaled ? &block->factor : NULL,
                             step.nsources > 1 && block->work.prefetches};
}

/* A copy in place leaves out its last destination. False if it has no other. */
DEVICE bool trim_copy(struct operands *operands)
{
    return operands->ndestinations -= operands->destinations[operands->ndestinations - 1] == operands->sources[0];
}

/* Short moves go side by side, so that their latencies overlap. */
DEVICE void perform_any(const struct block *block, struct step step, struct reduction how, const void *const *sources)
{
    unsigned workers = block_threads(), ngroups = 1, number = 0;
    if (step.count > 1 && longest_move(block, step.count) * step.count <= 64 * block_threads()) {
        workers = (block_threads() / wave_lanes() / step.count ?: 1) * wave_lanes();
        ngroups = block_threads() / workers;
        number = thread_index() / workers;
    }
    struct threads threads = {thread_index() - number * workers, workers};
    NO_UNROLL
    for (int i = number < ngroups ? (int)number : step.count; i < step.count; i += ngroups) {
        size_t length = block->lengths[i];
        if (!length)
            continue;
        struct operands operands = operands_of(block, step, sources, i);
        if (step.reduces)
            reduce_copy(how, operands, length >> __builtin_ctz(element_bytes(how.type)), threads);
        else if (trim_copy(&operands))
            copy_bytes(operands, length, threads);
    }
}

COLD void perform_untiled(const struct block *block, struct step step, struct reduction how, const void *const *sources)
{
    perform_any(block, step, how, sources);
}

/* Only now are the peers' addresses known. This is a barrier too. */
DEVICE bool suits_tiles(const struct block *block, struct step step, const void *const *sources)
{
    unsigned odd_bits = !block->work.is_tiled;
    FOR_EACH(i, step.count * (step.nsources > step.ndestinations ? step.nsources : step.ndestinations)) {
        odd_bits |= i < step.count * step.nsources ? (uintptr_t)sources[i] : 0;
        odd_bits |= i < step.count * step.ndestinations ? (uintptr_t)block->destinations[i] : 0;
    }
    return !block_any(odd_bits % 16);
}

DEVICE float factor_of_sum(const struct block *block, struct step step, struct reduction how)
{
    if (step.scaled)
        return common_element(how.type, block->factor);
    return how.op == OP_AVG ? power_of_two(FLOAT32_BIAS + how.headroom - __builtin_ctz(how.divisor))[0] : 1;
}

DEVICE void perform_tiled(const struct block *block, struct step step, struct reduction how, const void *const *sources)
{
    unsigned turn = thread_index() / wave_lanes();
    NO_UNROLL
    for (int i = 0; i < step.count; i++) {
        struct operands operands = operands_of(block, step, sources, i);
        if (step.reduces)
            FOR_COMMON_SHAPE(how.type,
                             sum_tiles(shape, factor_of_sum(block, step, how), operands, block->lengths[i], &turn));
        else if (trim_copy(&operands))
            copy_tiles(operands, block->lengths[i], &turn);
    }
}

DEVICE void perform_with(struct block *block, struct step step, struct reduction how, const void *const *sources)
{
    block_sync();
    if (!HAS_TILES)
        perform_any(block, step, how, sources);
    else if (suits_tiles(block, step, sources))
        perform_tiled(block, step, how, sources);
    else
        perform_untiled(block, step, how, sources);
    block_sync();
}

DEVICE void perform(struct block *block, struct step step)
{
    perform_with(block, step, (struct reduction){block->work.type, step.op, block->work.nranks, 0}, block->sources);
}
