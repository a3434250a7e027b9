/* The one FIFO between a kernel and a peer. It is the same to the kernel whether it lies in the receiver's GPU memory,
 * in pinned memory that both ranks share, or in pinned memory that a proxy joins to the network.
 *
 * Each thread block has a ring of slots of its own. A message is a flag and a run of slots, or a flag that names the
 * sender's buffer. The receiver counts the slots that it is done with, so a sender runs ahead by a whole ring. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

enum {
    FIFO_SLOTS = 8,
    FLAG_BITS = 56, /* each word of a flag has the flag's number above these, so the words may arrive in any order */
};

struct message_flag {
    _Alignas(16) uint64_t signature;
    uint64_t payload; /* from payload_in_slots, or a reference to the sender's buffer */
};

/* The words of one block's ring. Message m, counting from 1, has flags[m % FIFO_SLOTS]. */
struct fifo_words {
    _Alignas(64) struct message_flag flags[FIFO_SLOTS];
    uint32_t freed; /* slots, since the communicator began */
    uint32_t *hdp;  /* in block 0's words of a FIFO between GPUs: the peer's flush register, or NULL */
};

/* What one end of a block's ring keeps between kernels, so that graphs and eager calls count alike. */
struct fifo_cursor {
    _Alignas(32) uint32_t messages;
    uint32_t slots, freed; /* `freed` is as the sender last saw it */
    /* Of a group's sends and receives. */
    int current;  /* -1 once the channel is done */
    size_t moved; /* of the block's slice of the current one */
    bool awaits_receipt, ready, owes_ring;
};

/* One end of a FIFO. Each pointer is to block 0's. */
struct fifo_end {
    char *slots;
    struct fifo_words *own, *remote; /* the ones that this end reads, and that it writes; they may be the same */
    struct fifo_cursor *cursors;
    uint32_t slot_bytes;
    uint32_t peer : 24, sends : 1, longest_run : 4;
};

static inline char *fifo_slot(const struct fifo_end *end, unsigned block, uint32_t slot)
{
    return end->slots + (size_t)(block * FIFO_SLOTS + slot % FIFO_SLOTS) * end->slot_bytes;
}

/* The first `blocks` blocks all send a message now, and a proxy carries those as one. No reference has this form. */
static inline uint64_t payload_in_slots(uint32_t bytes, unsigned blocks)
{
    return UINT64_C(1) << 54 | (uint64_t)blocks << 32 | bytes;
}

static inline bool payload_is_in_slots(uint64_t payload)
{
    return payload >> 54 == 1;
}

static inline unsigned payload_blocks(uint64_t payload)
{
    return (uint16_t)(payload >> 32);
}

static inline uint64_t flag_value(uint64_t word)
{
    return word % (UINT64_C(1) << FLAG_BITS);
}

static inline uint64_t flag_word(uint64_t number, uint64_t value)
{
    return number << FLAG_BITS | flag_value(value);
}
