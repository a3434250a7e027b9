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

/* Where a step's moves are listed, and who performs them. */
struct moves {
    const void *const *sources;
    void *const *destinations;
    const size_t *lengths;
    unsigned first_thread; /* of a wave; those before it have other work */
};

DEVICE size_t longest_move(struct moves moves, int count)
{
    size_t longest = 0;
    NO_UNROLL
    for (int i = 0; i < count; i++)
        longest = moves.lengths[i] > longest ? moves.lengths[i] : longest;
    return longest;
}

DEVICE struct operands operands_of(const struct block *block, struct step step, struct moves moves, int i)
{
    return (struct operands){&moves.sources[i * step.nsources],
                             &moves.destinations[i * step.ndestinations],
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
DEVICE void perform_any(const struct block *block, struct step step, struct reduction how, struct moves moves)
{
    unsigned all = block_threads() - moves.first_thread, self = thread_index() - moves.first_thread;
    unsigned workers = all, ngroups = 1, number = 0;
    if (step.count > 1 && longest_move(moves, step.count) * step.count <= 64 * all) {
        workers = (all / wave_lanes() / step.count ?: 1) * wave_lanes();
        ngroups = all / workers;
        number = self / workers;
    }
    struct threads threads = {self - number * workers, workers};
    NO_UNROLL
    for (int i = number < ngroups ? (int)number : step.count; i < step.count; i += ngroups) {
        size_t length = moves.lengths[i];
        if (!length)
            continue;
        struct operands operands = operands_of(block, step, moves, i);
        if (step.reduces)
            reduce_copy(how, operands, length >> __builtin_ctz(element_bytes(how.type)), threads);
        else if (trim_copy(&operands))
            copy_bytes(operands, length, threads);
    }
}

DEVICE struct moves moves_of_block(const struct block *block)
{
    return (struct moves){block->sources, block->destinations, block->lengths, 0};
}

COLD void perform_untiled(const struct block *block, struct step step, struct reduction how)
{
    perform_any(block, step, how, moves_of_block(block));
}

/* Only now are the peers' addresses known. This is a barrier too. */
DEVICE bool suits_tiles(const struct block *block, struct step step)
{
    unsigned odd_bits = !block->work.is_tiled;
    FOR_EACH(i, step.count * (step.nsources > step.ndestinations ? step.nsources : step.ndestinations)) {
        odd_bits |= i < step.count * step.nsources ? (uintptr_t)block->sources[i] : 0;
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

DEVICE void perform_tiled(const struct block *block, struct step step, struct reduction how, struct moves moves)
{
    struct rotation rotation = {(thread_index() - moves.first_thread) / wave_lanes(), moves.first_thread};
    NO_UNROLL
    for (int i = 0; i < step.count; i++) {
        struct operands operands = operands_of(block, step, moves, i);
        if (step.reduces)
            FOR_COMMON_SHAPE(how.type,
                             sum_tiles(shape, factor_of_sum(block, step, how), operands, moves.lengths[i], &rotation));
        else if (trim_copy(&operands))
            copy_tiles(operands, moves.lengths[i], &rotation);
    }
}

DEVICE void perform(struct block *block, struct step step)
{
    struct reduction how = {block->work.type, step.op, block->work.nranks, 0};
    block_sync();
    if (!HAS_TILES)
        perform_any(block, step, how, moves_of_block(block));
    else if (suits_tiles(block, step))
        perform_tiled(block, step, how, moves_of_block(block));
    else
        perform_untiled(block, step, how);
    block_sync();
}
