/* Chooses between ordinary and non-temporal copies into shared memory that another core has read, and will read again.
 *
 * Ordinary stores are best while the two cores share a cache. If they do not, as on the chiplets of a server, taking
 * each line back from the reader can cost several times as much as sending the data through main memory. Processes
 * move, and a virtual machine hides its layout, so the writer times both ways now and then. Readers need not know. */
#pragma once

#include "base/util.h"

enum { NONTEMPORAL_FROM_BYTES = 4096 };

typedef void uncached_copy(void *to, const void *from, size_t bytes);

struct nontemporal {
    uncached_copy *copy_uncached;
    size_t until_trial; /* bytes */
    bool uncached, doubted;
};

void nontemporal_copy_large(struct nontemporal *nontemporal, char *to, const char *from, size_t bytes);

static inline void nontemporal_copy(struct nontemporal *nontemporal, char *to, const char *from, size_t bytes)
{
    if (bytes < NONTEMPORAL_FROM_BYTES)
        memcpy(to, from, bytes);
    else
        nontemporal_copy_large(nontemporal, to, from, bytes);
}

/* Takes the times of a trial, in which each way copied as much as the other. */
void nontemporal_judge(struct nontemporal *nontemporal, uint64_t cached_ns, uint64_t uncached_ns);
