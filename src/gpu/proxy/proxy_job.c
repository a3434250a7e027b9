#include "gpu/proxy/proxy_job.h"
#include "host/swaps.h"
#include "host/wait.h"
#include <sched.h>
#include <stdlib.h>
#include <string.h>

/* While the host works on one slice of a queue, the GPU copies another. */
enum { PARCELS = 2 };
#define POLL_INTERVAL (50 * MICROSECOND)

struct parcel {
    struct call slice;  /* on the user's buffers */
    struct call staged; /* the same on pinned memory */
    size_t needs_steps; /* its last copy is done when this many steps are */
};

struct queue {
    const struct call *first, *end;
    char *staging;
    size_t slices;

    const struct call *call; /* the next slice to load */
    size_t slice;
    size_t loaded, ran, unloaded; /* slices whose copy in is ordered, that the host has run, and whose copy out is */
    bool running;
    struct parcel parcels[PARCELS];
    struct task task;
};

struct proxy_job {
    struct call *calls;
    size_t ncalls, steps;
    struct queue *queues;
    size_t nqueues;
    struct host_rank **ranks;
    size_t nranks;

    struct proxy_desk *desk;
    size_t ordered, acknowledged;
};

/* A collective's parcel holds its input, its output or bias, and its premultiplier. */
static size_t parcel_bytes(bool transfer, int nranks)
{
    return transfer ? slice_capacity(true, nranks) : 2 * slice_capacity(false, nranks) + CACHE_LINE;
}

/* The collectives' queue comes first, and then one for each channel of sends or receives. */
static size_t staging_offset(size_t transfer_queue, int nranks)
{
    return PARCELS * (parcel_bytes(false, nranks) + transfer_queue * parcel_bytes(true, nranks));
}

size_t proxy_staging_bytes(int nranks)
{
    return staging_offset((size_t)nranks * 2 * TRANSFER_LANES, nranks);
}

static bool loads(const struct call *call)
{
    return call->count && call_reads(call, call->host->team->rank);
}

static bool unloads(const struct call *call)
{
    return call->count && call_writes(call, call->host->team->rank);
}

static void add_queue(struct proxy_job *job, const struct call *first, const struct call *end, char *staging)
{
    struct queue *queue = &job->queues[job->nqueues++];
    *queue = (struct queue){.first = first, .end = end};
    queue->staging = staging;
    if (kind_is_transfer(first->kind))
        queue->staging += staging_offset(call_channel(first) - 1, first->host->team->nranks);
    for (const struct call *call = first; call < end; call++) {
        queue->slices += slice_count(call);
        job->steps += slice_count(call) * (loads(call) + unloads(call));
    }
}

ncclResult_t proxy_job_create(const struct call *calls, size_t ncalls, char *(*staging_of)(const struct host_rank *),
                              struct proxy_job **created)
{
    size_t each = sizeof(struct call) + sizeof(struct queue) + sizeof(struct host_rank *);
    struct proxy_job *job = malloc(sizeof *job + ncalls * each);
    if (!job)
        return fail_errno("cannot allocate a group of %zu calls", ncalls);
    *job = (struct proxy_job){.calls = (struct call *)(job + 1), .ncalls = ncalls};
    job->queues = (struct queue *)(job->calls + ncalls);
    job->ranks = (struct host_rank **)(job->queues + ncalls);
    memcpy(job->calls, calls, ncalls * sizeof *calls);
    ncclResult_t result = swaps_pair(job->calls, ncalls);
    if (result != ncclSuccess) {
        free(job);
        return result;
    }
    for (struct call *first = job->calls, *end; first < job->calls + ncalls; first = end) {
        end = queue_end(first, job->calls + ncalls);
        if (!job->nranks || job->ranks[job->nranks - 1] != first->host)
            job->ranks[job->nranks++] = first->host;
        if (!call_is_to_self(first))
            add_queue(job, first, end, staging_of(first->host));
    }
    *created = job;
    return ncclSuccess;
}

void proxy_job_destroy(struct proxy_job *job)
{
    free(job);
}

size_t proxy_job_steps(const struct proxy_job *job)
{
    return job->steps;
}

struct host_rank *const *proxy_job_ranks(const struct proxy_job *job, size_t *nranks)
{
    *nranks = job->nranks;
    return job->ranks;
}

static bool slot_is_idle(struct proxy_desk *desk, size_t step)
{
    /* Acquire: the kernel's copies come before the stream's write. */
    return !atomic_load_explicit(&desk->slots[step % PROXY_ORDERS].ready, memory_order_acquire);
}

static void give_order(struct proxy_desk *desk, size_t step, const struct proxy_order *order)
{
    desk->slots[step % PROXY_ORDERS].order = *order;
    /* Release: the order and the staged bytes come before the flag. */
    atomic_store_explicit(&desk->slots[step % PROXY_ORDERS].ready, 1, memory_order_release);
}

static bool order_copy(struct proxy_job *job, struct parcel *parcel, const struct proxy_order *order)
{
    if (job->ordered - job->acknowledged == PROXY_ORDERS)
        return false;
    give_order(job->desk, job->ordered, order);
    parcel->needs_steps = ++job->ordered;
    return true;
}

static struct call staged_call(const struct call *slice, char *memory)
{
    struct call staged = *slice;
    size_t capacity = slice_capacity(false, slice->host->team->nranks);
    bool in_place = kind_is_transfer(slice->kind) || slice->kind == CALL_ALL_REDUCE || slice->kind == CALL_BROADCAST;
    staged.stride = call_bytes(slice);
    staged.send = memory;
    staged.recv = in_place ? memory : memory + capacity;
    staged.bias = slice->bias ? memory + capacity : NULL;
    staged.premultiplier.address = slice->premultiplier.address ? memory + 2 * capacity : NULL;
    return staged;
}

