/* Runs a GPU rank's calls on the host, through pinned memory: for jobs that span hosts or include host ranks, and for
 * GPUs that cannot map each other's memory. */
#pragma once

#include "gpu/driver/runtime.h"

struct relay;

/* Collective, with the GPU current. Host ranks call host_open(relayed) at this point. */
ncclResult_t relay_open(struct team *team, const struct gpu_device *device, struct relay **relay);
/* Waits for the rank's enqueued calls, unless the team fails. */
void relay_drain(struct relay *relay);
/* Waits for neither streams nor graphs: what they still enqueue of this rank's ends at once, having done nothing. */
void relay_close(struct relay *relay);

/* The host rank that a call must name in its `host` field. */
struct host_rank *relay_host(const struct relay *relay);

/* What is left to enqueue of a job. */
struct relay_steps {
    void *stream;
    bool captured;
    size_t next, count;
};

/* Starts to enqueue calls of one or more ranks of the current GPU, among them `relay`'s. The stream must already follow
 * all earlier calls of those ranks. `graph` is what it captures into, or NULL. It may reorder the array.
 * The relay completes the journal. */
ncclResult_t relay_submit(struct relay *relay, struct call *calls, size_t ncalls, void *stream, void *graph,
                          struct relay_steps *steps);
ncclResult_t relay_enqueue_step(struct relay *relay, struct relay_steps *steps);
