/* What a team's calls run as, and for how long, without running them. */
#pragma once

#include "base/engine.h"
#include "bootstrap/team.h"
#include "plan/selector.h"

/* Up to this many ranks of one host always read each other directly. More follow plans, in which each has few peers. */
enum { HOST_DIRECT_RANKS = 16 };

/* What the selector knows of the machines. The engines, their reports and `tutti plan` all choose from one of these. */
struct machine_shape {
    int *domains; /* by rank, as a layout's hosts: each has faster paths inside it than out of it */
    struct fabric fabric;
    bool one_host; /* however many domains */
    /* All ranks would be one domain but for some slow pairs. A plan that forwards data could lead it through those. */
    bool has_gaps;
};

struct prediction {
    int algorithm;       /* for algorithm_name */
    double microseconds; /* from the cost model: not a measurement */
    int channels;        /* the most thread blocks, or 1 on the host */
    bool low_latency;    /* the LL protocol */
};

enum medium network_medium(const struct team *team);
ncclResult_t selector_open_on(struct selector *selector, const struct settings *settings, int nranks,
                              const struct machine_shape *shape);
/* For calls on host memory. */
ncclResult_t selector_open_for(struct selector *selector, const struct team *team);
/* Makes the selector give, for this kind, what ranks run when they reach each other's data directly. */
void selector_keep_direct(struct selector *selector, enum call_kind kind);

/* Whether a rank exchanges data with every other, which on one host needs no messages. */
static inline bool plan_is_direct(const struct plan *plan)
{
    return plan->algorithm == ALGORITHM_DIRECT || plan->algorithm == ALGORITHM_PAIRWISE;
}

/* These read only the call's kind, type, operator, count and peer, and need no other rank. */
ncclResult_t predict_call(const struct team *team, const struct machine_shape *shape, bool direct,
                          const struct call *call, struct prediction *prediction);
/* The host engine's `predict`. */
ncclResult_t predict_on_hosts(const struct engine_rank *rank, const struct team *team, const struct call *call,
                              struct prediction *prediction);
