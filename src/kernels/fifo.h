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

/* Waits for room, as fifo_room gives it, or for a message of the call with that signature and index. 0 on failure. */
DEVICE unsigned fifo_await(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                           unsigned wanted, uint64_t signature, uint64_t index, struct message_flag *flag)
{
    uint64_t polls = 0;
    unsigned found;
    *flag = (struct message_flag){flag_value(signature), 0};
    do
        found = end->sends ? fifo_room(block, end, cursor, wanted) : fifo_peek(block, end, cursor, flag);
    while (!found && !(polls % 16 == 15 && has_failed(block)) &&
           keep_waiting(block, &polls, end->peer, cursor->messages));
    end_waiting(block, &polls);
    if (!found || flag->signature == flag_value(signature))
        return found;
    report_mismatch(block, end->peer, index);
    /* Other threads may be waiting for messages that will never come. Release: the cause, before that. */
    store_release(&arena_of(block, block->work.rank)->failed, 1, system);
    return 0;
}
