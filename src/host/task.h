/* One call in progress on host memory, and the queues in which a group's calls wait their turn. */
#pragma once

#include "host/rank.h"

struct host_task {
    const struct call *call;
    struct message message; /* of a send or receive */
    struct iovec piece;
    bool zero_copy, in_shm; /* of a collective; with neither, it follows a plan */
    struct call in_place;   /* runs instead of a reduce-scatter whose output is its input's first block */
};

/* The call stays in place until the task is done, and is not between a rank and itself. */
void task_start(struct host_task *task, const struct call *call);
enum host_progress task_advance(struct host_task *task);
/* After a failure: peers must not trust what they read from the call's buffers from now on. */
void task_abandon(struct host_task *task);

/* Orders a group's calls into queues that advance independently: one for each channel of each rank. */
void queues_sort(struct call *calls, size_t ncalls);
/* The end of the queue that starts at `first`. */
struct call *queue_end(struct call *first, struct call *end);

static inline bool call_is_to_self(const struct call *call)
{
    return kind_is_transfer(call->kind) && call->peer == call->host->team->rank;
}

/* Marks the calls as ended in the recorders of their ranks, unless those have failed. */
void calls_complete(const struct call *calls, size_t ncalls);

/* Where any rank's buffers are on a GPU, all ranks cut each call into the same slices, which fit that rank's pinned
 * staging. This is the most bytes of one buffer that a slice covers. */
size_t slice_capacity(bool transfer, int nranks);
size_t slice_count(const struct call *call);
struct call slice_of(const struct call *call, size_t index);
