#include "workers.h"
#include "common/job.h"
#include "options.h"
#include <stdlib.h>

static pthread_barrier_t barrier;
static const double **values_of; /* by each thread */
static int nprocesses;

void workers_start(int processes)
{
    nprocesses = processes;
    values_of = allocate(options.threads, sizeof *values_of);
    pthread_barrier_init(&barrier, NULL, options.threads);
}

void workers_barrier(void)
{
    pthread_barrier_wait(&barrier);
}

/* `total` is made of `done` lists so far. */
static void accumulate(double *total, int done, const double *next, size_t count, const enum statistic *ways,
                       size_t nways)
{
    for (size_t i = 0; i < count; i++) {
        enum statistic way = ways[MIN(i, nways - 1)];
        if (way == STATISTIC_MEAN)
            total[i] += (next[i] - total[i]) / (done + 1);
        else if (way == STATISTIC_SUM)
            total[i] += next[i];
        else if (way != STATISTIC_FIRST)
            total[i] = way == STATISTIC_MIN ? MIN(total[i], next[i]) : MAX(total[i], next[i]);
    }
}

void workers_reduce(const struct worker *worker, double *values, size_t count, const enum statistic *ways, size_t nways)
{
    values_of[worker->index] = values;
    workers_barrier();
    if (worker->index == 0) {
        for (int thread = 1; thread < options.threads; thread++)
            accumulate(values, thread, values_of[thread], count, ways, nways);
        double *all = worker->leads ? allocate(nprocesses * count, sizeof *all) : NULL;
        job_gather(values, count * sizeof *values, all);
        for (int process = 1; all && process < nprocesses; process++)
            accumulate(values, process, all + process * count, count, ways, nways);
        free(all);
    }
    workers_barrier();
}
