/* The processes that a launcher started together. They talk through the launcher, never through the library that is
 * being measured, so a faulty library cannot hide its faults. Every process makes the same calls, from one thread at a
 * time. */
#pragma once

#include "launch/launch.h"

/* For a launcher that carries no notes itself. */
extern const struct launcher launcher_tcp;

/* Ends the process if its launcher started several and cannot be joined. */
const struct launch_state *job_join(void);
void job_leave(void);

/* `all` receives every process's bytes in rank order, on the processes where it is not NULL. */
void job_gather(const void *mine, size_t bytes, void *all);
void job_broadcast(void *data, size_t bytes, int root);
void job_barrier(void);
