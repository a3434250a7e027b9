/* Reads the cause of a stall or a mismatch from the ranks' snapshots, and words it. It does no I/O. */
#pragma once

#include "bootstrap/team.h"
#include "diag/snapshot.h"

/* This rank's and a peer's collectives of one number, with different signatures. */
struct difference {
    int peer;
    struct recorder_entry own, other;
};

struct survey {
    const struct team *team;
    struct snapshot **of; /* by rank; NULL for one that was not asked or did not answer, but never for the team's own */
    bool *late;           /* by rank, unless NULL: verdict_late marks those that it blames */
    const struct difference *seen; /* unless NULL: one seen earlier, which the snapshots may no longer hold */
};

/* Each returns whether it found that fault, and then gives the text. */

/* Two ranks made different calls. Transfers are compared only with this rank's. */
bool verdict_mismatch(const struct survey *survey, char text[ERROR_TEXT_BYTES]);
/* A pending call of this rank needs one that has left. */
bool verdict_rank_left(const struct survey *survey, char text[ERROR_TEXT_BYTES]);
/* This rank waits only for ranks that can never move. */
bool verdict_deadlock(const struct survey *survey, char text[ERROR_TEXT_BYTES]);
/* This rank is kept waiting, and not merely by its own earlier work. */
bool verdict_late(const struct survey *survey, char text[ERROR_TEXT_BYTES]);
