/* Ranks that disagree need not wait for each other, as when each takes itself for a broadcast's root. So each compares
 * the milestones in its flight recorder with those of the ranks before and after it, and fails the team if they differ.
 */
#pragma once

#include "diag/verdict.h"

/* Starts as zeros. */
struct audit {
    uint64_t issued;    /* the calls that the last tick saw */
    uint64_t published; /* the latest milestone that the next rank has been told */
    /* A neighbour that differs is asked for its calls, and the watchdog goes on meanwhile. */
    struct difference difference;
    uint64_t round, asked_at;
    _Atomic bool failed;
};

void audit_tick(struct audit *audit, struct team *team);
/* After the rank's last call, with fresh news. Returns a mismatch that the application has not yet been told. */
ncclResult_t audit_finish(struct audit *audit, struct team *team);
