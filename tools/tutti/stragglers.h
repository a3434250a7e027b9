/* Finds slow ranks and slow links in the summaries of a communicator's ranks. It does no I/O and reads no clock. */
#pragma once

#include "diag/counters.h"

struct straggler {
    int rank;
    double share;            /* of the time, by which a typical rank waits more than this one */
    double seconds_per_call; /* the same for each of its calls; 0 if it has issued none, as when it replays graphs */
};

struct slow_link {
    int from, to;
    double share;            /* of the time, for which it was starved */
    double bytes_per_second; /* while it was */
};

struct findings {
    struct straggler *stragglers; /* in the order of their ranks */
    struct slow_link *slow_links; /* the most starved first */
    size_t nstragglers, nslow_links;
    int length; /* of the periods that were compared */
};

/* A rank that has not answered has a NULL summary. */
struct findings findings_make(const struct summary *const *summaries, int nranks);
void findings_free(struct findings *findings);

/* Of the time in the last periods of that length. */
double waited_share(const struct summary *summary, int length);
