/* What the kernels of enum engine share: how a block finds its job, and how it leaves. */
#pragma once

#include "kernels/block.h"

#define COPY_WORDS(to, from, bytes)    \
    FOR_EACH(word, (int)((bytes) / 8)) \
    ((uint64_t *)(to))[word] = ((const uint64_t *)(from))[word]

/* Each module that includes this defines it. */
DEVICE enum outcome run_task(struct block *block);

/* Ends every rank's waits, and waits for peers that are still using this rank's buffers. */
OUTLINED void give_up(const struct block *block)
{
    const struct job *job = &block->job;
    FOR_EACH(peer, job->nranks) {
        /* The cause comes before the stop, which comes before any other kernel's end. */
        store_release(&job->board->stopped, 1, system);
        store_release(&arena_of(block, peer)->failed, 1, system);
        /* Either the peer sees the failure, or this sees that it is borrowing. */
        fence(system);
        while (job->lends && load_acquire(&desk_of(block, peer)->borrowing, system))
            spin_pause();
    }
    block_sync();
}

/* The next leader must not take this round's arrivals for its own. These stores travel while the data moves. */
DEVICE void admit_followers(const struct job *job)
{
    NO_UNROLL
    for (int rank = 0; rank < job->nranks; rank++)
        store_relaxed(&job->board->seats[rank].turn.open, rank == job->rank ? SHUT : BEING_SERVED, system);
    store_relaxed(&job->board->last_round, clock_ns(), system);
}

DEVICE void release_followers(const struct job *job)
{
    /* The results, and the shutting of this round's doors, come before anyone goes on. */
    fence(system);
    NO_UNROLL
    for (int rank = 0; rank < job->nranks; rank++)
        if (rank != job->rank)
            store_relaxed(&job->board->seats[rank].turn.open, OPEN_TO_OWNER, system);
}

/* The last of a job's blocks to leave tells those who wait for it. */
OUTLINED void depart(const struct block *block, bool paused)
{
    enum { PAUSED = 1 << 16 };
    const struct job *job = &block->job;
    uint32_t *departures = &arena_of(block, job->rank)->departures, tally = paused ? PAUSED + 1 : 1;
    /* This block's stores come before the count. A closing meeting has seen to that, unless a copy followed it. */
    if (job->task != TASK_MEET || job->pushes || job->recv_as == STAGED || job->nranks == 1)
        fence(device);
    if (job->blocks > 1) {
        tally += fetch_add(departures, tally, device);
        if (tally % PAUSED != job->blocks)
            return;
        store_relaxed(departures, 0, device);
    }
    if (job->task == TASK_LEAD)
        release_followers(job);
    if (job->time_sliced && job->task == TASK_TRANSFERS)
        store_relaxed(&own_seat(block)->waiting, tally < PAUSED ? 0 : with_peer(clock_ns(), SOME_PEER), system);
    if (job->yields && tally < PAUSED)
        store_relaxed(&own_seat(block)->doorbell.open, OPEN_TO_OWNER, system);
    if (job->completes)
        store_relaxed(&arena_of(block, job->rank)->completed, job->completes, device);
    /* A kernel that touches host memory takes 3 microseconds longer, which only a turn on the GPU dwarfs. */
    if (job->completes && job->time_sliced)
        store_relaxed(&own_seat(block)->completed, job->completes, system);
}

/* Reads the job where it lies, so that the epoch is fetched while the job is copied. */
DEVICE void open_block(struct block *block, const struct job *job, unsigned number)
{
    COPY_WORDS(&block->job, job, sizeof *job);
    if (!is_last_thread() || number >= job->blocks)
        return;
    struct desk *desk = &arena_in(job, job->rank)->desks[number];
    uint64_t epoch = desk->epoch;
    store_relaxed(&desk->borrowing, 1, system);
    size_t at = smaller(number * job->slice, job->bytes);
    block->end = smaller(at + job->slice, job->bytes);
    block->span = (struct span){at, smaller(block->end - at, job->piece)};
    block->number = number;
    block->halted = false;
    block->epoch = epoch;
}

DEVICE void run_jobs(const struct launch *launch)
{
    SHARED(struct block, block);
    const struct job *job = &block->job;
    unsigned njobs = launch->njobs, number = block_index();
    if (njobs > 1) {
        number /= njobs;
        open_block(block, launch->jobs[block_index() % njobs], number);
    } else {
        open_block(block, &launch->job, number);
        if (launch->job.nchannels)
            COPY_WORDS(block->transfers, launch->transfers, sizeof block->transfers);
    }
    block_sync();
    if (number >= job->blocks)
        return;
    if (thread_index() == 0 && job->task == TASK_LEAD && number == 0)
        admit_followers(job);
    enum outcome outcome = run_task(block);
    block_sync();
    if (thread_index() == 0)
        store_relaxed(&desk_of(block, job->rank)->borrowing, 0, system);
    if (outcome == OUTCOME_FAILED)
        give_up(block);
    if (thread_index() == 0 && (job->completes || (job->time_sliced && job->task != TASK_STAGE_IN)))
        depart(block, outcome == OUTCOME_PAUSED);
}
