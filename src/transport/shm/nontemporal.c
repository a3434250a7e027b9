#include "transport/shm/nontemporal.h"
#include <stdatomic.h>

enum { TRIAL_BYTES = 8192, BYTES_BETWEEN_TRIALS = 512 * TRIAL_BYTES };

void nontemporal_judge(struct nontemporal *nontemporal, uint64_t cached_ns, uint64_t uncached_ns)
{
    /* A margin, since the reader then pays for a trip to memory, and so do all who share the bus. On an EPYC the ratio
     * is at most about 1 within a chiplet, and from 2.5 up between chiplets. */
    bool uncached = cached_ns > 2 * uncached_ns;
    /* One trial may have been interrupted, so a change takes two in a row. */
    if (nontemporal->doubted)
        nontemporal->uncached = uncached;
    nontemporal->doubted = nontemporal->uncached != uncached;
    nontemporal->until_trial = nontemporal->doubted ? 0 : BYTES_BETWEEN_TRIALS;
}

/* Copies twice `bytes`. */
static void try_both(struct nontemporal *nontemporal, char *to, const char *from, size_t bytes)
{
    /* Misses on the source would blur the difference. */
    for (size_t at = 0; at < 2 * bytes; at += CACHE_LINE)
        (void)*(const volatile char *)(from + at);
    uint64_t start = now_ns();
    memcpy(to, from, bytes);
    /* The stores come before the clock is read. */
    atomic_thread_fence(memory_order_seq_cst);
    uint64_t middle = now_ns();
    nontemporal->copy_uncached(to + bytes, from + bytes, bytes);
    uint64_t end = now_ns();
    nontemporal_judge(nontemporal, middle - start, end - middle);
}

void nontemporal_copy_large(struct nontemporal *nontemporal, char *to, const char *from, size_t bytes)
{
    size_t tried = 0;
    if (nontemporal->until_trial) {
        nontemporal->until_trial -= MIN(bytes, nontemporal->until_trial);
    } else {
        tried = 2 * MIN(bytes / 2, TRIAL_BYTES);
        try_both(nontemporal, to, from, tried / 2);
    }
    if (nontemporal->uncached)
        nontemporal->copy_uncached(to + tried, from + tried, bytes - tried);
    else
        memcpy(to + tried, from + tried, bytes - tried);
}
