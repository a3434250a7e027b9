/* What one block of the collective kernel knows, and how it writes to peers and waits for them. */
#pragma once

#include "kernels/reduce_copy_access.h"
#include "kernels/work.h"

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
