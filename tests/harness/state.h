/* What the harness's two halves share. */
#pragma once

#include "harness/harness.h"

/* Mapped in every process of the job. */
struct job_state {
    ncclUniqueId id;
    _Atomic bool id_made;
    _Atomic unsigned arrivals; /* at all barriers so far */
    struct rank_state {
        _Atomic pid_t pid;
        _Atomic bool doomed, finished;
        char doing[256];
    } ranks[HARNESS_MAX_RANKS];
};

/* Before and after the body. */
void rank_open(struct rank *rank);
void rank_close(struct rank *rank);
