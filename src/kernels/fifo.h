/* A block's side of a FIFO. One thread deals with each end. */
#pragma once

#include "kernels/block.h"

/* The free slots from the next one on, of the `wanted`, that lie side by side. */
DEVICE unsigned fifo_room(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                          unsigned wanted)
{
    wanted = smaller(wanted, FIFO_SLOTS - cursor->slots % FIFO_SLOTS);
    /* Acquire: the receiver's reads of the slots, before this end's writes. */
    if (cursor->slots - cursor->freed + wanted > FIFO_SLOTS) {
        uint32_t freed = load_polled(&end->own[block->number].freed);
        (void)acquire_if(freed != cursor->freed);
        cursor->freed = freed;
    }
    return smaller(wanted, FIFO_SLOTS - (cursor->slots - cursor->freed));
}

DEVICE unsigned fifo_slots_for(const struct fifo_end *end, uint32_t bytes)
{
    return bytes <= end->slot_bytes ? 1 : (bytes - 1) / end->slot_bytes + 1;
}

DEVICE void fifo_post(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor, unsigned slots,
                      struct message_flag flag)
{
    uint32_t number = ++cursor->messages;
    struct message_flag *place = &end->remote[block->number].flags[number % FIFO_SLOTS];
    cursor->slots += slots;
    flush_hdp(end->own != end->remote ? end->own->hdp : NULL);
    store_relaxed(&place->signature, flag_word(number, flag.signature), system);
    store_relaxed(&place->payload, flag_word(number, flag.payload), system);
}

/* Whether the next message has come. If so, what its sender published is visible. */
DEVICE bool fifo_peek(const struct block *block, const struct fifo_end *end, const struct fifo_cursor *cursor,
                      struct message_flag *flag)
{
    uint32_t number = cursor->messages + 1;
    const struct message_flag *place = &end->own[block->number].flags[number % FIFO_SLOTS];
    flag->payload = load_relaxed(&place->payload, system) ^ flag_word(number, 0);
    flag->signature = load_polled(&place->signature) ^ flag_word(number, 0);
    return acquire_if((flag->payload | flag->signature) >> FLAG_BITS == 0);
}

/* No fence: the stores before the last barrier needed the loads of the message to have ended. */
DEVICE void fifo_release(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                         unsigned slots)
{
    cursor->messages++;
    store_relaxed(&end->remote[block->number].freed, cursor->slots += slots, system);
}

/* Posts the piece of a send's slice that follows `moved` bytes. */
DEVICE void fifo_post_piece(const struct block *block, const struct p2p_work *transfer, struct fifo_cursor *cursor,
                            size_t moved, size_t bytes)
{
    /* Only the last block's slice is shorter than the others. */
    unsigned blocks = transfer->blocks - (moved >= transfer->bytes - (transfer->blocks - 1) * transfer->slice);
    publish(block);
    fifo_post(block, &transfer->fifo, cursor, fifo_slots_for(&transfer->fifo, bytes),
              (struct message_flag){transfer->signature, payload_in_slots(bytes, blocks ?: 1)});
}

/* A wait for room, as fifo_room gives it, or for a message of the call with that signature and index. */
struct fifo_wait {
    unsigned wanted, found; /* `found` is 0 until then, and after a failure */
    uint64_t signature, index, polls;
    struct message_flag flag;
};

DEVICE struct fifo_wait fifo_wait_for(unsigned wanted, uint64_t signature, uint64_t index)
{
    return (struct fifo_wait){wanted, 0, signature, index, 0, {flag_value(signature), 0}};
}

/* Returns whether the wait goes on. */
DEVICE bool fifo_poll(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                      struct fifo_wait *wait)
{
    wait->found = end->sends ? fifo_room(block, end, cursor, wait->wanted) : fifo_peek(block, end, cursor, &wait->flag);
    if (!wait->found && !(wait->polls % 16 == 15 && has_failed(block)) &&
        keep_waiting(block, &wait->polls, end->peer, cursor->messages))
        return true;
    end_waiting(block, &wait->polls);
    if (!wait->found || wait->flag.signature == flag_value(wait->signature))
        return false;
    report_mismatch(block, end->peer, wait->index);
    /* Other threads may be waiting for messages that will never come. Release: the cause, before that. */
    store_release(&arena_of(block, block->work.rank)->failed, 1, system);
    wait->found = 0;
    return false;
}
