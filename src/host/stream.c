/* Host streams. A group takes a numbered ticket from each rank and stream that it uses, and runs when all of them have
 * come up. Tickets are handed out under one lock, so their order has no cycle. */
#include "base/timing.h"
#include "host/eager.h"
#include "host/task.h"

struct host_ticket {
    struct group_counts *groups;
    struct host_stream *stream; /* one of these two */
    struct host_rank *rank;
    uint64_t number;
};

/* A failure and its text, kept for whoever waits. */
struct kept_error {
    ncclResult_t code;
    char *text; /* NULL if there was no memory for it */
};

struct host_job {
    struct host_job *next;
    bool started;
    struct host_stream *runner; /* NULL if the caller runs it */
    struct kept_error error;
    struct host_ticket *tickets;
    host_function *function; /* runs in place of the one call, whose `send` is its argument */
    size_t ntickets, ncalls;
    struct call calls[];
};

struct host_stream {
    struct host_stream *next;
    struct group_counts groups;
    pthread_t thread;
    bool closing;

    /* The first failure stays, as on a GPU stream: later work may have read what the failed call did not write. */
    struct kept_error error;
    uint64_t failed_mark;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct host_stream *streams;
static struct host_job *jobs, **jobs_end = &jobs; /* all that have not ended, oldest first */

/* A forked child has none of the threads that run its parent's streams, or that wait on the condition. */
static void forget_parents_streams(void)
{
    /* They stay reachable, so that leak checkers do not blame the child. */
    static void *volatile inherited[2] __attribute__((used));
    inherited[0] = streams;
    inherited[1] = jobs;
    pthread_mutex_init(&lock, NULL);
    pthread_cond_init(&changed, NULL);
    streams = NULL;
    jobs = NULL;
    jobs_end = &jobs;
}

__attribute__((constructor)) static void handle_forks(void)
{
    pthread_atfork(NULL, NULL, forget_parents_streams);
}

static void keep_first(struct kept_error *error, ncclResult_t code, const char *text)
{
    if (code != ncclSuccess && error->code == ncclSuccess)
        *error = (struct kept_error){code, text ? strdup(text) : NULL};
}

static ncclResult_t report(const struct kept_error *error)
{
    return error->code == ncclSuccess ? ncclSuccess : fail(error->code, "%s", error->text ?: "a queued call failed");
}

static struct host_ticket *find_ticket(const struct host_job *job, const struct group_counts *groups)
{
    for (size_t i = 0; i < job->ntickets; i++)
        if (job->tickets[i].groups == groups)
            return &job->tickets[i];
    return NULL;
}

static void take_ticket(struct host_job *job, struct host_stream *stream, struct host_rank *rank)
{
    struct group_counts *groups = stream ? &stream->groups : &rank->groups;
    if (!find_ticket(job, groups))
        job->tickets[job->ntickets++] = (struct host_ticket){groups, stream, rank, ++groups->submitted};
}

static bool has_turn(const struct host_job *job)
{
    for (size_t i = 0; i < job->ntickets; i++)
        if (job->tickets[i].groups->finished + 1 != job->tickets[i].number)
            return false;
    return true;
}

/* Called with the lock held, which it drops while the calls run. Frees the job. */
static ncclResult_t run_job(struct host_job *job)
{
    while (!has_turn(job))
        pthread_cond_wait(&changed, &lock);
    job->started = true;

    pthread_mutex_unlock(&lock);
    ncclResult_t result = job->function && job->ncalls ? job->function(job->calls->host, job->calls->send)
                                                       : host_run(job->calls, job->ncalls);
    if (result != ncclSuccess)
        keep_first(&job->error, result, error_text());
    pthread_mutex_lock(&lock);

    struct host_job **place = &jobs;
    while (*place != job)
        place = &(*place)->next;
    if (!(*place = job->next))
        jobs_end = place;
    for (struct host_ticket *ticket = job->tickets; ticket < job->tickets + job->ntickets; ticket++) {
        struct host_stream *stream = ticket->stream;
        if (stream && stream->error.code == ncclSuccess) {
            keep_first(&stream->error, job->error.code, job->error.text);
            stream->failed_mark = ticket->number;
        }
        ticket->groups->finished = ticket->number;
    }
    pthread_cond_broadcast(&changed);
    result = report(&job->error);
    free(job->error.text);
    free(job);
    return result;
}

static void *serve(void *argument)
{
    struct host_stream *stream = argument;
    LOCK_GUARD(&lock);
    while (!stream->closing) {
        struct host_job *job = jobs;
        while (job && job->runner != stream)
            job = job->next;
        if (job)
            run_job(job);
        else
            pthread_cond_wait(&changed, &lock);
    }
    return NULL;
}

ncclResult_t host_stream_create(struct host_stream **created)
{
    struct host_stream *stream = TRY_ALLOC(calloc(1, sizeof *stream), "a stream");
    ncclResult_t result = thread_start(&stream->thread, "tutti-stream", serve, stream);
    if (result != ncclSuccess) {
        free(stream);
        return result;
    }
    pthread_mutex_lock(&lock);
    stream->next = streams;
    streams = stream;
    pthread_mutex_unlock(&lock);
    *created = stream;
    return ncclSuccess;
}

static struct host_stream **place_of(const void *stream)
{
    struct host_stream **place = &streams;
    while (*place && *place != stream)
        place = &(*place)->next;
    return place;
}

void host_stream_destroy(struct host_stream *stream)
{
    pthread_mutex_lock(&lock);
    while (stream->groups.finished != stream->groups.submitted)
        pthread_cond_wait(&changed, &lock);
    *place_of(stream) = stream->next;
    stream->closing = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);
    free(stream->error.text);
    free(stream);
}

