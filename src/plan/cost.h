/* Predicts a plan's time from the rounds that its generators give. It counts in integers, so that ranks with different
 * processors or rounding modes choose alike. */
#pragma once

#include "plan/plan.h"

enum medium { MEDIUM_MEMORY, MEDIUM_TCP, MEDIUM_RDMA, MEDIUM_GPU, MEDIUM_PCIE, MEDIUM_NUMA, MEDIA };
enum reach { WITHIN_HOST, BETWEEN_HOSTS, REACHES };

struct fabric {
    enum medium medium[REACHES];
};

/* Nominal figures for each kind of hardware; none is fitted to a measurement. */
struct medium_model {
    const char *name;
    uint64_t latency_ns, message_ns, bytes_per_us;
    uint64_t adapter_ns;           /* what a message costs the other ranks that share its adapter */
    uint64_t reduced_bytes_per_us; /* of sources */
};

extern const struct medium_model medium_models[MEDIA];

/* What the busiest rank does for one segment. Messages and chunks count in each round's busier direction. */
struct cost_terms {
    struct traffic {
        uint64_t rounds, messages, chunks;
    } traffic[REACHES];
    uint64_t worked_chunks; /* reduced or copied */
    uint64_t idle_rounds;
};

/* Takes time in proportion to the plan's rounds. */
struct cost_terms plan_cost_terms(const struct plan *plan);

/* `bytes` is call_bytes(). */
uint64_t plan_predict_ns(const struct plan *plan, const struct cost_terms *terms, const struct fabric *fabric,
                         size_t bytes);
uint64_t message_predict_ns(enum medium medium, size_t bytes);

/* Exactly what one rank sends in a whole call, headers aside. */
struct volume {
    uint64_t messages, bytes;
};

struct volume plan_volume(const struct plan *plan, const struct role *role, size_t bytes);
