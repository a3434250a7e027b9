/* A block's side of a FIFO. One thread deals with each end. */
#pragma once

#include "kernels/block.h"

/* The free slots from the next one on, of the `wanted`, that lie side by side. */
DEVICE unsigned fifo_room(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                          unsigned wanted)
{
    wanted = smaller(wanted, FIFO_SLOTS - cursor->slots % FIFO_SLOTS);
    /* Acquire: the receiver's reads of the slots, before this end's writes. */
    if (cursor->slots - cursor->freed + wanted > FIFO_SLOTS)
        cursor->freed = load_acquire(&end->own[block->number].freed, system);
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
    flag->signature = load_acquire(&place->signature, system) ^ flag_word(number, 0);
    return (flag->payload | flag->signature) >> FLAG_BITS == 0;
}

/* No fence: the stores before the last barrier needed the loads of the message to have ended. */
DEVICE void fifo_release(const struct block *block, const struct fifo_end *end, struct fifo_cursor *cursor,
                         unsigned slots)
{
    cursor->messages++;
    store_relaxed(&end->remote[block->number].freed, cursor->slots += slots, system);
}
