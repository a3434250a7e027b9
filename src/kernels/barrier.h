/* The barrier between the same block of every rank: each posts a flag to all, which says what call it is in. */
#pragma once

#include "kernels/block.h"

DEVICE bool accept_flag(struct block *block, int peer, struct flag flag)
{
    block->sends[peer] = flag.send;
    block->recvs[peer] = flag.recv;
    bool agrees = flag_value(flag.signature ^ block->work.signature) == 0;
    if (!agrees)
        report_mismatch(block, peer, block->work.index);
    return agrees;
}

DEVICE struct flag own_flag(const struct work *work)
{
    return (struct flag){work->signature, work->send_as, work->recv_as};
}

DEVICE bool await_flag(const struct block *block, int peer, uint64_t epoch, struct flag *flag)
{
    const struct flag *box = &state_of(block, block->work.rank)->barrier_flags[epoch % 2][peer];
    uint64_t polls = 0;
    bool failed, arrived;
    do {
        failed = has_failed(block);
        arrived = read_flag(box, epoch, flag);
    } while (!arrived && !failed && keep_waiting(block, &polls, peer, epoch));
    end_waiting(block, &polls);
    return arrived && !failed;
}

/* The last threads deal with the flags, since in a short call they have no data. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define FOR_EACH_FLAG(peer, work) \
    NO_UNROLL for (int peer = block_threads() - 1 - thread_index(); peer < (work)->nranks; peer += block_threads())
// NOLINTEND(bugprone-macro-parentheses)

DEVICE uint64_t next_epoch(const struct block *block)
{
    uint64_t epoch = block->epoch + 1;
    if (thread_index() == 0)
        state_of(block, block->work.rank)->epoch = epoch;
    return epoch;
}

DEVICE void post_flags(const struct block *block, uint64_t epoch, bool publishes)
{
    const struct work *work = &block->work;
    FOR_EACH_FLAG(peer, work)
    {
        if (peer == work->rank)
            continue;
        if (publishes)
            publish(block);
        post_flag(&state_of(block, peer)->barrier_flags[epoch % 2][work->rank], epoch, own_flag(work));
    }
}

/* False, in some thread, if a peer is in another call or the wait has failed. */
DEVICE bool read_flags(struct block *block, uint64_t epoch)
{
    const struct work *work = &block->work;
    bool well = true;
    FOR_EACH_FLAG(peer, work)
    {
        struct flag flag = own_flag(work);
        well = well && (peer == work->rank || await_flag(block, peer, epoch, &flag));
        well = well && accept_flag(block, peer, flag);
    }
    return well;
}

/* A barrier with every peer, which learns their buffers and checks that they are in the same call. `publishes` is for a
 * block that has touched memory which peers use next. */
DEVICE bool barrier(struct block *block, bool publishes)
{
    uint64_t epoch = next_epoch(block);
    block_sync();
    post_flags(block, epoch, publishes);
    bool well = read_flags(block, epoch);
    if (thread_index() == 0)
        block->epoch = epoch;
    return !block_any(!well);
}
