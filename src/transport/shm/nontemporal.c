#include "transport/shm/nontemporal.h"
#include <stdatomic.h>

enum { TRIAL_BYTES = 8192, BYTES_BETWEEN_TRIALS = 512 * TRIAL_BYTES };

void copier_judge(struct copier *copier, uint64_t cached_ns, uint64_t uncached_ns)
{
    /* A margin, since the reader then pays for a trip to memory, and so do all who share the bus. On an EPYC the ratio
     * is at most about 1 within a chiplet, and from 2.5 up between chiplets. */
    bool uncached = cached_ns > 2 * uncached_ns;
    /* One trial may have been interrupted, so a change takes two in a row. */
    if (copier->doubted)
        copier->uncached = uncached;
    copier->doubted = copier->uncached != uncached;
    copier->until_trial = copier->doubted ? 0 : BYTES_BETWEEN_TRIALS;
}

/* Copies twice `bytes`. */
static void try_both(struct copier *copier, char *to, const char *from, size_t bytes)
{
    /* Misses on the source would blur the difference. */
    for (size_t at = 0; at < 2 * bytes; at += CACHE_LINE)
        (void)*(const volatile char *)(from + at);
    uint64_t start = now_ns();
    memcpy(to, from, bytes);
    /* The stores come before the clock is read. */
    atomic_thread_fence(memory_order_seq_cst);
    uint64_t middle = now_ns();
    copier->copy_uncached(to + bytes, from + bytes, bytes);
    uint64_t end = now_ns();
    copier_judge(copier, middle - start, end - middle);
}

void copier_copy_large(struct copier *copier, char *to, const char *from, size_t bytes)
{
    size_t tried = 0;
    if (copier->until_trial) {
        copier->until_trial -= MIN(bytes, copier->until_trial);
    } else {
        tried = 2 * MIN(bytes / 2, TRIAL_BYTES);
        try_both(copier, to, from, tried / 2);
    }
    if (copier->uncached)
        copier->copy_uncached(to + tried, from + tried, bytes - tried);
    else
        memcpy(to + tried, from + tried, bytes - tried);
}
