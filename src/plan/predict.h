/* What a team's calls run as, and for how long, without running them. */
#pragma once

#include "bootstrap/team.h"
#include "plan/selector.h"

struct prediction {
    int algorithm;       /* for algorithm_name */
    double microseconds; /* from the cost model: not a measurement */
};

/* Reads only the call's kind, type, operator, count and peer, and needs no other rank. */
ncclResult_t predict_call(const struct team *team, const struct call *call, struct prediction *prediction);

enum medium network_medium(const struct team *team);
ncclResult_t selector_open_for(struct selector *selector, const struct team *team);
