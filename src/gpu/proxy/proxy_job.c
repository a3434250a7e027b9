#include "gpu/proxy/proxy_job.h"
#include "host/wait.h"
#include <sched.h>

/* While the host works on one slice of a queue, the GPU copies another. */
enum { STAGING_SLOTS = 2 };
#define POLL_INTERVAL (50 * MICROSECOND)

struct staging_slot {
    struct call slice;  /* on the user's buffers */
    struct call staged; /* the same on pinned memory */
    size_t needs_steps; /* its last copy is done when this many steps are */
};

struct proxy_queue {
    const struct call *first, *end;
    char *staging;
    size_t slices;

    const struct call *call; /* the next slice to load */
    size_t slice;
    size_t loaded, ran, unloaded; /* slices whose copy in is ordered, that the host has run, and whose copy out is */
    bool running;
    struct staging_slot staged_slots[STAGING_SLOTS];
    struct host_task task;
};

struct proxy_job {
    struct call *calls;
    size_t ncalls, steps;
    struct proxy_queue *queues;
    size_t nqueues;
    struct host_rank **ranks;
    size_t nranks;

    struct proxy_control *control;
    size_t ordered, acknowledged;
};

/* A collective's slot holds its input, its output or bias, and its premultiplier. */
static size_t slot_bytes(bool transfer, int nranks)
{
    return transfer ? slice_capacity(true, nranks) : 2 * slice_capacity(false, nranks) + CACHE_LINE;
}

