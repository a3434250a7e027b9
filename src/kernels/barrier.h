/* How the same block of every rank meets: each posts a letter to all, which says what call it is in. */
#pragma once

#include "kernels/block.h"

DEVICE bool note_letter(struct block *block, int peer, struct letter letter)
{
    block->sends[peer] = letter.send;
    block->recvs[peer] = letter.recv;
    bool agrees = letter_text(letter.signature ^ block->job.signature) == 0;
    if (!agrees)
        report_mismatch(block, peer, block->job.index);
    return agrees;
}

DEVICE struct letter own_letter(const struct job *job)
{
    return (struct letter){job->signature, job->send_as, job->recv_as};
}

DEVICE bool await_letter(const struct block *block, int peer, uint64_t epoch, struct letter *letter)
{
    const struct letter *box = &desk_of(block, block->job.rank)->meetings[epoch % 2][peer];
    uint64_t polls = 0;
    bool failed, arrived;
    do {
        failed = has_failed(block);
        arrived = collect(box, epoch, letter);
    } while (!arrived && !failed && keep_waiting(block, &polls, peer, epoch));
    end_waiting(block, &polls);
    return arrived && !failed;
}

/* The last threads deal with the letters, since in a short call they have no data. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_LETTER(peer, job) \
    NO_UNROLL for (int peer = block_threads() - 1 - thread_index(); peer < (job)->nranks; peer += block_threads())
// NOLINTEND(bugprone-macro-parentheses)

DEVICE uint64_t next_epoch(const struct block *block)
{
    uint64_t epoch = block->epoch + 1;
    if (thread_index() == 0)
        desk_of(block, block->job.rank)->epoch = epoch;
    return epoch;
}

DEVICE void post_letters(const struct block *block, uint64_t epoch, bool publishes)
{
    const struct job *job = &block->job;
    FOR_EACH_LETTER(peer, job) {
        if (peer == job->rank)
            continue;
        if (publishes)
            publish(block);
        post(&desk_of(block, peer)->meetings[epoch % 2][job->rank], epoch, own_letter(job));
    }
}

/* False, in some thread, if a peer is in another call or the wait has failed. */
DEVICE bool read_letters(struct block *block, uint64_t epoch)
{
    const struct job *job = &block->job;
    bool well = true;
    FOR_EACH_LETTER(peer, job) {
        struct letter letter = own_letter(job);
        well = well && (peer == job->rank || await_letter(block, peer, epoch, &letter));
        well = well && note_letter(block, peer, letter);
    }
    return well;
}

/* A barrier with every peer, which learns their buffers and checks that they are in the same call. `publishes` is for a
 * block that has touched memory which peers use next. */
DEVICE bool meet(struct block *block, bool publishes)
{
    uint64_t epoch = next_epoch(block);
    block_sync();
    post_letters(block, epoch, publishes);
    bool well = read_letters(block, epoch);
    if (thread_index() == 0)
        block->epoch = epoch;
    return !block_any(!well);
}
