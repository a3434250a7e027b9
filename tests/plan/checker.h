/* Runs a plan on symbols for all ranks at once, from the generators that the library itself runs. */
#pragma once

#include "plan/algorithms.h"

enum verdict {
    PLAN_IS_SOUND,
    /* A transfer has no counterpart in its round. When all do, the earliest unfinished round can always finish, so the
     * plan cannot deadlock even if links buffer nothing. */
    PLAN_UNMATCHED,
    PLAN_OUT_OF_BOUNDS, /* it touches memory that the rank lacks, or writes the input */
    PLAN_HAZARD,        /* a receive writes what another transfer of its round uses */
    PLAN_WRONG_CHUNK,   /* it reads a chunk that was never written, or takes one chunk for another */
    PLAN_WRONG_RESULT,  /* a contribution is missing or repeated, or an average is not divided exactly once */
    PLAN_BITS_DIFFER,   /* ranks reduction in different orders, or not in rank order as promised */
};

enum placing { OUT_OF_PLACE, IN_PLACE, ODD_RANKS_IN_PLACE };

struct check {
    const struct plan *plan;
    int root;
    enum placing placing;
    void (*tamper)(int rank, int k, struct round *round); /* to break a plan on purpose */

    /* Results. */
    int rank, k;        /* where it went wrong */
    long most_sent;     /* chunks, by one rank */
    long between_hosts; /* chunks, in all */
};

enum verdict check_plan(struct check *check);

enum distribution { HOST_EACH, EVEN_HOSTS, UNEVEN_HOSTS, SCATTERED_HOSTS, ONE_LONE_RANK, ONE_HOST, DISTRIBUTIONS };

/* Writes hosts[rank]. */
void distribute_ranks(enum distribution distribution, int nranks, int *hosts);
