/* Bytes that a sender leaves where they are, for the receiver to fetch.
 *
 * Either end may close an offer at any time without waiting for the other. So the receiver copies first, and its copy
 * counts only if the offer is still open afterwards: the sender may have reused the buffer. */
#pragma once

#include "base/util.h"
#include "transport/shm/cma.h"
#include <stdatomic.h>

#define OFFER_WITHDRAWN (1ull << 63)
#define OFFER_REFUSED (1ull << 62)
#define OFFER_CLOSED (OFFER_WITHDRAWN | OFFER_REFUSED)

/* In shared memory. */
struct offer {
    _Atomic uint64_t state; /* the bytes taken, and the flags above */
    const char *start;
    size_t bytes;
};

static inline bool offer_is_over(const struct offer *offer, uint64_t state)
{
    return state & OFFER_CLOSED || state == offer->bytes;
}

static inline uint64_t offer_state(const struct offer *offer)
{
    /* Acquire: the receiver's reads come before the sender's reuse of the buffer. */
    return atomic_load_explicit(&offer->state, memory_order_acquire);
}

static inline void offer_withdraw(struct offer *offer)
{
    /* Acquire: as above. A later copy does not count. */
    atomic_fetch_or_explicit(&offer->state, OFFER_WITHDRAWN, memory_order_acquire);
}

/* Takes up to `most` bytes, and says how many. If the sender cannot be read, it refuses the offer. */
static inline size_t offer_take(struct offer *offer, const struct cma_peer *sender, void *to, size_t most)
{
    uint64_t taken = offer_state(offer);
    if (offer_is_over(offer, taken))
        return 0;
    /* In parts, so that the sender sees progress and the receiver's other work goes on. */
    size_t bytes = MIN(MIN(most, offer->bytes - taken), MIB);
    bool copied = cma_read(sender, to, offer->start + taken, bytes);
    /* Release: the copy comes before the count. */
    bool counts = atomic_compare_exchange_strong_explicit(
        &offer->state, &taken, taken + (copied ? bytes : OFFER_REFUSED), memory_order_release, memory_order_relaxed);
    return copied && counts ? bytes : 0;
}
