/* What one block of the collective kernel knows, and how it moves bytes, writes to peers and waits for them. */
#pragma once

#include "kernels/reduce_copy.h"
#include "kernels/work.h"

enum { MOST_MOVES = 2 * TRANSFER_LANES * GPU_MAX_RANKS };

enum outcome { OUTCOME_DONE, OUTCOME_PAUSED, OUTCOME_FAILED };

/* Bytes of the call, counted within one rank's block where a buffer has several. */
struct span {
    size_t at, length;
};

/* In shared memory. What is kept here takes no registers from the loops that move data. */
struct block {
    struct job job;
    struct span span; /* in hand */
    size_t end;       /* of the block's slice */
    struct transfer transfers[INLINE_TRANSFERS];
    struct progress progress[MOST_MOVES];
    reference sends[GPU_MAX_RANKS], recvs[GPU_MAX_RANKS];
    const void *sources[MOST_MOVES];
    void *destinations[MOST_MOVES];
    size_t lengths[MOST_MOVES];
    uint64_t factor; /* of a premultiplied input */
    uint64_t epoch;
    unsigned number; /* among its job's blocks */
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

DEVICE int64_t distance_to(const struct job *job, int rank, size_t stride)
{
    return __builtin_expect(stride != 0, 1) ? (int64_t)(rank * stride) : ((struct arena *)job->arenas)->distances[rank];
}

DEVICE struct arena *arena_in(const struct job *job, int rank)
{
    return (struct arena *)(job->arenas + distance_to(job, rank, job->arena_stride));
}

DEVICE struct arena *arena_of(const struct block *block, int rank)
{
    return arena_in(&block->job, rank);
}

DEVICE struct desk *desk_of(const struct block *block, int rank)
{
    return &arena_of(block, rank)->desks[block->number];
}

DEVICE struct seat *own_seat(const struct block *block)
{
    return &block->job.board->seats[block->job.rank];
}

/* For any reference but STAGED. */
DEVICE char *address_of(const struct block *block, reference place, int owner)
{
    if (!(place & IN_WINDOW))
        return (char *)place;
    struct window_view view = arena_of(block, block->job.rank)->windows[(place ^ IN_WINDOW) >> WINDOW_OFFSET_BITS];
    return view.base + owner * view.stride + place % (UINT64_C(1) << WINDOW_OFFSET_BITS);
}

DEVICE void plan_move(struct block *block, int i, const void *source, void *destination, size_t length)
{
    block->sources[i] = source;
    block->destinations[i] = destination;
    block->lengths[i] = length;
}

DEVICE uint64_t factor_of(const struct job *job)
{
    const char *address = job->premultiplier.address;
    return address ? load_element(address, 0, element_bytes(job->type)) : job->premultiplier.bits;
}

DEVICE size_t longest_move(const struct block *block, int count)
{
    size_t longest = 0;
    NO_UNROLL
    for (int i = 0; i < count; i++)
        longest = block->lengths[i] > longest ? block->lengths[i] : longest;
    return longest;
}

/* What to do with the block's planned moves. Only a lone one may have several sources or destinations. */
struct work {
    int count, nsources, ndestinations;
    bool reduces; /* rather than copies */
    uint8_t op;
    bool scaled; /* by the block's factor */
};

DEVICE struct work copies(int count)
{
    return (struct work){count, 1, 1, false, 0, false};
}

/* Short moves go side by side, so that their latencies overlap. */
DEVICE void perform(struct block *block, struct work work)
{
    block_sync();
    unsigned crew = block_threads(), crews = 1, number = 0;
    if (work.count > 1 && longest_move(block, work.count) * work.count <= 64 * block_threads()) {
        crew = (block_threads() / wave_lanes() / work.count ?: 1) * wave_lanes();
        crews = block_threads() / crew;
        number = thread_index() / crew;
    }
    struct threads threads = {thread_index() - number * crew, crew};
    NO_UNROLL
    for (int i = number < crews ? (int)number : work.count; i < work.count; i += crews) {
        struct operands operands = {&block->sources[i],
                                    &block->destinations[i],
                                    work.nsources,
                                    work.ndestinations,
                                    0,
                                    work.scaled ? &block->factor : NULL,
                                    work.nsources > 1 && block->job.prefetches};
        const struct job *job = &block->job;
        size_t length = block->lengths[i];
        if (!length)
            continue;
        if (work.reduces)
            combine((struct reduction){job->type, work.op, job->nranks, 0}, operands,
                    length >> __builtin_ctz(element_bytes(job->type)), threads);
        else if ((operands.ndestinations -= operands.destinations[work.ndestinations - 1] == operands.sources[0]))
            combine_copy(operands, length, threads);
    }
    block_sync();
}

/* Orders all that the block read and wrote before its last barrier ahead of this thread's next stores. */
DEVICE void publish(const struct block *block)
{
    if (block->job.distant)
        fence(system);
    else
        fence(device);
}

DEVICE uint64_t letter_text(uint64_t word)
{
    return word % (UINT64_C(1) << LETTER_BITS);
}

DEVICE void post(struct letter *box, uint64_t number, struct letter letter)
{
    store_relaxed(&box->signature, number << LETTER_BITS | letter_text(letter.signature), system);
    store_relaxed(&box->send, number << LETTER_BITS | letter.send, system);
    store_relaxed(&box->recv, number << LETTER_BITS | letter.recv, system);
}

/* Whether the letter with that number has come. If so, what its writer published is visible. */
DEVICE bool collect(const struct letter *box, uint64_t number, struct letter *letter)
{
    uint64_t seal = number << LETTER_BITS;
    letter->send = load_relaxed(&box->send, system) ^ seal;
    letter->recv = load_relaxed(&box->recv, system) ^ seal;
    letter->signature = load_acquire(&box->signature, system) ^ seal;
    return (letter->send | letter->recv | letter->signature) >> LETTER_BITS == 0;
}

DEVICE bool has_failed(const struct block *block)
{
    return load_relaxed(&arena_of(block, block->job.rank)->failed, system);
}

/* After the team has stopped, signatures are stale and prove nothing. */
DEVICE void report_mismatch(const struct block *block, int peer, uint64_t index)
{
    if (!load_relaxed(&block->job.board->stopped, system))
        store_relaxed(&own_seat(block)->mismatch, with_peer(index, peer), system);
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
        uint64_t completed = load_relaxed(&arena_of(block, block->job.rank)->completed, device);
        if (completed > load_relaxed(&own_seat(block)->completed, system))
            store_relaxed(&own_seat(block)->completed, completed, system);
        store_relaxed(&own_seat(block)->waiting, with_peer(position, peer), system);
    }
    return !load_relaxed(&block->job.board->stopped, system);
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
        store_relaxed(&own_seat(block)->waiting, 0, system);
    *polls = 0;
}
