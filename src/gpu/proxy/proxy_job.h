/* A group of proxied calls, as the stream and the proxy's thread work through it together.
 *
 * The stream's side is fixed when it is enqueued, and may be replayed by a graph, yet the order in which slices can
 * move depends on the peers. So the stream runs a known number of identical steps, "wait for an order, copy what it
 * says, acknowledge", and the thread decides as it goes which slice each step moves. */
#pragma once

#include "host/task.h"
#include "kernels/proxy.h"

enum { PROXY_ORDERS = 8 };

/* In pinned memory. A job's step i uses slot i % PROXY_ORDERS. */
struct proxy_control {
    _Alignas(CACHE_LINE) _Atomic uint32_t started; /* the stream writes a job's number here, and the thread clears it */
    struct {
        _Alignas(CACHE_LINE) _Atomic uint32_t ready; /* the thread sets it, and the stream clears it */
        struct proxy_order order;
    } slots[PROXY_ORDERS];
};

/* The pinned memory through which one rank's slices pass. */
size_t proxy_staging_bytes(int nranks);

struct proxy_job;

/* The calls are sorted into queues. `staging_of` gives a rank's staging. Calls from a rank to itself are left out. */
ncclResult_t proxy_job_create(const struct call *calls, size_t ncalls, char *(*staging_of)(const struct host_rank *),
                              struct proxy_job **job);
void proxy_job_destroy(struct proxy_job *job);

/* The steps that copy. One more follows them, with no kernel, which holds the stream until the peers are served. */
size_t proxy_job_steps(const struct proxy_job *job);
struct host_rank *const *proxy_job_ranks(const struct proxy_job *job, size_t *nranks);

/* Once the stream has started the job: does its work, or as much as it can before a team fails. Gives the number of
 * steps ordered. */
size_t proxy_job_run(struct proxy_job *job, struct proxy_control *control);
/* Lets the stream through the remaining steps. It touches no rank. */
void proxy_job_finish(const struct proxy_job *job, struct proxy_control *control, size_t ordered);

/* Pauses between two looks at memory that a stream will write. `since` is 0 at first. */
void proxy_pause(uint64_t *since);
