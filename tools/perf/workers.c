#include "workers.h"
#include "common/job.h"
#include "options.h"
#include <stdlib.h>

static pthread_barrier_t barrier;
static const double **offered; /* by each thread */
static int nprocesses;

void crew_start(int processes)
{
    nprocesses = processes;
    offered = allocate(options.threads, sizeof *offered);
    pthread_barrier_init(&barrier, NULL, options.threads);
}

void crew_meet(void)
{
    pthread_barrier_wait(&barrier);
}

/* `total` is made of `folded` lists so far. */
static void fold_in(double *total, int folded, const double *next, size_t count, const enum fold *ways, size_t nways)
{
    for (size_t i = 0; i < count; i++) {
        enum fold way = ways[MIN(i, nways - 1)];
        if (way == FOLD_MEAN)
            total[i] += (next[i] - total[i]) / (folded + 1);
        else if (way == FOLD_SUM)
            total[i] += next[i];
        else if (way != FOLD_FIRST)
            total[i] = way == FOLD_MIN ? MIN(total[i], next[i]) : MAX(total[i], next[i]);
    }
}

void crew_fold(const struct worker *worker, double *values, size_t count, const enum fold *ways, size_t nways)
{
    offered[worker->index] = values;
    crew_meet();
    if (worker->index == 0) {
        for (int thread = 1; thread < options.threads; thread++)
            fold_in(values, thread, offered[thread], count, ways, nways);
        double *all = worker->leads ? allocate(nprocesses * count, sizeof *all) : NULL;
        job_gather(values, count * sizeof *values, all);
        for (int process = 1; all && process < nprocesses; process++)
            fold_in(values, process, all + process * count, count, ways, nways);
        free(all);
    }
    crew_meet();
}
