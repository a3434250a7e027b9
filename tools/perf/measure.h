/* Times and checks one test. All workers call these together. */
#pragma once

#include "workers.h"

/* The distance between the two places that -E alternates between. */
#define ROTATION_BYTES (192 * MIB)

/* Meaningful on the leader only. */
struct measurement {
    bool taken, checked;
    double seconds, cpu_seconds; /* of one call */
    double algorithm_bandwidth, bus_bandwidth;
    uint64_t wrong;
    double *iteration_seconds; /* with -I: the slowest rank's. The caller frees it. */
};

void measure_warm_up(const struct worker *worker, const struct test *test);
struct measurement measure(const struct worker *worker, const struct test *test);
/* Waits for the worker's streams, and then for the process's other threads. */
void measure_settle(const struct worker *worker);
/* The element type on this rank's device. */
enum element measure_element(const struct test *test, const struct rank *rank);
