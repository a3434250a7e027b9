#include "core/async_job.h"
#include "core/group.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The jobs that one caller waits for. */
struct job_batch {
    int remaining;
    ncclResult_t result; /* the first failure that is a rank's own, or else the first that it heard of */
    char text[ERROR_TEXT_BYTES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t job_ended = PTHREAD_COND_INITIALIZER;

static void forget_parents_threads(void)
{
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&job_ended, NULL);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_threads);
}

static void report_in_background(struct ncclComm *comm, ncclResult_t result)
{
    free(comm->job_failure_text);
    comm->job_failure_text = result ? strdup(error_text()) : NULL;
    comm->job_failure = result;
}

static void report_to_batch(struct job_batch *batch, ncclResult_t result, const char *text)
{
    if (result && (!batch->result || (batch->result == ncclRemoteError && result != ncclRemoteError))) {
        batch->result = result;
        snprintf(batch->text, sizeof batch->text, "%s", text);
    }
    batch->remaining--;
}

/* Ends the first job of a communicator, and returns the next. */
static struct job *finish(struct job *job, ncclResult_t result)
{
    struct ncclComm *comm = job->comm;
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", result ? error_text() : "");
    if (job->end)
        job->end(job, result);

    pthread_mutex_lock(&lock);
    if (job->background)
        report_in_background(comm, result);
    /* Whoever waits for the job must find its hold gone, to be the one that frees the communicator. If this hold is the
     * last, nobody is waiting but the batch. */
    struct job *next = comm->first_job = job->next;
    if (!next)
        comm->obstacles &= ~(unsigned)OBSTACLE_JOBS;
    if (atomic_fetch_sub(&comm->holds, HOLD_USER) == HOLD_USER) {
        pthread_mutex_unlock(&lock);
        comm_free(comm);
        pthread_mutex_lock(&lock);
    }
    if (job->batch)
        report_to_batch(job->batch, result, text);
    free(job);
    pthread_cond_broadcast(&job_ended);
    pthread_mutex_unlock(&lock);
    return next;
}

static void *work(void *first)
{
    for (struct job *job = first; job;)
        job = finish(job, job->run(job));
    return NULL;
}

static void start(struct job *job, bool on_this_thread)
{
    struct ncclComm *comm = job->comm;
    job->next = NULL;
    pthread_mutex_lock(&lock);
    bool idle = !comm->first_job;
    *(idle ? &comm->first_job : &comm->last_job->next) = job;
    comm->last_job = job;
    comm->obstacles |= OBSTACLE_JOBS;
    if (job->batch)
        job->batch->remaining++;
    pthread_mutex_unlock(&lock);
    if (!idle)
        return;

    pthread_t thread;
    if (on_this_thread) {
        work(job);
    } else if (thread_start(&thread, "tutti-job", work, job) == ncclSuccess) {
        pthread_detach(thread);
    } else {
        ncclResult_t result = team_fail(comm->team, ncclSystemError, "%s", error_text());
        while (job)
            job = finish(job, result);
    }
}

ncclResult_t jobs_run(struct job *jobs)
{
    struct job_batch batch = {0};
    bool in_background = false;
    for (struct job *job = jobs, *next; job; job = next) {
        next = job->next;
        in_background |= job->background;
        job->batch = job->background ? NULL : &batch;
        start(job, !next && !job->background);
    }
    pthread_mutex_lock(&lock);
    while (batch.remaining)
        pthread_cond_wait(&job_ended, &lock);
    pthread_mutex_unlock(&lock);
    if (batch.result)
        return fail(batch.result, "%s", batch.text);
    return in_background ? ncclInProgress : ncclSuccess;
}

void jobs_drop(struct job *jobs, ncclResult_t reason)
{
    for (struct job *job = jobs, *next; job; job = next) {
        next = job->next;
        job->background = false;
        if (job->end)
            job->end(job, reason);
        comm_release(job->comm, HOLD_USER);
        free(job);
    }
}

ncclResult_t job_fail_for_memory(const struct job *job)
{
    static const char text[] = "Out of host memory for a management call";
    team_fail(job->comm->team, ncclSystemError, "%s", text);
    return fail(ncclSystemError, "%s", text);
}

static ncclResult_t copy_job(const struct job *job, size_t bytes, struct job **copy)
{
    if (!(*copy = malloc(bytes))) {
        job_fail_for_memory(job);
        if (job->end)
            job->end((struct job *)job, ncclSystemError);
        return ncclSystemError;
    }
    memcpy(*copy, job, bytes);
    job->comm->holds += HOLD_USER;
    return ncclSuccess;
}

ncclResult_t job_submit(const struct job *job, size_t bytes)
{
    struct job *copy;
    TRY(copy_job(job, bytes, &copy));
    return group_defer(copy) ? ncclSuccess : jobs_run(copy);
}

ncclResult_t job_start(const struct job *job, size_t bytes)
{
    struct job *copy;
    TRY(copy_job(job, bytes, &copy));
    start(copy, false);
    return ncclSuccess;
}

bool jobs_wait_for(struct ncclComm *comm, uint64_t timeout_ns)
{
    uint64_t end = now_ns() + timeout_ns;
    struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};
    pthread_mutex_lock(&lock);
    while (comm->first_job && pthread_cond_clockwait(&job_ended, &lock, CLOCK_MONOTONIC, &deadline) == 0) {
    }
    bool idle = !comm->first_job;
    pthread_mutex_unlock(&lock);
    return idle;
}

void jobs_wait(struct ncclComm *comm)
{
    while (!jobs_wait_for(comm, 3600 * SECOND)) {
    }
}

ncclResult_t jobs_check(struct ncclComm *comm)
{
    if (!comm->job_failure)
        return ncclSuccess;
    pthread_mutex_lock(&lock);
    ncclResult_t result = comm->job_failure;
    if (result)
        error_set("%s", comm->job_failure_text ?: "A management call failed");
    pthread_mutex_unlock(&lock);
    return result;
}
