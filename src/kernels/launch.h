/* What the kernels of enum kernel_id share: how a block finds its work, and how it leaves. */
#pragma once

#include "kernels/block.h"

#define COPY_WORDS(to, from, bytes)    \
    FOR_EACH(word, (int)((bytes) / 8)) \
    ((uint64_t *)(to))[word] = ((const uint64_t *)(from))[word]

/* Each module that includes this defines it. */
DEVICE enum outcome run_task(struct block *block);

/* A peer that has died never lets go, and the stop flag cannot tell it from one that is finishing a copy. */
#define LONGEST_BORROWING_NS 2000000000ull

/* Ends every rank's waits, and waits for peers that are still using this rank's buffers. */
OUTLINED void give_up(const struct block *block)
{
    const struct work *work = &block->work;
    FOR_EACH(peer, work->nranks) {
        /* The cause comes before the stop, which comes before any other kernel's end. */
        store_release(&work->page->stopped, 1, system);
        store_release(&arena_of(block, peer)->failed, 1, system);
        /* Either the peer sees the failure, or this sees that the peer is using this rank's buffers. */
        fence(system);
        uint64_t since = clock_ns();
        while (work->shares_buffers && load_acquire(&state_of(block, peer)->using_peers, system) &&
               clock_ns() - since < LONGEST_BORROWING_NS)
            spin_pause();
    }
    block_sync();
}

/* The next leader must not take this round's arrivals for its own. These stores travel while the data moves. */
DEVICE void admit_followers(const struct work *work)
{
    NO_UNROLL
    for (int rank = 0; rank < work->nranks; rank++)
        store_relaxed(&work->page->ranks[rank].turn.open, rank == work->rank ? SHUT : BEING_SERVED, system);
    store_relaxed(&work->page->last_round, clock_ns(), system);
}

DEVICE void release_followers(const struct work *work)
{
    /* The results, and the shutting of this round's gates, come before anyone goes on. */
    fence(system);
    NO_UNROLL
    for (int rank = 0; rank < work->nranks; rank++)
        if (rank != work->rank)
            store_relaxed(&work->page->ranks[rank].turn.open, OPEN_TO_OWNER, system);
}

/* The last of a rank's blocks to leave tells those who wait for it. */
OUTLINED void depart(const struct block *block, bool paused)
{
    enum { PAUSED = 1 << 16 };
    const struct work *work = &block->work;
    uint32_t *departures = &arena_of(block, work->rank)->departures, departed = paused ? PAUSED + 1 : 1;
    /* This block's stores come before the count. A closing barrier has seen to that, if it published them all. */
    if (work->task != TASK_COLLECTIVE || !work->writes_peers || work->recv_as == STAGED || work->is_ll ||
        work->nranks == 1 || work->normalizes)
        fence(device);
    if (work->blocks > 1) {
        departed += fetch_add(departures, departed, device);
        if (departed % PAUSED != work->blocks)
            return;
        store_relaxed(departures, 0, device);
    }
    if (work->task == TASK_LEAD)
        release_followers(work);
    if (work->time_sliced && work->task == TASK_TRANSFERS)
        store_relaxed(&own_status(block)->waiting, departed < PAUSED ? 0 : with_peer(clock_ns(), SOME_PEER), system);
    if (work->yields && departed < PAUSED)
        store_relaxed(&own_status(block)->doorbell.open, OPEN_TO_OWNER, system);
    if (work->completes)
        store_relaxed(&arena_of(block, work->rank)->completed, work->completes, device);
    /* A kernel that touches host memory takes 3 microseconds longer, which only a turn on the GPU dwarfs. */
    if (work->completes && work->time_sliced)
        store_relaxed(&own_status(block)->completed, work->completes, system);
}

/* Reads the work where it lies, so that the epoch is fetched while the work is copied. */
DEVICE void open_block(struct block *block, const struct work *work, unsigned number, bool has_barriers)
{
    COPY_WORDS(&block->work, work, sizeof *work);
    if (!is_last_thread() || number >= work->blocks)
        return;
    struct block_state *state = &arena_in(work, work->rank)->states[number];
    uint64_t epoch = has_barriers ? state->epoch : 0;
    store_relaxed(&state->using_peers, 1, system);
    size_t at = smaller(number * work->slice, work->bytes);
    block->end = smaller(at + work->slice, work->bytes);
    block->span = (struct extent){at, smaller(block->end - at, work->piece)};
    block->number = number;
    block->halted = false;
    block->epoch = epoch;
}

DEVICE void run_launch(const struct launch *launch, const struct p2p_work *transfers, bool has_barriers,
                       unsigned number)
{
    SHARED(struct block, block);
    const struct work *work = &block->work;
    unsigned nworks = launch->nworks;
    if (nworks > 1) {
        number /= nworks;
        open_block(block, &launch->works[block_index() % nworks], number, has_barriers);
        /* Merging the two branches would make every thread copy the launch to its stack. */
        __asm__ volatile("" ::: "memory");
    } else {
        open_block(block, &launch->work, number, has_barriers);
        if (transfers)
            COPY_WORDS(block->transfers, transfers, launch->work.inline_transfers * sizeof *transfers);
    }
    block_sync();
    if (number >= work->blocks)
        return;
    if (thread_index() == 0 && work->task == TASK_LEAD && number == 0)
        admit_followers(work);
    enum outcome outcome = run_task(block);
    block_sync();
    if (thread_index() == 0)
        store_relaxed(&state_of(block, work->rank)->using_peers, 0, system);
    if (outcome == OUTCOME_FAILED)
        give_up(block);
    if (thread_index() == 0 && (work->completes || (work->time_sliced && work->task != TASK_STAGE_IN)))
        depart(block, outcome == OUTCOME_PAUSED);
}
