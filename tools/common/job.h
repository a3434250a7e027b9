/* The processes that a launcher started together. They talk through the launcher, never through the library that is
 * being measured, so a faulty library cannot hide its faults. Every process makes the same calls, from one thread at a
 * time. */
#pragma once

#include <stddef.h>

struct job {
    const char *launcher; /* NULL for a process that was started alone */
    int rank, size;
    int local_rank; /* among the processes on this machine, as far as the launcher says */
};

/* Ends the process if its launcher started several and cannot be joined. */
const struct job *job_join(void);
void job_leave(void);

/* `all` receives every process's bytes in rank order, on the processes where it is not NULL. */
void job_gather(const void *mine, size_t bytes, void *all);
void job_broadcast(void *data, size_t bytes, int root);
void job_barrier(void);