bool host_stream_exists(const void *stream)
{
    LOCK_GUARD(&lock);
    return *place_of(stream) != NULL;
}

uint64_t host_stream_mark(struct host_stream *stream)
{
    return stream->groups.submitted;
}

ncclResult_t host_stream_wait(struct host_stream *stream, uint64_t mark, uint64_t timeout_ns)
{
    uint64_t start = now_ns();
    LOCK_GUARD(&lock);
    for (uint64_t waited = 0; stream->groups.finished < mark && waited < timeout_ns; waited = now_ns() - start)
        condition_wait_for(&changed, &lock, MIN(timeout_ns - waited, INT64_MAX));
    ncclResult_t result = ncclInProgress;
    if (stream->groups.finished >= mark)
        result = stream->failed_mark <= mark ? report(&stream->error) : ncclSuccess;
    return result;
}

/* Takes a failed rank out of a job, which may be queued behind another communicator's stuck work. */
static void withdraw(struct host_job *job, struct host_ticket *ticket)
{
    struct host_rank *rank = ticket->rank;
    size_t kept = 0;
    for (size_t i = 0; i < job->ncalls; i++)
        if (job->calls[i].host != rank)
            job->calls[kept++] = job->calls[i];
    job->ncalls = kept;
    *ticket = job->tickets[--job->ntickets];
    rank->groups.submitted--;
    keep_first(&job->error, rank->team->failure, team_failure_text(rank->team));
    pthread_cond_broadcast(&changed);
}

/* A rank cannot be taken out of a job that has started, and the job's other communicators may be stuck. */
static void end_started_job(const struct host_job *job, const struct host_rank *rank)
{
    for (size_t i = 0; i < job->ntickets; i++)
        if (job->tickets[i].rank)
            team_fail(job->tickets[i].rank->team, rank->team->failure,
                      "a group was cut short, since another communicator in it failed: %s",
                      team_failure_text(rank->team));
}

void host_drain(struct host_rank *rank)
{
    LOCK_GUARD(&lock);
    for (uint64_t healthy = now_ns(); !host_is_idle(rank);) {
        bool failed = rank->team->failure != ncclSuccess;
        healthy = failed ? healthy : now_ns();
        for (struct host_job *job = jobs; job && failed; job = job->next) {
            struct host_ticket *ticket = find_ticket(job, &rank->groups);
            if (ticket && !job->started)
                withdraw(job, ticket);
            else if (ticket && now_ns() - healthy >= GRACE_TIME)
                end_started_job(job, rank);
        }
        /* A failure signals nothing here, so it has to be looked for. */
        if (!host_is_idle(rank))
            condition_wait_for(&changed, &lock, 50 * MILLISECOND);
    }
}

static ncclResult_t submit_job(const struct call *calls, size_t ncalls, host_function *function, size_t argument_bytes)
{
    struct host_job *job =
        malloc(sizeof *job + ncalls * (sizeof *calls + 2 * sizeof(struct host_ticket)) + argument_bytes);
    if (!job)
        return host_abandon(calls, ncalls, fail_errno("cannot queue a group of %zu calls", ncalls));
    *job = (struct host_job){
        .tickets = (struct host_ticket *)(job->calls + ncalls), .function = function, .ncalls = ncalls};
    memcpy(job->calls, calls, ncalls * sizeof *calls);
    if (function)
        job->calls->send = memcpy(job->tickets + 2, calls->send, argument_bytes);

    job->runner = calls[0].stream;
    LOCK_GUARD(&lock);
    for (size_t i = 0; i < ncalls; i++) {
        struct host_stream *stream = calls[i].stream;
        take_ticket(job, NULL, calls[i].host);
        if (stream)
            take_ticket(job, stream, NULL);
        else
            job->runner = NULL;
    }
    *jobs_end = job;
    jobs_end = &job->next;
    pthread_cond_broadcast(&changed);
    return job->runner ? ncclSuccess : run_job(job);
}

/* A short send with nothing before it takes less time than waking the stream's thread would. */
static bool send_at_once(const struct call *call)
{
    const struct host_stream *stream = call->stream;
    return call->kind == CALL_SEND && stream && stream->groups.finished == stream->groups.submitted &&
           host_is_idle(call->host) && eager_send(call);
}

__attribute__((noinline)) static ncclResult_t submit_in_turn(const struct call *calls, size_t ncalls)
{
    if (ncalls > 1 || !send_at_once(calls))
        return submit_job(calls, ncalls, NULL, 0);
    calls_complete(calls, 1);
    return ncclSuccess;
}

ncclResult_t host_submit(struct call *calls, size_t ncalls)
{
    for (size_t i = 0; i < ncalls; i++)
        if (calls[i].stream || !host_is_idle(calls[i].host))
            return submit_in_turn(calls, ncalls);
    return host_run(calls, ncalls);
}

ncclResult_t host_submit_function(struct host_rank *rank, void *stream, host_function *function, const void *argument,
                                  size_t bytes)
{
    if (!stream && host_is_idle(rank))
        return function(rank, argument);
    return submit_job(&(struct call){.send = argument, .stream = stream, .host = rank}, 1, function, bytes);
}
