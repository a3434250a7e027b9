/* What a call would run as, and for how long, without running it. */
#pragma once

#include "comm/team.h"

struct prediction {
    int algorithm;       /* for algorithm_name */
    double microseconds; /* from the cost model: not a measurement */
};

/* Reads only the call's kind, type, operator and count, and needs no peer. */
ncclResult_t predict_call(const struct team *team, const struct call *call, struct prediction *prediction);

/* Algorithms count from 0. NULL for any other number. */
const char *algorithm_name(int algorithm);
