/* Management calls that wait for other ranks, such as init, split and window registration, run as async jobs. One
 * thread can then make them for many ranks in a group, and a non-blocking communicator can leave them in the
 * background. A communicator's jobs run in order, one at a time. */
#pragma once

#include "base/util.h"

/* The first member of a struct that holds the call's arguments. group_submit_job is the usual way to run one. */
struct async_job {
    struct ncclComm *comm; /* which a copy of the job holds */
    ncclResult_t (*run)(struct async_job *job);
    /* Optional. Called once: after `run`, or instead of it if the job is dropped. */
    void (*end)(struct async_job *job, ncclResult_t result);
    bool background; /* the caller gets ncclInProgress, and the result through ncclCommGetAsyncError */
    /* Optional. What cannot wait for earlier jobs: it runs on the caller's thread, once the job cannot be dropped. */
    void (*start)(struct async_job *job);

    struct async_job *next;
    struct async_waiter *waiter;
};

/* A communicator's started jobs, and how its latest background job ended. */
struct async_queue {
    struct async_job *first, *last;
    _Atomic ncclResult_t failure;
    char *failure_text;
};

/* Copies `bytes` bytes, or else ends the job. The caller holds job->comm. What follows takes copies, and frees them. */
ncclResult_t async_job_copy(const struct async_job *job, size_t bytes, struct async_job **copy);
/* Runs it after the communicator's earlier jobs. If there are none, it may take this thread rather than a new one. */
void async_job_start(struct async_job *job, bool on_this_thread);
/* Starts a list, and waits for all but the background jobs. */
ncclResult_t async_jobs_run(struct async_job *jobs);
void async_jobs_drop(struct async_job *jobs, ncclResult_t reason);

/* Fails the team, since peers may wait in the same call, and gives this cause even if the team had failed already. */
ncclResult_t async_job_fail_for_memory(const struct async_job *job);

/* Waits for the communicator's started jobs. The timed form returns false if some remain. */
void async_jobs_wait(struct ncclComm *comm);
bool async_jobs_wait_for(struct ncclComm *comm, uint64_t timeout_ns);
/* Waits for them too, and then refuses any obstacle that is left and not `allowed`. */
ncclResult_t comm_pass_obstacles(struct ncclComm *comm, unsigned allowed, const char *function);
/* The failure of its latest background job, whose text becomes this thread's last error. */
ncclResult_t async_jobs_check(struct ncclComm *comm);
