/* The rendezvous protocol: a sender leaves its bytes where they are, and the receiver fetches them by CMA.
 *
 * Either end may close a rendezvous at any time without waiting for the other. So the receiver copies first, and its
 * copy counts only if the rendezvous is still open afterwards: the sender may have reused the buffer. */
#pragma once

#include "base/util.h"
#include "transport/shm/cma.h"
#include <stdatomic.h>

#define RENDEZVOUS_WITHDRAWN (1ull << 63)
#define RENDEZVOUS_REFUSED (1ull << 62)
#define RENDEZVOUS_CLOSED (RENDEZVOUS_WITHDRAWN | RENDEZVOUS_REFUSED)

/* In shared memory. */
struct shm_rendezvous {
    _Atomic uint64_t state; /* the bytes taken, and the flags above */
    const char *start;
    size_t bytes;
};

static inline bool rendezvous_is_over(const struct shm_rendezvous *rendezvous, uint64_t state)
{
    return state & RENDEZVOUS_CLOSED || state == rendezvous->bytes;
}

static inline uint64_t rendezvous_state(const struct shm_rendezvous *rendezvous)
{
    /* Acquire: the receiver's reads come before the sender's reuse of the buffer. */
    return atomic_load_explicit(&rendezvous->state, memory_order_acquire);
}

static inline void rendezvous_withdraw(struct shm_rendezvous *rendezvous)
{
    /* Acquire: as above. A later copy does not count. */
    atomic_fetch_or_explicit(&rendezvous->state, RENDEZVOUS_WITHDRAWN, memory_order_acquire);
}

/* Takes up to `most` bytes, and says how many. If the sender cannot be read, it refuses the rendezvous. */
static inline size_t rendezvous_take(struct shm_rendezvous *rendezvous, const struct cma_peer *sender, void *to,
                                     size_t most)
{
    uint64_t taken = rendezvous_state(rendezvous);
    if (rendezvous_is_over(rendezvous, taken))
        return 0;
    /* In parts, so that the sender sees progress and the receiver's other work goes on. */
    size_t bytes = MIN(MIN(most, rendezvous->bytes - taken), MIB);
    bool copied = cma_read(sender, to, rendezvous->start + taken, bytes);
    /* Release: the copy comes before the count. */
    bool counts = atomic_compare_exchange_strong_explicit(&rendezvous->state, &taken,
                                                          taken + (copied ? bytes : RENDEZVOUS_REFUSED),
                                                          memory_order_release, memory_order_relaxed);
    return copied && counts ? bytes : 0;
}
