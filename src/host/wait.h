/* What a thread does between looks at work that cannot move: spin briefly, then yield, then sleep. It leaves out
 * the yields where they would go to a busy neighbour, or use up a quota. */
#pragma once

#include "host/rank.h"

struct waiter {
    struct host_rank *const *ranks; /* all that the thread drives, each once */
    size_t nranks;
    uint64_t longest_sleep; /* for a thread that also waits for something that rings no doorbell; 0 if it does not */

    /* Zero at first. */
    unsigned stalls;
    uint64_t since;
    unsigned sleeps;
    bool ready_to_sleep, has_slept;
    struct blocked_link {
        struct link *link;
        bool sending;
    } *links; /* found by the last look, while ready to sleep */
    size_t nlinks, capacity;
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

/* Either of those, for a thread that drives one rank. False, and the wait is over, if its team has failed. */
static inline bool wait_after_look(struct waiter *waiter, bool moved)
{
    bool failed = atomic_load_explicit(&waiter->ranks[0]->team->failure, memory_order_relaxed) != ncclSuccess;
    if (moved || failed)
        wait_reset(waiter);
    else
        wait_idle(waiter);
    return !failed;
}

/* The next sleep ends when this link can move. */
void wait_for_link(struct waiter *waiter, struct link *link, bool sending);
