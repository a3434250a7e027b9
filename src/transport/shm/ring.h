/* The shape of a queue in shared memory, as its writer keeps track of it.
 *
 * Every step has a cell: one cache line with a flag and room for a short message, which then costs its reader a
 * single miss. A longer message also takes one of a few large slots. Cells lie side by side, and there are many, so
 * a writer of short messages runs far ahead and the reader's prefetcher follows. */
#pragma once

#include "transport/shm/rendezvous.h"

enum { RING_CELLS = 64, RING_SLOTS = 8, CELL_BYTES = CACHE_LINE - 16 };

struct ring_cell {
    _Atomic uint64_t step; /* from 1 */
    union {
        uint64_t signature; /* of a shared-memory collective */
        struct {
            uint32_t in_slot;
            uint16_t in_cell, slot;
        }; /* of a FIFO: the bytes start in the cell and go on in that slot; a rendezvous has none */
    };
    union {
        char data[CELL_BYTES];
        struct shm_rendezvous rendezvous; /* in a FIFO */
    };
};

struct ring {
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t finished; /* the steps that a reader is done with */
    uint8_t handed_back[RING_SLOTS];                    /* by turn: the slot that a FIFO's writer may use next */
    _Alignas(2 * CACHE_LINE) _Atomic uint64_t consumed; /* for shared-memory collectives */
    _Alignas(2 * CACHE_LINE) struct ring_cell cells[RING_CELLS];
    char slots[];
};

static inline size_t ring_bytes(size_t slot_bytes)
{
    return sizeof(struct ring) + RING_SLOTS * slot_bytes;
}

static inline struct ring_cell *ring_cell(struct ring *ring, uint64_t step)
{
    return &ring->cells[step % RING_CELLS];
}

/* Slots are taken in turn; `turn` counts those taken before. */
static inline char *ring_slot(struct ring *ring, size_t slot_bytes, uint64_t turn)
{
    return ring->slots + turn % RING_SLOTS * slot_bytes;
}

/* A reader is done with a step. It says so for only some of those that took no slot, since a writer that has run ahead
 * polls this line, and every store would have to take it back. Returns whether it did. */
static inline bool ring_finish(struct ring *ring, uint64_t step, bool took_slot)
{
    if (!took_slot && step % (RING_CELLS / 4))
        return false;
    /* Release: our use of the memory comes before its reuse. */
    atomic_store_explicit(&ring->finished, step, memory_order_release);
    return true;
}

struct ring_writer {
    uint64_t finished;                 /* by every reader, as last seen */
    uint64_t last_step_in[RING_SLOTS]; /* by slot */
};

/* How many steps the readers must have finished before this one is written. */
static inline uint64_t ring_needs(const struct ring_writer *writer, uint64_t step, bool takes_slot, uint64_t turn)
{
    return MAX(step - MIN(step, RING_CELLS), takes_slot ? writer->last_step_in[turn % RING_SLOTS] : 0);
}

/* Takes lines out of the readers' caches now, so that the store that later fills them need not wait for that. */
static inline void ring_claim(const void *memory, size_t bytes)
{
    for (const char *line = memory; line < (const char *)memory + bytes; line += CACHE_LINE)
        prefetch_to_write(line);
}

/* Beyond this, memcpy writes whole lines without fetching them, and claiming them would be the slower way. */
enum { RING_CLAIM_BYTES = 2048 };
