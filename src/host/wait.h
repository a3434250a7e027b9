/* What a thread does between looks at work that cannot move: spin briefly, then yield, then sleep. */
#pragma once

#include "host/rank.h"

struct waiter {
    struct host_rank *const *ranks; /* all that the thread drives, each once */
    size_t nranks;
    uint64_t longest_sleep; /* for a thread that also waits for something that rings no bell; 0 if it does not */

    /* Zero at first. */
    unsigned stalls;
    uint64_t since;
    unsigned sleeps;
    bool lying_down, has_slept;
};

/* After a look in which nothing moved. */
void wait_idle(struct waiter *waiter);

void wait_end(struct waiter *waiter);

/* After a look in which something moved, and before the thread stops looking. */
static inline void wait_reset(struct waiter *waiter)
{
    waiter->stalls = 0;
    if (waiter->has_slept)
        wait_end(waiter);
}

void wait_note_stall(struct host_rank *rank, struct stall stall);
