/* What one block of the collective kernel knows, and how it moves bytes, writes to peers and waits for them. */
#pragma once

#include "kernels/reduce_copy_tiles.h"
#include "kernels/work.h"

/* A module of common sums may define this, and so hold the loops of reduce_copy_tiles.h too. */
#ifndef HAS_TILES
#define HAS_TILES false
#endif

enum { MOST_MOVES = 2 * TRANSFER_LANES * GPU_MAX_RANKS };

enum outcome { OUTCOME_DONE, OUTCOME_PAUSED, OUTCOME_FAILED };

/* Bytes of the call, counted within one rank's block where a buffer has several. */
struct extent {
    size_t at, length;
};

/* In shared memory. What is kept here takes no registers from the loops that move data. */
struct block {
    struct work work;
    struct extent span; /* in hand */
    size_t end;         /* of the block's slice */
    struct p2p_work transfers[INLINE_TRANSFERS];
    struct fifo_cursor cursors[MOST_MOVES];
    reference sends[GPU_MAX_RANKS], recvs[GPU_MAX_RANKS];
    const void *sources[MOST_MOVES];
    void *destinations[MOST_MOVES];
    size_t lengths[MOST_MOVES];
    uint64_t factor; /* of a premultiplied input */
    uint64_t epoch;
    unsigned number; /* among its rank's blocks */
    bool halted;     /* a thread has found that the others wait in vain */
};

/* Shares out 0 to count - 1 among the block's threads. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH(i, count) NO_UNROLL for (int i = thread_index(); i < (count); i += block_threads())

/* The same, but to different waves, whose loads overlap even if they take different branches. */
#define FOR_EACH_APART(i, count)                                                                            \
    NO_UNROLL for (int i = thread_index() / wave_lanes() + lane_index() * (block_threads() / wave_lanes()); \
                   i < (count); i += block_threads())
// NOLINTEND(bugprone-macro-parentheses)

DEVICE bool is_last_thread(void)
{
    return thread_index() == block_threads() - 1;
}

DEVICE size_t smaller(size_t a, size_t b)
{
    return a < b ? a : b;
}

DEVICE int64_t distance_to(const struct work *work, int rank, size_t stride)
{
    return __builtin_expect(stride != 0, 1) ? (int64_t)(rank * stride)
                                            : ((CONSTANT struct arena *)work->arenas)->distances[rank];
}

DEVICE struct arena *arena_in(const struct work *work, int rank)
{
    return (struct arena *)(work->arenas + distance_to(work, rank, work->arena_stride));
}

DEVICE struct arena *arena_of(const struct block *block, int rank)
{
    return arena_in(&block->work, rank);
}

DEVICE struct block_state *state_of(const struct block *block, int rank)
{
    return &arena_of(block, rank)->states[block->number];
}

DEVICE struct rank_status *own_status(const struct block *block)
{
    return &block->work.page->ranks[block->work.rank];
}

/* For any reference but STAGED. */
DEVICE char *address_of(const struct block *block, reference place, int owner)
{
    if (!(place & IN_WINDOW))
        return (char *)place;
    struct window_view view = arena_of(block, block->work.rank)->windows[(place ^ IN_WINDOW) >> WINDOW_OFFSET_BITS];
    return view.base + owner * view.stride + place % (UINT64_C(1) << WINDOW_OFFSET_BITS);
}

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
    return how.op == OP_AVG
               ? bits_to_float((FLOAT32_BIAS + how.headroom - __builtin_ctz(how.divisor)) << FLOAT32_MANTISSA_BITS)
               : 1;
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

/* Orders all that the block read and wrote before its last barrier ahead of this thread's next stores. */
#define publish(block) ((block)->work.distant ? fence(system) : fence(device))

DEVICE void post_flag(struct flag *box, uint64_t number, struct flag flag)
{
    store_relaxed(&box->signature, flag_word(number, flag.signature), system);
    store_relaxed(&box->send, flag_word(number, flag.send), system);
    store_relaxed(&box->recv, flag_word(number, flag.recv), system);
}

/* Whether the flag with that number has come. If so, what its writer published is visible. */
DEVICE bool read_flag(const struct flag *box, uint64_t number, struct flag *flag)
{
    uint64_t seal = number << FLAG_BITS;
    flag->send = load_relaxed(&box->send, system) ^ seal;
    flag->recv = load_relaxed(&box->recv, system) ^ seal;
    flag->signature = load_polled(&box->signature) ^ seal;
    return acquire_if((flag->send | flag->recv | flag->signature) >> FLAG_BITS == 0);
}

DEVICE bool has_failed(const struct block *block)
{
    return load_relaxed(&arena_of(block, block->work.rank)->failed, system);
}

/* After the team has stopped, signatures are stale and prove nothing. */
DEVICE void report_mismatch(const struct block *block, int peer, uint64_t index)
{
    if (!load_relaxed(&block->work.page->stopped, system))
        store_relaxed(&own_status(block)->mismatch, with_peer(index, peer), system);
}

/* Reads of host memory queue up, a microsecond each, so only a wait that has lasted looks there. The first block
 * passes a stop on to the others, unless it has left. */
DEVICE uint64_t polls_per_look(const struct block *block)
{
    return block->number == 0 ? 1 << 10 : 1 << 16;
}

OUTLINED bool look_at_host(const struct block *block, int peer, uint64_t position)
{
    if (block->number == 0) {
        uint64_t completed = load_relaxed(&arena_of(block, block->work.rank)->completed, device);
        if (completed > load_relaxed(&own_status(block)->completed, system))
            store_relaxed(&own_status(block)->completed, completed, system);
        /* Of several threads that wait, the first keeps the word, or the rank would seem to move. */
        uint64_t waiting = load_relaxed(&own_status(block)->waiting, system);
        if (!waiting || peer_in(waiting) == peer)
            store_relaxed(&own_status(block)->waiting, with_peer(position, peer), system);
    }
    return !load_relaxed(&block->work.page->stopped, system);
}

/* Follows each poll that found nothing; false if the wait must end. `position` changes whenever the rank moves. */
DEVICE bool keep_waiting(const struct block *block, uint64_t *polls, int peer, uint64_t position)
{
    spin_pause();
    return (++*polls & (polls_per_look(block) - 1)) || look_at_host(block, peer, position);
}

DEVICE void end_waiting(const struct block *block, uint64_t *polls)
{
    if (*polls >= polls_per_look(block) && block->number == 0)
        store_relaxed(&own_status(block)->waiting, 0, system);
    *polls = 0;
}
