/* Runs calls on host memory. */
#pragma once

#include "bootstrap/team.h"

struct host_rank;

/* Collective. With `proxied`, some rank's buffers are on a GPU and reach it in slices, so all ranks work in slices. */
ncclResult_t host_open(struct team *team, bool proxied, struct host_rank **rank);
/* No call of the rank may be running. */
void host_close(struct host_rank *rank);

/* Runs a group's recorded calls, of any number of ranks, to their end on this thread. It may reorder the array.
 * team_fail ends the wait. */
ncclResult_t host_run(struct call *calls, size_t ncalls);

/* A host stream runs groups in order on a thread of its own. A rank's calls run in the order they were issued,
 * whichever streams they are on. */
struct host_stream;
ncclResult_t host_stream_create(struct host_stream **stream);
/* Waits for the stream's work first. */
void host_stream_destroy(struct host_stream *stream);
bool host_stream_exists(const void *stream);
/* Groups are numbered from 1 in each stream; this is the last one submitted. */
uint64_t host_stream_mark(struct host_stream *stream);
/* Waits for the groups up to `mark`: ncclInProgress if the time runs out, else the first error among them. */
ncclResult_t host_stream_wait(struct host_stream *stream, uint64_t mark, uint64_t timeout_ns);

/* What a group's end calls: runs the calls here if any has a NULL stream, or else queues a copy of them. */
ncclResult_t host_submit(struct call *calls, size_t ncalls);
/* The same for a function, which takes its turn among the rank's calls and gets a copy of `argument`. */
typedef ncclResult_t host_function(struct host_rank *rank, const void *argument);
ncclResult_t host_submit_function(struct host_rank *rank, void *stream, host_function *function, const void *argument,
                                  size_t bytes);
/* Whether the rank has nothing queued. */
bool host_is_idle(const struct host_rank *rank);
/* Waits for the rank's queued calls; they end promptly if the team has failed. */
void host_drain(struct host_rank *rank);
