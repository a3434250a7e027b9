/* Copies into shared memory that another core has read, and will read again.
 *
 * Ordinary stores are best while the two cores share a cache. If they do not, as on the chiplets of a server, taking
 * each line back from the reader can cost several times as much as sending the data through main memory. Processes
 * move, and a virtual machine hides its layout, so the writer times both ways now and then. Readers need not know. */
#pragma once

#include "base/util.h"
#include <string.h>

enum { COPIER_FROM_BYTES = 4096 };

typedef void uncached_copier(void *to, const void *from, size_t bytes);

struct copier {
    uncached_copier *copy_uncached;
    size_t until_trial; /* bytes */
    bool uncached, doubted;
};

void copier_copy_large(struct copier *copier, char *to, const char *from, size_t bytes);

static inline void copier_copy(struct copier *copier, char *to, const char *from, size_t bytes)
{
    if (bytes < COPIER_FROM_BYTES)
        memcpy(to, from, bytes);
    else
        copier_copy_large(copier, to, from, bytes);
}

/* Takes the times of a trial, in which each way copied as much as the other. */
void copier_judge(struct copier *copier, uint64_t cached_ns, uint64_t uncached_ns);
