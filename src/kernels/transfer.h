/* A group's sends and receives. The sender posts its data a run of slots at a time, or else names its buffer and waits
 * for the receipt. A block polls all its channels, so no peer holds up another. */
#pragma once

#include "kernels/fifo.h"
#include "kernels/moves.h"

/* What a look at the channels found, as a set. */
enum { FOUND_WORK = 1, FOUND_WAIT = 2, FOUND_FAULT = 4 };

DEVICE const struct p2p_work *transfer_at(const struct block *block, int i)
{
    return block->work.inline_transfers ? &block->transfers[i] : &arena_of(block, block->work.rank)->transfers[i];
}

DEVICE size_t bytes_left(const struct block *block, const struct p2p_work *transfer, const struct fifo_cursor *cursor)
{
    return smaller(transfer->slice, transfer->bytes - block->number * transfer->slice) - cursor->moved;
}

DEVICE void next_transfer(const struct p2p_work *transfer, struct fifo_cursor *cursor)
{
    cursor->current = transfer->next ? transfer->next : -1;
    cursor->moved = 0;
    cursor->awaits_receipt = false;
}

DEVICE int poll_receive(struct block *block, int move, const struct p2p_work *transfer, char *buffer)
{
    const struct fifo_end *end = &transfer->fifo;
    struct fifo_cursor *cursor = &block->cursors[move];
    struct message_flag flag = {flag_value(transfer->signature), transfer->as};
    if (transfer->as == STAGED && !fifo_peek(block, end, cursor, &flag))
        return FOUND_WAIT;
    if (flag.signature != flag_value(transfer->signature)) {
        report_mismatch(block, end->peer, transfer->index);
        return FOUND_FAULT;
    }
    size_t left = bytes_left(block, transfer, cursor);
    cursor->awaits_receipt = !payload_is_in_slots(flag.payload);
    if (cursor->awaits_receipt)
        plan_move(block, move, address_of(block, flag.payload, end->peer) + (buffer - transfer->buffer), buffer, left);
    else
        plan_move(block, move, fifo_slot(end, block->number, cursor->slots), buffer,
                  smaller(left, (uint32_t)flag.payload));
    cursor->ready = true;
    return FOUND_WORK;
}

DEVICE int poll_send(struct block *block, int move, const struct p2p_work *transfer, const char *buffer)
{
    const struct fifo_end *end = &transfer->fifo;
    struct fifo_cursor *cursor = &block->cursors[move];
    size_t piece = smaller(bytes_left(block, transfer, cursor), (size_t)end->longest_run * end->slot_bytes);
    size_t slots = fifo_room(block, end, cursor, transfer->as == STAGED ? fifo_slots_for(end, piece) : 1);
    if (!slots)
        return FOUND_WAIT;
    if (transfer->as == STAGED) {
        plan_move(block, move, buffer, fifo_slot(end, block->number, cursor->slots),
                  smaller(piece, slots * end->slot_bytes));
        cursor->ready = true;
    } else {
        /* What earlier kernels wrote to the buffer, before its name. */
        if (block->work.distant && !kernel_end_publishes())
            fence(system);
        fifo_post(block, end, cursor, 1, (struct message_flag){transfer->signature, transfer->as});
        cursor->awaits_receipt = cursor->owes_ring = true;
    }
    /* A name leaves nothing to copy. But a launch that yields must look again, in case it was sent to this rank. */
    return cursor->ready || block->work.yields ? FOUND_WORK : FOUND_WAIT;
}

/* Takes a channel as far as one thread can, and plans the copy that it needs next. */
DEVICE int poll_channel(struct block *block, int move)
{
    struct fifo_cursor *cursor = &block->cursors[move];
    block->lengths[move] = 0;
    while (cursor->current >= 0) {
        const struct p2p_work *transfer = transfer_at(block, cursor->current);
        size_t at = block->number * transfer->slice;
        if (cursor->awaits_receipt) {
            /* Acquire: the receiver's reads of the buffer, before the kernel's end lets it change. */
            if (!acquire_if(load_polled(&transfer->fifo.own[block->number].freed) == cursor->slots))
                return FOUND_WAIT;
        } else if (!at || at < transfer->bytes) {
            char *buffer = transfer->buffer + at + cursor->moved;
            if (transfer->fifo.sends)
                return poll_send(block, move, transfer, buffer);
            return poll_receive(block, move, transfer, buffer);
        }
        next_transfer(transfer, cursor);
    }
    return 0;
}

