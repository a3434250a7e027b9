/* Which plans exist for a kind of call on a layout. */
#pragma once

#include "plan/plan.h"

enum { MAX_PLANS = 24, PLAN_TEXT_BYTES = RADICES_TEXT_BYTES + 48 };

/* From this many bytes, exact radices are prime: fewer peers at a time, in more phases. */
#define PRIME_RADICES_FROM GIB

struct algorithm_table {
    int count;
    struct plan plans[MAX_PLANS];
};

/* For two ranks or more. The layout must outlive the plans. */
void algorithm_table_fill(struct algorithm_table *table, enum call_kind kind, const struct layout *layout);

/* The all-gather with these radices. One radix is repeated, by Bruck's algorithm unless the size is a power of it.
 * False for a sequence that does not multiply to the size. */
bool plan_all_gather(struct plan *plan, const struct layout *layout, struct radices radices);

/* Algorithms count from 0. NULL for any other number. */
const char *algorithm_name(int algorithm);
bool algorithm_covers(enum algorithm algorithm, enum call_kind kind);

/* Writes "radix 4x4x6", or "twolevel ring on 4 rails". */
const char *plan_describe(const struct plan *plan, char text[PLAN_TEXT_BYTES]);
