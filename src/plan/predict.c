#include "plan/predict.h"
#include <stdlib.h>
#include <string.h>

enum medium network_medium(const struct team *team)
{
    return team->network && !strcasecmp(team->network, "UCX") ? MEDIUM_RDMA : MEDIUM_TCP;
}

ncclResult_t selector_open_for(struct selector *selector, const struct team *team)
{
    enum medium network = network_medium(team);
    struct fabric fabric = {{team->settings.shm_disable ? network : MEDIUM_MEMORY, network}};
    int *hosts = malloc(team->nranks * sizeof *hosts);
    if (!hosts)
        return fail_errno("cannot allocate the layout of %d ranks", team->nranks);
    for (int rank = 0; rank < team->nranks; rank++)
        hosts[rank] = team->members[rank].host;
    ncclResult_t result = selector_open(selector, &team->settings, team->nranks, hosts, fabric);
    free(hosts);
    return result;
}

static ncclResult_t predict_collective(struct selector *selector, const struct call *call,
                                       struct prediction *prediction)
{
    /* Unless told otherwise, the ranks of one host reach each other's data directly. */
    if (selector->layout.nhosts == 1 && !selector_is_forced(selector, call->kind))
        selector->overrides.choices[call->kind] =
            (struct choice){1U << ALGORITHM_DIRECT | 1U << ALGORITHM_PAIRWISE, true};
    const struct plan *plan;
    TRY(selector_choose(selector, call, &plan));
    struct cost_terms terms = plan_cost_terms(plan);
    uint64_t ns = plan_predict_ns(plan, &terms, &selector->fabric, call_bytes(call));
    *prediction = (struct prediction){plan->algorithm, (double)ns / MICROSECOND};
    return ncclSuccess;
}

ncclResult_t predict_call(const struct team *team, const struct call *call, struct prediction *prediction)
{
    struct selector selector;
    TRY(selector_open_for(&selector, team));
    if (team->nhosts == 1 && team->device != DEVICE_HOST)
        selector.fabric.medium[WITHIN_HOST] = MEDIUM_GPU;

    ncclResult_t result = ncclSuccess;
    if ((int)call->kind < COLLECTIVE_KINDS && team->nranks > 1) {
        result = predict_collective(&selector, call, prediction);
    } else {
        bool far = kind_is_transfer(call->kind) && team->members[call->peer].host != team->members[team->rank].host;
        uint64_t ns = message_predict_ns(selector.fabric.medium[far ? BETWEEN_HOSTS : WITHIN_HOST], call_bytes(call));
        *prediction = (struct prediction){ALGORITHM_DIRECT, (double)ns / MICROSECOND};
    }
    selector_close(&selector);
    return result;
}
