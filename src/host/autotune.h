/* Autotunes how two ranks exchange long messages: staged through shared memory, or by CMA.
 *
 * Either way can be far ahead. It depends on the processor, on whether the two cores share a cache, and on whether the
 * input has changed since the last call. So the lower rank times a few exchanges each way now and then, for each size.
 * The data that arrives is the same, even if the two ranks go different ways. */
#pragma once

#include "transport/shm/cma.h"
#include <stdatomic.h>

/* A period starts with a trial of each way. The first are short, since page faults and cold caches mislead their
 * trials. Each is twice as long as the last while the winner stays, until the loser's trial costs about a percent. */
enum { AUTOTUNE_SIZES = 8, AUTOTUNE_TRIAL = 3, AUTOTUNE_SHORTEST_PERIOD = 8, AUTOTUNE_DOUBLINGS = 5 };

/* Starts as zeros. */
struct autotune {
    struct autotune_bucket {
        _Atomic bool by_cma; /* for the next exchange; the only field that the higher rank looks at */
        uint8_t doublings;
        uint16_t exchanges;        /* of this period */
        float best_ns_per_byte[2]; /* by way */
    } buckets[AUTOTUNE_SIZES];     /* by power of two */
};

bool autotune_favours_cma(const struct autotune *autotune, size_t bytes);
/* For an exchange that went the favoured way. */
void autotune_record(struct autotune *autotune, size_t bytes, uint64_t ns);
