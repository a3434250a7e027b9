#include "plan/cost.h"

const struct medium_model medium_models[MEDIA] = {
    [MEDIUM_MEMORY] = {"memory", 500, 200, 6000, 0, 12000}, [MEDIUM_TCP] = {"tcp", 15000, 4000, 3000, 500, 12000},
    [MEDIUM_RDMA] = {"rdma", 2000, 400, 12000, 20, 12000},  [MEDIUM_GPU] = {"gpu", 4000, 0, 200000, 0, 2000000},
    [MEDIUM_PCIE] = {"pcie", 4000, 0, 20000, 0, 2000000},   [MEDIUM_NUMA] = {"numa", 1000, 400, 4000, 20, 12000},
};

static uint64_t count_chunks(const struct plan *plan, const struct transfer *transfers, int count, int rank,
                             enum reach *reach)
{
    uint64_t chunks = 0;
    for (int i = 0; i < count; i++) {
        chunks += transfers[i].span.count;
        if (plan->layout->host[transfers[i].peer] != plan->layout->host[rank])
            *reach = BETWEEN_HOSTS;
    }
    return chunks;
}

/* The first rank of the largest host, as the root, does at least as much as any other. */
struct cost_terms plan_cost_terms(const struct plan *plan)
{
    const struct layout *layout = plan->layout;
    int rank = layout_rank(layout, layout->largest, 0);
    struct role role = {.rank = rank, .root = rank};
    struct cost_terms terms = {0};
    for (int k = 0; k < plan->nrounds; k++) {
        struct round round;
        plan_round(plan, &role, k, &round);
        /* A ring goes at the pace of its slowest link. */
        enum reach reach = plan->algorithm == ALGORITHM_RING && layout->nhosts > 1 ? BETWEEN_HOSTS : WITHIN_HOST;
        uint64_t sent = count_chunks(plan, round.sends, round.nsends, rank, &reach);
        uint64_t received = count_chunks(plan, round.recvs, round.nrecvs, rank, &reach);
        terms.traffic[reach].rounds += round.nsends || round.nrecvs;
        terms.traffic[reach].messages += MAX(round.nsends, round.nrecvs);
        terms.traffic[reach].chunks += MAX(sent, received);
        if (round.reduce.nsources)
            terms.worked_chunks += (uint64_t)round.reduce.nsources * round.reduce.out.count;
        for (int i = 0; i < round.ncopies; i++)
            terms.worked_chunks += round.copies[i].to.count;
        terms.idle_rounds += round_is_idle(&round) + round.skip;
        k += round.skip;
    }
    return terms;
}

/* How many ranks of a host use its network adapter at the same time. */
static uint64_t sharing(const struct plan *plan)
{
    const struct layout *layout = plan->layout;
    if (plan->algorithm == ALGORITHM_TWO_LEVEL)
        return plan->nrails;
    if (plan->algorithm == ALGORITHM_RING || plan->algorithm == ALGORITHM_KNOMIAL)
        return layout->crossings;
    bool only_root = plan->algorithm == ALGORITHM_DIRECT && plan->nstages == 1 && kind_has_root(plan->kind);
    return only_root ? 1 : layout->host_size[layout->largest];
}

uint64_t plan_predict_ns(const struct plan *plan, const struct cost_terms *terms, const struct fabric *fabric,
                         size_t bytes)
{
    struct cut cut = plan_cut(plan, bytes, false);
    uint64_t chunk_bytes = divide_up(bytes, cut.nsegments * (kind_is_sliced(plan->kind) ? plan->nchunks : 1));
    uint64_t waiting = 0, rounds = 0;
    uint64_t working =
        terms->worked_chunks * chunk_bytes * 1000 / medium_models[fabric->medium[WITHIN_HOST]].reduced_bytes_per_us;
    for (enum reach reach = 0; reach < REACHES; reach++) {
        const struct traffic *traffic = &terms->traffic[reach];
        const struct medium_model *model = &medium_models[fabric->medium[reach]];
        uint64_t users = reach == BETWEEN_HOSTS ? sharing(plan) : 1;
        rounds += traffic->rounds;
        waiting += traffic->rounds * model->latency_ns;
        working += traffic->messages * (model->message_ns + (users - 1) * model->adapter_ns);
        working += traffic->chunks * chunk_bytes * users * 1000 / model->bytes_per_us;
    }
    /* The first segment also waits out the rounds of others. Later ones run two at a time, which halves the waits. */
    __uint128_t first = (__uint128_t)(waiting + working) * (rounds + terms->idle_rounds) / MAX(1, rounds);
    return MIN(first + (__uint128_t)(cut.nsegments - 1) * (waiting / 2 + working), UINT64_MAX);
}

uint64_t message_predict_ns(enum medium medium, size_t bytes)
{
    const struct medium_model *model = &medium_models[medium];
    return model->latency_ns + model->message_ns + bytes * 1000 / model->bytes_per_us;
}

/* A span's bytes in all segments. In a sliced buffer the last segment has some full chunks, and then a short one. */
static uint64_t span_bytes(const struct plan *plan, const struct span *span, struct cut cut, size_t bytes)
{
    if (!kind_is_sliced(plan->kind))
        return span->count * bytes;
    size_t earlier = (cut.nsegments - 1) * cut.chunk_bytes, last = bytes - earlier * plan->nchunks;
    uint64_t total = span->count * earlier;
    for (int i = 0; i < span->count; i++)
        total += MIN(cut.chunk_bytes, last - MIN(last, span_chunk(span, i) * cut.chunk_bytes));
    return total;
}

struct volume plan_volume(const struct plan *plan, const struct role *role, size_t bytes)
{
    struct cut cut = plan_cut(plan, bytes, false);
    struct volume volume = {0};
    for (int k = 0; k < plan->nrounds; k++) {
        struct round round;
        plan_round(plan, role, k, &round);
        volume.messages += round.nsends * cut.nsegments;
        for (int i = 0; i < round.nsends; i++)
            volume.bytes += span_bytes(plan, &round.sends[i].span, cut, bytes);
    }
    return volume;
}
