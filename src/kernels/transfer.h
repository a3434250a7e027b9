/* A group's sends and receives. The sender offers a piece, in its buffer or its staging; the receiver checks the size,
 * copies the piece and returns a receipt. A block polls all its channels, so no peer holds up another. */
#pragma once

#include "kernels/block.h"

/* What a look at the channels found, as a set. */
enum { FOUND_WORK = 1, FOUND_WAIT = 2, FOUND_FAULT = 4 };

DEVICE const struct p2p_work *transfer_at(const struct block *block, int i)
{
    return block->work.listed ? &arena_of(block, block->work.rank)->transfers[i] : &block->transfers[i];
}

DEVICE struct channel_progress *saved_progress(const struct block *block, int channel)
{
    const struct p2p_work *head = transfer_at(block, channel);
    return &state_of(block, block->work.rank)->progress[head->lane][head->peer][head->sends];
}

DEVICE size_t bytes_left(const struct block *block, const struct p2p_work *transfer,
                         const struct channel_progress *progress)
{
    return smaller(transfer->slice, transfer->bytes - block->number * transfer->slice) - progress->moved;
}

DEVICE void next_transfer(const struct p2p_work *transfer, struct channel_progress *progress)
{
    progress->current = transfer->next ? transfer->next : -1;
    progress->moved = 0;
}

DEVICE void offer(const struct block *block, const struct p2p_work *transfer, struct channel_progress *progress)
{
    post_flag(&state_of(block, transfer->peer)->offers[transfer->lane][block->work.rank], ++progress->pieces,
              (struct flag){transfer->signature, transfer->as, 0});
    progress->offered = progress->owes_ring = true;
}

/* Takes a channel as far as one thread can, and plans the copy that it needs next. */
DEVICE int poll_channel(struct block *block, int channel)
{
    struct channel_progress *progress = &block->progress[channel];
    const struct block_state *state = state_of(block, block->work.rank);
    int found = 0;
    block->lengths[channel] = 0;
    while (progress->current >= 0) {
        const struct p2p_work *transfer = transfer_at(block, progress->current);
        size_t at = block->number * transfer->slice;
        if (at && at >= transfer->bytes) {
            next_transfer(transfer, progress);
            continue;
        }
        at += progress->moved;
        size_t left = bytes_left(block, transfer, progress), piece = smaller(left, transfer->slot_bytes);
        char *slot = transfer->staging + (size_t)block->number * transfer->slot_bytes;

        if (!transfer->sends) {
            struct flag flag;
            if (!read_flag(&state->offers[transfer->lane][transfer->peer], progress->pieces + 1, &flag))
                return found | FOUND_WAIT;
            if (flag.signature != flag_value(transfer->signature)) {
                report_mismatch(block, transfer->peer, transfer->index);
                return FOUND_FAULT;
            }
            if (flag.send == STAGED)
                plan_move(block, channel, slot, transfer->buffer + at, piece);
            else
                plan_move(block, channel, address_of(block, flag.send, transfer->peer) + at, transfer->buffer + at,
                          left);
        } else if (progress->offered) {
            if (load_acquire(&state->receipts[transfer->lane][transfer->peer], system) != progress->pieces)
                return found | FOUND_WAIT;
            progress->offered = false;
            if (transfer->as != STAGED || left == 0)
                next_transfer(transfer, progress);
            continue;
        } else if (transfer->as == STAGED) {
            plan_move(block, channel, transfer->buffer + at, slot, piece);
        } else {
            offer(block, transfer, progress);
            return FOUND_WORK;
        }
        progress->ready = true;
        return FOUND_WORK;
    }
    return found;
}

DEVICE void announce_copy(struct block *block, int channel)
{
    struct channel_progress *progress = &block->progress[channel];
    const struct p2p_work *transfer = transfer_at(block, progress->current);
    progress->ready = false;
    progress->moved += block->lengths[channel];
    if (transfer->sends) {
        publish(block);
        offer(block, transfer, progress);
        return;
    }
    /* No fence: the stores before the last barrier needed the loads of the piece to have ended. */
    store_relaxed(&state_of(block, transfer->peer)->receipts[transfer->lane][block->work.rank], ++progress->pieces,
                  system);
    progress->owes_ring = true;
    if (bytes_left(block, transfer, progress) == 0)
        next_transfer(transfer, progress);
}

DEVICE void ring_peers(struct block *block)
{
    FOR_EACH_APART(channel, block->work.nchannels) {
        int peer = transfer_at(block, channel)->peer;
        /* The offer or receipt comes before the doorbell that wakes its reader. */
        if (block->progress[channel].owes_ring && peer != block->work.rank)
            store_release(&block->work.page->ranks[peer].doorbell.open, OPEN_TO_OWNER, system);
        block->progress[channel].owes_ring = false;
    }
}

DEVICE enum outcome run_transfers(struct block *block)
{
    const struct work *work = &block->work;
    FOR_EACH_APART(channel, work->nchannels) {
        struct channel_progress saved = *saved_progress(block, channel);
        block->progress[channel] =
            work->resumes ? saved : (struct channel_progress){.pieces = saved.pieces, .current = channel};
    }
    enum outcome outcome;
    uint64_t polls = 0;
    for (;;) {
        int found = is_last_thread() && has_failed(block) ? FOUND_FAULT : 0;
        FOR_EACH_APART(channel, work->nchannels) {
            found |= poll_channel(block, channel);
            const struct channel_progress *progress = &block->progress[channel];
            if (found == FOUND_WAIT &&
                !keep_waiting(block, &polls, transfer_at(block, channel)->peer, progress->pieces))
                found = FOUND_FAULT;
        }
        if (block_any(found & FOUND_FAULT)) {
            outcome = OUTCOME_FAILED;
            break;
        }
        if (block_any(found & FOUND_WORK)) {
            end_waiting(block, &polls);
            perform(block, copies(work->nchannels));
            FOR_EACH_APART(channel, work->nchannels)
                if (block->progress[channel].ready)
                    announce_copy(block, channel);
            /* A send to this rank itself must be seen by the next look, which may be the last. */
            block_sync();
            continue;
        }
        if (work->time_sliced)
            ring_peers(block);
        outcome = block_any(found & FOUND_WAIT) ? OUTCOME_PAUSED : OUTCOME_DONE;
        if (outcome == OUTCOME_DONE || work->yields)
            break;
    }
    end_waiting(block, &polls);
    FOR_EACH_APART(channel, work->nchannels)
        *saved_progress(block, channel) = block->progress[channel];
    return outcome;
}
