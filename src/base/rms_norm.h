/* What tuttiAllReduceAddRMSNorm does once the sum is in `data`. Device code includes this too. */
#pragma once

#include "base/element.h"

struct rms_norm {
    char *data, *residual;
    const char *weight;
    size_t rows, width;
    float epsilon;
    enum element type;
};
