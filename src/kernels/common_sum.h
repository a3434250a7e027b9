/* The reductions that have loops, and a kernel, of their own. */
#pragma once

#include "base/element.h"

static inline bool is_common_sum(enum element type, enum reduce_op op)
{
    return (op == OP_SUM || op == OP_AVG) && element_is_common_float(type);
}

/* The tile loops average by multiplying, which is exact only for a power of two. */
static inline bool needs_division(unsigned op, unsigned nranks)
{
    return op == OP_AVG && nranks & (nranks - 1);
}