static bool load(struct proxy_job *job, struct queue *queue)
{
    size_t index = queue->loaded % PARCELS;
    struct parcel *parcel = &queue->parcels[index];
    if (queue->loaded == MIN(queue->slices, queue->unloaded + PARCELS) || job->acknowledged < parcel->needs_steps)
        return false;

    int nranks = queue->call->host->team->nranks;
    const struct call *slice = &parcel->slice, *staged = &parcel->staged;
    parcel->slice = slice_of(queue->call, queue->slice);
    parcel->staged = staged_call(slice, queue->staging + index * parcel_bytes(kind_is_transfer(slice->kind), nranks));
    size_t bytes = call_bytes(slice);
    struct proxy_order order = {{
        {(char *)staged->send, slice->send, bytes, slice->stride, bytes, kind_sends_blocks(slice->kind) ? nranks : 1},
        {(char *)staged->bias, slice->bias, .bytes = bytes, .rows = slice->bias != NULL},
        {(char *)staged->premultiplier.address, slice->premultiplier.address, .bytes = element_bytes(slice->type),
         .rows = slice->premultiplier.address != NULL},
    }};
    if (loads(slice) && !order_copy(job, parcel, &order))
        return false;
    queue->loaded++;
    if (++queue->slice == slice_count(queue->call)) {
        queue->call++;
        queue->slice = 0;
    }
    return true;
}

static enum progress run(const struct proxy_job *job, struct queue *queue)
{
    struct parcel *parcel = &queue->parcels[queue->ran % PARCELS];
    if (queue->ran == queue->loaded || job->acknowledged < parcel->needs_steps)
        return PROGRESS_STALLED;
    if (!queue->running)
        task_start(&queue->task, &parcel->staged);
    enum progress progress = task_advance(&queue->task);
    queue->running = progress != PROGRESS_DONE;
    queue->ran += progress == PROGRESS_DONE;
    return progress;
}

static bool overwrites_unsent(const struct queue *receives, const struct call *slice)
{
    const struct call *send = slice->swaps_with;
    if (slice->kind != CALL_RECV || !send)
        return false;
    const struct queue *sends = receives - 1;
    return sends->call < send || (sends->call == send && slice_of(send, sends->slice).send <= slice->recv);
}

static bool unload(struct proxy_job *job, struct queue *queue)
{
    struct parcel *parcel = &queue->parcels[queue->unloaded % PARCELS];
    const struct call *slice = &parcel->slice;
    if (queue->unloaded == queue->ran || overwrites_unsent(queue, slice))
        return false;
    size_t bytes = call_bytes(slice), rows = kind_receives_blocks(slice->kind) ? slice->host->team->nranks : 1;
    struct proxy_order order = {{{slice->recv, parcel->staged.recv, slice->stride, bytes, bytes, rows}}};
    if (unloads(slice) && !order_copy(job, parcel, &order))
        return false;
    queue->unloaded++;
    return true;
}

static enum progress advance(struct proxy_job *job)
{
    bool moved = false, done = true;
    for (; job->acknowledged < job->ordered && slot_is_idle(job->desk, job->acknowledged); moved = true)
        job->acknowledged++;
    for (struct queue *queue = job->queues; queue < job->queues + job->nqueues; queue++) {
        if (queue->first->host->team->failure != ncclSuccess) {
            host_abandon(job->calls, job->ncalls, team_check(queue->first->host->team));
            return PROGRESS_FAILED;
        }
        moved |= load(job, queue);
        moved |= run(job, queue) != PROGRESS_STALLED;
        moved |= unload(job, queue);
        done &= queue->unloaded == queue->slices;
    }
    return done ? PROGRESS_DONE : moved ? PROGRESS_MOVED : PROGRESS_STALLED;
}

size_t proxy_job_run(struct proxy_job *job, struct proxy_desk *desk)
{
    job->desk = desk;
    job->ordered = job->acknowledged = 0;
    for (struct queue *queue = job->queues; queue < job->queues + job->nqueues; queue++) {
        queue->call = queue->first;
        queue->slice = queue->loaded = queue->ran = queue->unloaded = 0;
        queue->running = false;
        for (int i = 0; i < PARCELS; i++)
            queue->parcels[i].needs_steps = 0;
    }

    struct waiter waiter = {.ranks = job->ranks, .nranks = job->nranks};
    enum progress progress;
    while ((progress = advance(job)) == PROGRESS_MOVED || progress == PROGRESS_STALLED) {
        waiter.longest_sleep = job->acknowledged < job->ordered ? POLL_INTERVAL : 0;
        if (progress == PROGRESS_MOVED)
            wait_reset(&waiter);
        else
            wait_idle(&waiter);
    }
    wait_reset(&waiter);
    calls_complete(job->calls, job->ncalls);
    return job->ordered;
}

void proxy_pause(uint64_t *since)
{
    uint64_t now = now_ns();
    *since = *since ?: now;
    /* Sleeps stay a small part of the time already waited, up to what an idle graph may cost. */
    uint64_t sleep = MIN((now - *since) / 64, MILLISECOND);
    if (sleep < POLL_INTERVAL / 2)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)sleep}, NULL);
}

void proxy_job_finish(const struct proxy_job *job, struct proxy_desk *desk, size_t ordered)
{
    /* The last turn waits for the last step's acknowledgement, after which the stream needs no pinned memory. */
    for (size_t step = ordered; step <= job->steps + 1; step++) {
        for (uint64_t since = 0; !slot_is_idle(desk, MIN(step, job->steps));)
            proxy_pause(&since);
        if (step <= job->steps)
            give_order(desk, step, &(struct proxy_order){0});
    }
}
