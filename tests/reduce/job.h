/* One piece of arithmetic, for the host's loops or for the kernel. */
#pragma once

#include "reduce/reduction.h"
#include <stdint.h>

enum { JOB_SOURCES = 9, JOB_DESTINATIONS = 4 };

struct job {
    enum job_kind { JOB_REDUCE, JOB_COPY, JOB_SCALE } kind;
    struct reduction how;
    struct job_pointers {
        const void *sources[JOB_SOURCES];
        void *destinations[JOB_DESTINATIONS];
    } pointers;
    int nsources, ndestinations;
    size_t offset, count;
    uint64_t factor;
    bool uncached;
};
