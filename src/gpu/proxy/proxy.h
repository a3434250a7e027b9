/* Runs a GPU rank's calls on the host, through pinned memory: for jobs that span hosts or include host ranks, and for
 * GPUs that cannot map each other's memory. */
#pragma once

#include "gpu/driver/runtime.h"

struct proxy;

/* Collective, with the GPU current. Host ranks call host_open(proxied) at this point. */
ncclResult_t proxy_open(struct team *team, const struct gpu_device *device, struct proxy **proxy);
/* Waits for the rank's enqueued calls, unless the team fails. */
void proxy_drain(struct proxy *proxy);
/* Waits for neither streams nor graphs: what they still enqueue of this rank's ends at once, having done nothing. */
void proxy_close(struct proxy *proxy);

/* The host rank that a call must name in its `host` field. */
struct host_rank *proxy_host(const struct proxy *proxy);

/* What is left to enqueue of a job. */
struct proxy_steps {
    void *stream;
    bool captured;
    size_t next, count;
};

/* Starts to enqueue calls of one or more ranks of the current GPU, among them `proxy`'s. The stream must already follow
 * all earlier calls of those ranks. `graph` is what it captures into, or NULL. It may reorder the array.
 * The proxy completes the recorder. */
ncclResult_t proxy_submit(struct proxy *proxy, struct call *calls, size_t ncalls, void *stream, void *graph,
                          struct proxy_steps *steps);
ncclResult_t proxy_enqueue_step(struct proxy *proxy, struct proxy_steps *steps);
