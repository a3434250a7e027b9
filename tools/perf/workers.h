/* The threads of all processes, which measure together. */
#pragma once

#include "collective.h"

/* One thread, and the ranks that it drives. */
struct worker {
    int index;  /* in its process */
    bool leads; /* the first thread of the first process, which reports */
    struct rank *ranks;
    int count;
    pthread_t thread;
};

#define FOR_EACH_RANK(rank, worker) \
    for (struct rank * (rank) = (worker)->ranks; (rank) < (worker)->ranks + (worker)->count; (rank)++)

enum statistic {
    STATISTIC_FIRST,
    STATISTIC_MEAN,
    STATISTIC_MIN,
    STATISTIC_MAX,
    STATISTIC_SUM
}; /* the first four are the values of -a */

void workers_start(int processes);
/* Waits for the other threads of this process. */
void workers_barrier(void);
/* Reduces all workers' values, each in its own way, into the leader's. The last way serves the remaining values. */
void workers_reduce(const struct worker *worker, double *values, size_t count, const enum statistic *ways,
                    size_t nways);
