/* Management calls that wait for other ranks, such as init, split and window registration, run as jobs. One thread can
 * then make them for many ranks in a group, and a non-blocking communicator can leave them in the background.
 * A communicator's jobs run in order, one at a time. */
#pragma once

#include "core/communicator.h"

/* The first member of a struct that holds the call's arguments. */
struct job {
    struct ncclComm *comm; /* which the job holds, from job_submit on */
    ncclResult_t (*run)(struct job *job);
    /* Optional. Called once: after `run`, or instead of it if the job is dropped. */
    void (*end)(struct job *job, ncclResult_t result);
    bool background; /* the caller gets ncclInProgress, and the result through ncclCommGetAsyncError */

    struct job *next;
    struct job_batch *batch;
};

/* Takes a copy of `bytes` bytes. It runs now, or at the end of the open group. The caller holds job->comm. */
ncclResult_t job_submit(const struct job *job, size_t bytes);

/* Fails the team, since peers may wait in the same call, and gives this cause even if the team had failed already. */
ncclResult_t job_fail_for_memory(const struct job *job);

/* For groups. Each takes a list of copies, and frees them. */
ncclResult_t jobs_run(struct job *jobs);
void jobs_drop(struct job *jobs, ncclResult_t reason);

/* Starts one at once, on another thread, whether or not a group is open. */
ncclResult_t job_start(const struct job *job, size_t bytes);

/* Waits for the communicator's started jobs. The timed form returns false if some remain. */
void jobs_wait(struct ncclComm *comm);
bool jobs_wait_for(struct ncclComm *comm, uint64_t timeout_ns);
/* The failure of its latest background job, whose text becomes this thread's last error. */
ncclResult_t jobs_check(struct ncclComm *comm);
