#include "plan/predict.h"
#include <stdlib.h>
#include <string.h>

enum medium network_medium(const struct team *team)
{
    return team->network && strcasecmp(team->network, "Socket") != 0 ? MEDIUM_RDMA : MEDIUM_TCP;
}

ncclResult_t selector_open_on(struct selector *selector, const struct settings *settings, int nranks,
                              const struct machine_shape *shape)
{
    TRY(selector_open(selector, settings, nranks, shape->domains, shape->fabric));
    selector->one_host |= shape->one_host;
    /* In a two-level plan a rank meets all of its domain, which is worth it only to spare a network. */
    const struct layout *layout = &selector->layout;
    bool stays_flat =
        shape->fabric.medium[BETWEEN_HOSTS] == MEDIUM_NUMA && layout->host_size[layout->largest] > HOST_DIRECT_RANKS;
    for (enum call_kind kind = 0; (int)kind < COLLECTIVE_KINDS; kind++) {
        if (selector_is_forced(selector, kind))
            continue;
        if (shape->has_gaps)
            selector_keep_direct(selector, kind);
        else if (stays_flat)
            selector->overrides.choices[kind].allowed &= ~(1U << ALGORITHM_TWO_LEVEL);
    }
    return ncclSuccess;
}

ncclResult_t selector_open_for(struct selector *selector, const struct team *team)
{
    enum medium network = network_medium(team);
    bool one_host = team->nhosts == 1;
    struct machine_shape shape = {
        .domains = TRY_ALLOC(malloc(team->nranks * sizeof(int)), "the layout of %d ranks", team->nranks),
        .fabric = {{team->settings.shm_disable ? network : MEDIUM_MEMORY, one_host ? MEDIUM_NUMA : network}},
        .one_host = one_host,
    };
    for (int rank = 0; rank < team->nranks; rank++)
        shape.domains[rank] = one_host ? team->members[rank].domain : team->members[rank].host;
    ncclResult_t result = selector_open_on(selector, &team->settings, team->nranks, &shape);
    free(shape.domains);
    return result;
}

void selector_keep_direct(struct selector *selector, enum call_kind kind)
{
    selector->overrides.choices[kind] = (struct choice){1U << ALGORITHM_DIRECT | 1U << ALGORITHM_PAIRWISE, true};
}

static ncclResult_t predict_collective(struct selector *selector, bool direct, const struct call *call,
                                       struct prediction *prediction)
{
    const struct plan *plan;
    if (direct)
        selector_keep_direct(selector, call->kind);
    TRY(selector_choose(selector, call, &plan));
    struct cost_terms terms = plan_cost_terms(plan);
    uint64_t ns = plan_predict_ns(plan, &terms, &selector->fabric, call_bytes(call));
    *prediction = (struct prediction){plan->algorithm, (double)ns / MICROSECOND, 1};
    return ncclSuccess;
}

/* Closes the selector. */
static ncclResult_t predict_with(struct selector *selector, int rank, bool direct, const struct call *call,
                                 struct prediction *prediction)
{
    const struct layout *layout = &selector->layout;
    ncclResult_t result = ncclSuccess;
    if ((int)call->kind < COLLECTIVE_KINDS && layout->nranks > 1) {
        result = predict_collective(selector, direct, call, prediction);
    } else {
        bool far = kind_is_transfer(call->kind) && layout->host[call->peer] != layout->host[rank];
        uint64_t ns = message_predict_ns(selector->fabric.medium[far ? BETWEEN_HOSTS : WITHIN_HOST], call_bytes(call));
        *prediction = (struct prediction){ALGORITHM_DIRECT, (double)ns / MICROSECOND, 1};
    }
    selector_close(selector);
    return result;
}

ncclResult_t predict_call(const struct team *team, const struct machine_shape *shape, bool direct,
                          const struct call *call, struct prediction *prediction)
{
    struct selector selector;
    TRY(selector_open_on(&selector, &team->settings, team->nranks, shape));
    return predict_with(&selector, team->rank, direct, call, prediction);
}

ncclResult_t predict_on_hosts(const struct engine_rank *rank, const struct team *team, const struct call *call,
                              struct prediction *prediction)
{
    (void)rank;
    struct selector selector;
    TRY(selector_open_for(&selector, team));
    bool direct = team->nhosts == 1 && team->nranks <= HOST_DIRECT_RANKS && !team->settings.shm_disable &&
                  !selector_is_forced(&selector, call->kind);
    return predict_with(&selector, team->rank, direct, call, prediction);
}