/* The collectives' queue comes first, and then one for each channel of sends or receives. */
static size_t staging_offset(size_t transfer_queue, int nranks)
{
    return STAGING_SLOTS * (slot_bytes(false, nranks) + transfer_queue * slot_bytes(true, nranks));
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
    struct proxy_queue *queue = &job->queues[job->nqueues++];
    *queue = (struct proxy_queue){.first = first, .end = end};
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
    size_t each = sizeof(struct call) + sizeof(struct proxy_queue) + sizeof(struct host_rank *);
    struct proxy_job *job = TRY_ALLOC(malloc(sizeof *job + ncalls * each), "a group of %zu calls", ncalls);
    *job = (struct proxy_job){.calls = (struct call *)(job + 1), .ncalls = ncalls};
    job->queues = (struct proxy_queue *)(job->calls + ncalls);
    job->ranks = (struct host_rank **)(job->queues + ncalls);
    memcpy(job->calls, calls, ncalls * sizeof *calls);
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

static bool slot_is_idle(struct proxy_control *control, size_t step)
{
    /* Acquire: the kernel's copies come before the stream's write. */
    return !atomic_load_explicit(&control->slots[step % PROXY_ORDERS].ready, memory_order_acquire);
}

static void give_order(struct proxy_control *control, size_t step, const struct proxy_order *order)
{
    control->slots[step % PROXY_ORDERS].order = *order;
    /* Release: the order and the staged bytes come before the flag. */
    atomic_store_explicit(&control->slots[step % PROXY_ORDERS].ready, 1, memory_order_release);
}

static bool order_copy(struct proxy_job *job, struct staging_slot *slot, const struct proxy_order *order)
{
    if (job->ordered - job->acknowledged == PROXY_ORDERS)
        return false;
    give_order(job->control, job->ordered, order);
    slot->needs_steps = ++job->ordered;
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

static bool load(struct proxy_job *job, struct proxy_queue *queue)
{
    size_t index = queue->loaded % STAGING_SLOTS;
    struct staging_slot *slot = &queue->staged_slots[index];
    if (queue->loaded == MIN(queue->slices, queue->unloaded + STAGING_SLOTS) || job->acknowledged < slot->needs_steps)
        return false;

    int nranks = queue->call->host->team->nranks;
    const struct call *slice = &slot->slice, *staged = &slot->staged;
    slot->slice = slice_of(queue->call, queue->slice);
    slot->staged = staged_call(slice, queue->staging + index * slot_bytes(kind_is_transfer(slice->kind), nranks));
    size_t bytes = call_bytes(slice);
    struct proxy_order order = {{
        {(char *)staged->send, slice->send, bytes, slice->stride, bytes, kind_sends_blocks(slice->kind) ? nranks : 1},
        {(char *)staged->bias, slice->bias, .bytes = bytes, .rows = slice->bias != NULL},
        {(char *)staged->premultiplier.address, slice->premultiplier.address, .bytes = element_bytes(slice->type),
         .rows = slice->premultiplier.address != NULL},
    }};
    if (loads(slice) && !order_copy(job, slot, &order))
        return false;
    queue->loaded++;
    if (++queue->slice == slice_count(queue->call)) {
        queue->call++;
        queue->slice = 0;
    }
    return true;
}

static enum host_progress run(const struct proxy_job *job, struct proxy_queue *queue)
{
    struct staging_slot *slot = &queue->staged_slots[queue->ran % STAGING_SLOTS];
    if (queue->ran == queue->loaded || job->acknowledged < slot->needs_steps)
        return PROGRESS_STALLED;
    if (!queue->running)
        task_start(&queue->task, &slot->staged);
    enum host_progress progress = task_advance(&queue->task);
    queue->running = progress != PROGRESS_DONE;
    queue->ran += progress == PROGRESS_DONE;
    return progress;
}

static bool unload(struct proxy_job *job, struct proxy_queue *queue)
{
    struct staging_slot *slot = &queue->staged_slots[queue->unloaded % STAGING_SLOTS];
    const struct call *slice = &slot->slice;
    if (queue->unloaded == queue->ran)
        return false;
    size_t bytes = call_bytes(slice), rows = kind_receives_blocks(slice->kind) ? slice->host->team->nranks : 1;
    struct proxy_order order = {{{slice->recv, slot->staged.recv, slice->stride, bytes, bytes, rows}}};
    if (unloads(slice) && !order_copy(job, slot, &order))
        return false;
    queue->unloaded++;
    return true;
}

static enum host_progress advance(struct proxy_job *job)
{
    bool moved = false, done = true;
    for (; job->acknowledged < job->ordered && slot_is_idle(job->control, job->acknowledged); moved = true)
        job->acknowledged++;
    for (struct proxy_queue *queue = job->queues; queue < job->queues + job->nqueues; queue++) {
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

size_t proxy_job_run(struct proxy_job *job, struct proxy_control *control)
{
    job->control = control;
    job->ordered = job->acknowledged = 0;
    for (struct proxy_queue *queue = job->queues; queue < job->queues + job->nqueues; queue++) {
        queue->call = queue->first;
        queue->slice = queue->loaded = queue->ran = queue->unloaded = 0;
        queue->running = false;
        for (int i = 0; i < STAGING_SLOTS; i++)
            queue->staged_slots[i].needs_steps = 0;
    }

    struct waiter waiter = {.ranks = job->ranks, .nranks = job->nranks};
    enum host_progress progress;
    while ((progress = advance(job)) == PROGRESS_MOVED || progress == PROGRESS_STALLED) {
        waiter.longest_sleep = job->acknowledged < job->ordered ? POLL_INTERVAL : 0;
        if (progress == PROGRESS_MOVED)
            wait_reset(&waiter);
        else
            wait_idle(&waiter);
    }
    wait_reset(&waiter);
    for (struct proxy_queue *queue = job->queues; queue < job->queues + job->nqueues; queue++)
        if (queue->running)
            task_abandon(&queue->task);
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

void proxy_job_finish(const struct proxy_job *job, struct proxy_control *control, size_t ordered)
{
    /* The last turn waits for the last step's acknowledgement, after which the stream needs no pinned memory. */
    for (size_t step = ordered; step <= job->steps + 1; step++) {
        for (uint64_t since = 0; !slot_is_idle(control, MIN(step, job->steps));)
            proxy_pause(&since);
        if (step <= job->steps)
            give_order(control, step, &(struct proxy_order){0});
    }
}
