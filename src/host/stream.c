/* Host streams. A group takes a ticket at the turnstile of each rank and stream that it uses, and runs when all of
 * them have come up. Tickets are handed out under one lock, so their order has no cycle. */
#include "host/rank.h"
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct ticket {
    struct turnstile *turnstile;
    struct host_stream *stream; /* NULL for a rank's */
    uint64_t number;
};

struct job {
    struct job *next;
    struct ticket *tickets;
    size_t ntickets, ncalls;
    struct call calls[];
};

struct host_stream {
    struct host_stream *next;
    struct turnstile turnstile;
    pthread_t thread;
    struct job *first, *last;
    bool closing;

    /* The first failure stays, as on a GPU stream: later work may have read what the failed call did not write. */
    ncclResult_t failure;
    uint64_t failed_mark;
    char failure_text[ERROR_TEXT_BYTES];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static struct host_stream *streams;

static void take_ticket(struct job *job, struct turnstile *turnstile, struct host_stream *stream)
{
    for (size_t i = 0; i < job->ntickets; i++)
        if (job->tickets[i].turnstile == turnstile)
            return;
    job->tickets[job->ntickets++] = (struct ticket){turnstile, stream, ++turnstile->submitted};
}

static bool has_turn(const struct job *job)
{
    for (size_t i = 0; i < job->ntickets; i++)
        if (job->tickets[i].turnstile->finished + 1 != job->tickets[i].number)
            return false;
    return true;
}

/* Called with the lock held, which it drops while the calls run. Frees the job. */
static ncclResult_t run_job(struct job *job)
{
    while (!has_turn(job))
        pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
    ncclResult_t result = host_run(job->calls, job->ncalls);
    pthread_mutex_lock(&lock);

    for (struct ticket *ticket = job->tickets; ticket < job->tickets + job->ntickets; ticket++) {
        struct host_stream *stream = ticket->stream;
        if (stream && result != ncclSuccess && stream->failure == ncclSuccess) {
            stream->failure = result;
            stream->failed_mark = ticket->number;
            snprintf(stream->failure_text, sizeof stream->failure_text, "%s", error_text());
        }
        ticket->turnstile->finished = ticket->number;
    }
    pthread_cond_broadcast(&changed);
    free(job);
    return result;
}

static void *serve(void *argument)
{
    struct host_stream *stream = argument;
    pthread_mutex_lock(&lock);
    while (!stream->closing) {
        struct job *job = stream->first;
        if (job) {
            stream->first = job->next;
            run_job(job);
        } else {
            pthread_cond_wait(&changed, &lock);
        }
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

ncclResult_t host_stream_create(struct host_stream **created)
{
    struct host_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return fail_errno("cannot allocate a stream");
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

static void drain(const struct turnstile *turnstile)
{
    while (turnstile->finished != turnstile->submitted)
        pthread_cond_wait(&changed, &lock);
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
    drain(&stream->turnstile);
    *place_of(stream) = stream->next;
    stream->closing = true;
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);
    free(stream);
}

bool host_stream_exists(const void *stream)
{
    pthread_mutex_lock(&lock);
    bool exists = *place_of(stream) != NULL;
    pthread_mutex_unlock(&lock);
    return exists;
}

uint64_t host_stream_mark(struct host_stream *stream)
{
    return stream->turnstile.submitted;
}

ncclResult_t host_stream_wait(struct host_stream *stream, uint64_t mark, uint64_t timeout_ns)
{
    uint64_t now = now_ns(), end = now + MIN(timeout_ns, UINT64_MAX - now);
    struct timespec deadline = {(time_t)(end / SECOND), (long)(end % SECOND)};
    pthread_mutex_lock(&lock);
    while (stream->turnstile.finished < mark &&
           pthread_cond_clockwait(&changed, &lock, CLOCK_MONOTONIC, &deadline) != ETIMEDOUT)
        ;
    ncclResult_t result = stream->turnstile.finished < mark ? ncclInProgress : ncclSuccess;
    if (result == ncclSuccess && stream->failure != ncclSuccess && stream->failed_mark <= mark)
        result = fail(stream->failure, "%s", stream->failure_text);
    pthread_mutex_unlock(&lock);
    return result;
}

void host_drain(struct host_rank *rank)
{
    pthread_mutex_lock(&lock);
    drain(&rank->turnstile);
    pthread_mutex_unlock(&lock);
}

static ncclResult_t submit_job(const struct call *calls, size_t ncalls)
{
    struct job *job = malloc(sizeof *job + ncalls * (sizeof *calls + 2 * sizeof(struct ticket)));
    if (!job)
        return host_abandon(calls, ncalls, fail_errno("cannot queue a group of %zu calls", ncalls));
    *job = (struct job){.tickets = (struct ticket *)(job->calls + ncalls), .ncalls = ncalls};
    memcpy(job->calls, calls, ncalls * sizeof *calls);

    struct host_stream *runner = calls[0].stream;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < ncalls; i++) {
        struct host_stream *stream = calls[i].stream;
        take_ticket(job, &calls[i].host->turnstile, NULL);
        if (stream)
            take_ticket(job, &stream->turnstile, stream);
        else
            runner = NULL;
    }
    ncclResult_t result = ncclSuccess;
    if (runner) {
        *(runner->first ? &runner->last->next : &runner->first) = job;
        runner->last = job;
        pthread_cond_broadcast(&changed);
    } else {
        result = run_job(job);
    }
    pthread_mutex_unlock(&lock);
    return result;
}

ncclResult_t host_submit(struct call *calls, size_t ncalls)
{
    for (size_t i = 0; i < ncalls; i++) {
        const struct turnstile *turnstile = &calls[i].host->turnstile;
        if (calls[i].stream || turnstile->finished != turnstile->submitted)
            return submit_job(calls, ncalls);
    }
    return host_run(calls, ncalls);
}
