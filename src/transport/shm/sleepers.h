/* Which of a host's ranks are asleep, in memory that they share.
 *
 * A waker stores its data and then reads this table with no fence between, to keep the fast path short. It can
 * therefore miss a rank that is just going to sleep, and so a rank's first sleep is always brief. */
#pragma once

#include "base/util.h"
#include "transport/shm/doorbell.h"
#include <stdatomic.h>

struct sleepers {
    _Atomic int count;
    _Atomic uint64_t doorbells[]; /* by local rank: the doorbell's name while asleep and not yet rung, else 0 */
};

static inline size_t sleepers_bytes(int nlocal)
{
    return sizeof(struct sleepers) + (size_t)nlocal * sizeof(uint64_t);
}

/* Sequentially consistent, so that the sleeper's next look at its data comes after this. */
static inline void sleepers_enter(struct sleepers *sleepers, int local_rank, const struct doorbell *doorbell)
{
    atomic_store(&sleepers->doorbells[local_rank], doorbell->name);
    atomic_fetch_add(&sleepers->count, 1);
}

static inline void sleepers_leave(struct sleepers *sleepers, int local_rank)
{
    atomic_store(&sleepers->doorbells[local_rank], 0);
    atomic_fetch_sub(&sleepers->count, 1);
}

static inline bool sleepers_exist(const struct sleepers *sleepers)
{
    /* Keeps the compiler, if not the processor, from reading the table before the data is stored. */
    atomic_signal_fence(memory_order_seq_cst);
    return atomic_load_explicit(&sleepers->count, memory_order_relaxed);
}

/* Wakes whoever sleeps among `count` local ranks from `first`. */
static inline void sleepers_wake(struct sleepers *sleepers, int first, int count, const struct doorbell *from)
{
    if (!sleepers_exist(sleepers))
        return;
    for (int rank = first; rank < first + count; rank++) {
        uint64_t name = atomic_load(&sleepers->doorbells[rank]) ? atomic_exchange(&sleepers->doorbells[rank], 0) : 0;
        if (name)
            doorbell_ring(from, name);
    }
}
