/* Chooses the plan of each call, from nothing but what all ranks agree on. */
#pragma once

#include "plan/algorithms.h"
#include "plan/cost.h"
#include "plan/overrides.h"

/* The plans of one kind, made when that kind is first used. */
struct candidates {
    struct algorithm_table table;
    struct cost_terms terms[MAX_PLANS];
    struct choice choice;
    /* Programs repeat their calls. */
    size_t last_bytes;
    bool last_in_rank_order;
    const struct plan *last_plan;
};

struct selector {
    struct layout layout;
    struct fabric fabric;
    struct overrides overrides;
    bool reproducible, one_host;
    struct candidates *candidate_lists[COLLECTIVE_KINDS];
    struct plan *rule_plans[MAX_RADIX_RULES]; /* NULL for `auto`, and for a sequence that does not fit */
};

/* hosts[rank] is as for layout_create. The selector must not move afterwards. */
ncclResult_t selector_open(struct selector *selector, const struct settings *settings, int nranks, const int *hosts,
                           struct fabric fabric);
void selector_close(struct selector *selector);

/* Whether the settings name an algorithm, or radices, for this kind. */
bool selector_is_forced(const struct selector *selector, enum call_kind kind);

/* These two need two ranks or more. What they give lasts as long as the selector. */
ncclResult_t selector_candidates(struct selector *selector, enum call_kind kind, struct candidates **candidates);
ncclResult_t selector_choose(struct selector *selector, const struct call *call, const struct plan **plan);

/* Whether a plan is meant for calls with this call_bytes(). */
static inline bool plan_suits(const struct plan *plan, size_t bytes)
{
    size_t buffer_bytes = kind_is_sliced(plan->kind) ? bytes : bytes * plan->layout->nranks;
    return !plan->to || (plan->from <= buffer_bytes && buffer_bytes < plan->to);
}
