#include "plan/selector.h"
#include "base/log.h"

static ncclResult_t plan_radix_rules(struct selector *selector)
{
    for (int i = 0; i < selector->overrides.nrules && selector->layout.nranks > 1; i++) {
        const struct radices *radices = &selector->overrides.rules[i].radices;
        struct plan plan;
        char text[RADICES_TEXT_BYTES];
        if (!radices->count)
            continue;
        if (!plan_all_gather(&plan, &selector->layout, *radices)) {
            log_warn("TUTTI_ALLGATHER_RADIX: %s does not multiply to %d ranks, so the radices are chosen automatically",
                     radices_text(radices, text), selector->layout.nranks);
            continue;
        }
        selector->rule_plans[i] = TRY_ALLOC(malloc(sizeof plan), "a plan");
        *selector->rule_plans[i] = plan;
    }
    return ncclSuccess;
}

ncclResult_t selector_open(struct selector *selector, const struct settings *settings, int nranks, const int *hosts,
                           struct fabric fabric)
{
    *selector = (struct selector){.fabric = fabric, .reproducible = settings->reproducible};
    TRY(overrides_parse(settings, &selector->overrides));
    TRY(layout_create(&selector->layout, nranks, hosts));
    selector->one_host = selector->layout.nhosts == 1;
    ncclResult_t result = plan_radix_rules(selector);
    if (result != ncclSuccess)
        selector_close(selector);
    return result;
}

void selector_close(struct selector *selector)
{
    for (int kind = 0; kind < COLLECTIVE_KINDS; kind++)
        free(selector->candidate_lists[kind]);
    for (int i = 0; i < MAX_RADIX_RULES; i++)
        free(selector->rule_plans[i]);
    layout_destroy(&selector->layout);
}

bool selector_is_forced(const struct selector *selector, enum call_kind kind)
{
    return (int)kind < COLLECTIVE_KINDS && overrides_force(&selector->overrides, kind);
}

/* Where no exact radices exist, the circulant schedule stands in for them. */
static unsigned with_stand_in(const struct selector *selector, unsigned allowed)
{
    struct radices radices;
    bool needed = allowed >> ALGORITHM_RADIX & 1 && !radices_prime(selector->layout.nranks, &radices);
    return allowed | (unsigned)needed << ALGORITHM_CIRCULANT;
}

ncclResult_t selector_candidates(struct selector *selector, enum call_kind kind, struct candidates **candidates)
{
    if (!selector->candidate_lists[kind]) {
        struct candidates *made = TRY_ALLOC(calloc(1, sizeof *made), "the plans of %s", kind_name(kind));
        algorithm_table_fill(&made->table, kind, &selector->layout);
        for (int i = 0; i < made->table.count; i++)
            made->terms[i] = plan_cost_terms(&made->table.plans[i]);
        made->choice = selector->overrides.choices[kind];
        if (made->choice.forced)
            made->choice.allowed = with_stand_in(selector, made->choice.allowed);
        selector->candidate_lists[kind] = made;
    }
    *candidates = selector->candidate_lists[kind];
    return ncclSuccess;
}

static const struct plan *cheapest(const struct selector *selector, const struct candidates *candidates,
                                   struct choice choice, size_t bytes, bool in_rank_order)
{
    const struct plan *best = NULL;
    uint64_t best_ns = UINT64_MAX;
    for (int i = 0; i < candidates->table.count; i++) {
        const struct plan *plan = &candidates->table.plans[i];
        if (!(choice.allowed >> plan->algorithm & 1) || !plan_suits(plan, bytes) ||
            (in_rank_order ? !plan->in_rank_order : plan->on_request && !choice.forced))
            continue;
        uint64_t ns = plan_predict_ns(plan, &candidates->terms[i], &selector->fabric, bytes);
        if (!best || ns < best_ns) {
            best = plan;
            best_ns = ns;
        }
    }
    return best;
}

/* Radices that were spelt out select the radix algorithm, unless the settings rule it out. */
static const struct plan *plan_by_rule(const struct selector *selector, const struct candidates *candidates,
                                       size_t bytes)
{
    size_t gathered = bytes * selector->layout.nranks;
    for (int i = 0; i < selector->overrides.nrules && candidates->choice.allowed >> ALGORITHM_RADIX & 1; i++) {
        const struct radix_rule *rule = &selector->overrides.rules[i];
        if (gathered < rule->from || gathered >= rule->to)
            continue;
        if (selector->rule_plans[i] || !rule->radices.count)
            return selector->rule_plans[i];
        return cheapest(selector, candidates, (struct choice){with_stand_in(selector, 1U << ALGORITHM_RADIX)}, bytes,
                        false);
    }
    return NULL;
}

/* Only the rounding of floats depends on the order. Within one host, narrow floats are rounded once by default. */
static bool needs_rank_order(const struct selector *selector, const struct candidates *candidates,
                             const struct call *call)
{
    if (!kind_reduces(call->kind) || element_is_integer(call->type) || call->op == OP_MIN || call->op == OP_MAX)
        return false;
    return selector->reproducible ||
           (selector->one_host && element_bytes(call->type) < sizeof(float) && !candidates->choice.forced);
}

ncclResult_t selector_choose(struct selector *selector, const struct call *call, const struct plan **plan)
{
    struct candidates *candidates;
    TRY(selector_candidates(selector, call->kind, &candidates));
    size_t bytes = call->kind == CALL_BARRIER ? 0 : call_bytes(call);
    bool in_rank_order = needs_rank_order(selector, candidates, call);
    if (!candidates->last_plan || candidates->last_bytes != bytes || candidates->last_in_rank_order != in_rank_order) {
        const struct plan *best = call->kind == CALL_ALL_GATHER ? plan_by_rule(selector, candidates, bytes) : NULL;
        if (!best)
            best = cheapest(selector, candidates, candidates->choice, bytes, in_rank_order);
        if (!best)
            best = cheapest(selector, candidates, (struct choice){.allowed = ~0U}, bytes, in_rank_order);
        candidates->last_plan = best;
        candidates->last_bytes = bytes;
        candidates->last_in_rank_order = in_rank_order;
    }
    *plan = candidates->last_plan;
    return ncclSuccess;
}
