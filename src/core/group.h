/* A thread's open group: the calls and jobs that its outermost end will start together. */
#pragma once

#include "base/call.h"
#include "core/async_job.h"

enum { MAX_GROUP_CALLS = 1 << 20 };

/* A communicator's part in the open group that has calls of it. */
struct group_member {
    _Atomic(struct group *) group;
    struct ncclComm *next, *next_closed;
    bool calls_itself;
    void *launch_event, *launch_stream;
};

void group_start(void);
/* Notes `result` first, for a call that is lowered to a group of several. */
ncclResult_t group_end(ncclResult_t result);
/* Ends the outermost group, runs none of it, and gives what the cost model expects of its slowest communicator. */
ncclResult_t group_simulate_end(float *microseconds);
int group_depth(void);

/* Runs a checked call outside any group. The caller holds the communicator as its issuer. */
ncclResult_t group_run_alone(struct ncclComm *comm, struct call *call);

/* Has the open group hold a communicator, as what follows needs, and tells whether it can take a call. */
ncclResult_t group_enlist(struct ncclComm *comm, const char *function);
/* The same in two steps, which look up the thread's state once. */
struct group *group_if_open(void);
ncclResult_t group_enlist_in(struct group *group, struct ncclComm *comm, const char *function);
ncclResult_t group_add(struct ncclComm *comm, const struct call *call);
ncclResult_t group_add_launch_event(struct ncclComm *comm, void *event, void *stream, const char *function);

/* Work that is no engine's call. It is the first member of a struct that holds its arguments. */
struct group_step {
    struct ncclComm *comm; /* enlisted */
    ncclResult_t (*run)(const struct group_step *step);
    bool last; /* it runs after the group's calls, not before them */
    struct group_step *next;
};

/* Takes a copy of `bytes` bytes. */
ncclResult_t group_add_step(const struct group_step *step, size_t bytes);
/* That copy, which lasts until the group has ended. */
const struct group_step *group_newest_step(void);

/* Returns `result`. If that is an error, the open group's end will drop everything and return it too. */
ncclResult_t group_note(ncclResult_t result);
/* Takes a copy of `bytes` bytes. It runs now, or at the end of the open group. */
ncclResult_t group_submit_job(const struct async_job *job, size_t bytes);
/* Keeps a communicator that the caller has closed from being freed before the open group ends. */
void group_keep_closed(struct ncclComm *comm);
