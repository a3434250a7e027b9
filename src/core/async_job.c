#include "core/communicator.h"

/* A caller that waits for jobs. */
struct async_waiter {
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

static void report_to_waiter(struct async_waiter *waiter, ncclResult_t result, const char *text)
{
    if (result && (!waiter->result || (waiter->result == ncclRemoteError && result != ncclRemoteError))) {
        waiter->result = result;
        snprintf(waiter->text, sizeof waiter->text, "%s", text);
    }
    waiter->remaining--;
}

/* Ends the first job of a communicator, and returns the next. */
static struct async_job *finish(struct async_job *job, ncclResult_t result)
{
    struct ncclComm *comm = job->comm;
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", result ? error_text() : "");
    if (job->end)
        job->end(job, result);

    pthread_mutex_lock(&lock);
    if (job->background) {
        free(comm->jobs.failure_text);
        comm->jobs.failure_text = result ? strdup(error_text()) : NULL;
        comm->jobs.failure = result;
    }
    /* Whoever waits for the job must find its hold gone, to be the one that frees the communicator. If this hold is the
     * last, nobody is waiting but the waiter. */
    struct async_job *next = comm->jobs.first = job->next;
    if (!next)
        comm->obstacles &= ~(unsigned)OBSTACLE_JOBS;
    if (atomic_fetch_sub(&comm->holds, HOLD_USER) == HOLD_USER) {
        pthread_mutex_unlock(&lock);
        comm_free(comm);
        pthread_mutex_lock(&lock);
    }
    if (job->waiter)
        report_to_waiter(job->waiter, result, text);
    free(job);
    pthread_cond_broadcast(&job_ended);
    pthread_mutex_unlock(&lock);
    return next;
}

static void *work(void *first)
{
    for (struct async_job *job = first; job;)
        job = finish(job, job->run(job));
    return NULL;
}

void async_job_start(struct async_job *job, bool on_this_thread)
{
    struct ncclComm *comm = job->comm;
    job->next = NULL;
    pthread_mutex_lock(&lock);
    bool idle = !comm->jobs.first;
    *(idle ? &comm->jobs.first : &comm->jobs.last->next) = job;
    comm->jobs.last = job;
    comm->obstacles |= OBSTACLE_JOBS;
    if (job->waiter)
        job->waiter->remaining++;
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

ncclResult_t async_jobs_run(struct async_job *jobs)
{
    struct async_waiter waiter = {0};
    bool in_background = false;
    for (struct async_job *job = jobs, *next; job; job = next) {
        next = job->next;
        if (job->start)
            job->start(job);
        in_background |= job->background;
        job->waiter = job->background ? NULL : &waiter;
        async_job_start(job, !next && !job->background);
    }
    pthread_mutex_lock(&lock);
    while (waiter.remaining)
        pthread_cond_wait(&job_ended, &lock);
    pthread_mutex_unlock(&lock);
    if (waiter.result)
        return fail(waiter.result, "%s", waiter.text);
    return in_background ? ncclInProgress : ncclSuccess;
}

void async_jobs_drop(struct async_job *jobs, ncclResult_t reason)
{
    for (struct async_job *job = jobs, *next; job; job = next) {
        next = job->next;
        job->background = false;
        if (job->end)
            job->end(job, reason);
        comm_release(job->comm, HOLD_USER);
        free(job);
    }
}

ncclResult_t async_job_fail_for_memory(const struct async_job *job)
{
    static const char text[] = "Out of host memory for a management call";
    team_fail(job->comm->team, ncclSystemError, "%s", text);
    return fail(ncclSystemError, "%s", text);
}

ncclResult_t async_job_copy(const struct async_job *job, size_t bytes, struct async_job **copy)
{
    if (!(*copy = malloc(bytes))) {
        async_job_fail_for_memory(job);
        if (job->end)
            job->end((struct async_job *)job, ncclSystemError);
        return ncclSystemError;
    }
    memcpy(*copy, job, bytes);
    job->comm->holds += HOLD_USER;
    return ncclSuccess;
}

bool async_jobs_wait_for(struct ncclComm *comm, uint64_t timeout_ns)
{
    uint64_t end = now_ns() + timeout_ns;
    struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};
    LOCK_GUARD(&lock);
    while (comm->jobs.first && pthread_cond_clockwait(&job_ended, &lock, CLOCK_MONOTONIC, &deadline) == 0) {
    }
    return !comm->jobs.first;
}

void async_jobs_wait(struct ncclComm *comm)
{
    while (!async_jobs_wait_for(comm, 3600 * SECOND)) {
    }
}

ncclResult_t comm_pass_obstacles(struct ncclComm *comm, unsigned allowed, const char *function)
{
    async_jobs_wait(comm);
    unsigned obstacles = comm->obstacles & ~allowed;
    if (obstacles & OBSTACLE_UNBUILT) {
        TRY(team_check(comm->team));
        return fail(ncclInvalidUsage, "%s: the communicator is not ready until the group that makes it ends", function);
    }
    if (obstacles & OBSTACLE_REVOKED)
        return fail(ncclInvalidUsage, "%s: the communicator has been revoked. Split, shrink or destroy it", function);
    if (obstacles & OBSTACLE_FINALIZED)
        return fail(ncclInvalidArgument, "%s: the communicator has been finalized", function);
    if (obstacles & OBSTACLE_SUSPENDED)
        return fail(ncclInvalidUsage, "%s: the communicator is suspended. Call ncclCommResume first", function);
    return ncclSuccess;
}

ncclResult_t async_jobs_check(struct ncclComm *comm)
{
    if (!comm->jobs.failure)
        return ncclSuccess;
    LOCK_GUARD(&lock);
    ncclResult_t result = comm->jobs.failure;
    if (result)
        error_set("%s", comm->jobs.failure_text ?: "A management call failed");
    return result;
}