DEVICE void announce_copy(struct block *block, int move)
{
    struct fifo_cursor *cursor = &block->cursors[move];
    const struct p2p_work *transfer = transfer_at(block, cursor->current);
    const struct fifo_end *end = &transfer->fifo;
    size_t bytes = block->lengths[move];
    if (end->sends)
        fifo_post_piece(block, transfer, cursor, cursor->moved, bytes);
    else if (transfer->as == STAGED)
        fifo_release(block, end, cursor, cursor->awaits_receipt ? 1 : fifo_slots_for(end, bytes));
    cursor->ready = false;
    cursor->owes_ring = true;
    cursor->moved += bytes;
    if (bytes_left(block, transfer, cursor))
        return;
    if (end->sends && transfer->needs_receipt)
        cursor->awaits_receipt = true;
    else
        next_transfer(transfer, cursor);
}

DEVICE void ring_peer(struct block *block, int move, int peer)
{
    /* The message or receipt comes before the doorbell that wakes its reader. */
    if (block->cursors[move].owes_ring && peer != block->work.rank)
        store_release(&block->work.page->ranks[peer].doorbell.open, OPEN_TO_OWNER, system);
    block->cursors[move].owes_ring = false;
}

/* Runs `count` channels until they are done or, if it `yields`, until none can move. */
DEVICE enum outcome run_channels(struct block *block, int first, int count, bool resumes, bool yields, uint64_t *polls)
{
    bool failed = is_last_thread() && has_failed(block);
    FOR_EACH_APART(move, count) {
        block->cursors[move] = transfer_at(block, first + move)->fifo.cursors[block->number];
        if (!resumes)
            block->cursors[move].current = first + move;
    }
    enum outcome outcome = OUTCOME_FAILED;
    for (bool waited = false;;) {
        int found = failed || (waited && is_last_thread() && has_failed(block)) ? FOUND_FAULT : 0;
        FOR_EACH_APART(move, count) {
            found |= poll_channel(block, move);
            if (found == FOUND_WAIT &&
                !keep_waiting(block, polls, transfer_at(block, first + move)->fifo.peer, block->cursors[move].messages))
                found = FOUND_FAULT;
        }
        if (!found && !yields)
            end_waiting(block, polls);
        if (block_any(found & FOUND_FAULT))
            break;
        waited = !block_any(found & FOUND_WORK);
        if (!waited) {
            end_waiting(block, polls);
            perform(block, copies(count));
            FOR_EACH_APART(move, count)
                if (block->cursors[move].ready)
                    announce_copy(block, move);
            /* A send to this rank itself must be seen by the next look, which may be the last. */
            block_sync();
            continue;
        }
        FOR_EACH_APART(move, block->work.time_sliced ? count : 0)
            ring_peer(block, move, transfer_at(block, first + move)->fifo.peer);
        bool waits = block_any(found & FOUND_WAIT);
        if (!waits || yields) {
            outcome = waits ? OUTCOME_PAUSED : OUTCOME_DONE;
            break;
        }
    }
    FOR_EACH_APART(move, count)
        transfer_at(block, first + move)->fifo.cursors[block->number] = block->cursors[move];
    return outcome;
}

/* More channels than a block can poll at once take turns. */
DEVICE enum outcome run_transfers(struct block *block)
{
    const struct work *work = &block->work;
    bool resumes = work->resumes, yields = work->yields || work->nchannels > MOST_MOVES;
    enum outcome worst;
    uint64_t polls = 0;
    do {
        worst = OUTCOME_DONE;
        NO_UNROLL
        for (int first = 0; first < work->nchannels && worst != OUTCOME_FAILED; first += MOST_MOVES) {
            int count = (int)smaller(work->nchannels - first, MOST_MOVES);
            enum outcome outcome = run_channels(block, first, count, resumes, yields, &polls);
            worst = outcome > worst ? outcome : worst;
        }
        resumes = true;
    } while (worst == OUTCOME_PAUSED && !work->yields);
    end_waiting(block, &polls);
    return worst;
}
