#include "host/task.h"

static bool needs_peers(const struct call *call)
{
    return !call_is_empty(call) && call->host->team->nranks > 1;
}

void task_start(struct host_task *task, const struct call *call)
{
    task->call = call;
    if (kind_is_transfer(call->kind)) {
        bool sending = call->kind == CALL_SEND;
        task->piece = (struct iovec){sending ? (void *)call->send : call->recv, call_bytes(call)};
        task->message = (struct message){.call = call,
                                         .peer = call->peer,
                                         .lane = call_lane(call),
                                         .sending = sending,
                                         .pieces = &task->piece,
                                         .npieces = 1};
    } else if (needs_peers(call)) {
        if (call->kind == CALL_REDUCE_SCATTER && call->recv == call->send) {
            task->in_place = *call;
            task->in_place.recv = (char *)call->recv + call->host->team->rank * call->stride;
            task->call = call = &task->in_place;
        }
        struct zero_copy *zero_copy = call->host->zero_copy;
        task->zero_copy = call_bytes(call) >= ZERO_COPY_FROM_BYTES && zero_copy && call_may_use_shm(call) &&
                          zero_copy_start(zero_copy, call);
        if (task->zero_copy)
            return;
        task->in_shm = call_uses_shm(call);
        if (task->in_shm)
            shm_collective_start(call->host, call);
        else
            planned_start(call->host->planned, call);
    }
}

static void run_alone(const struct call *call)
{
    const struct premultiplier *factor = &call->premultiplier;
    if (factor->present)
        call->host->kernels->scale(call->type, call->send, factor->address ?: &factor->bits, call->recv, call->count);
    else if (call->recv != call->send)
        memmove(call->recv, call->send, call_bytes(call));
}

enum host_progress task_advance(struct host_task *task)
{
    const struct call *call = task->call;
    struct host_rank *rank = call->host;
    if (kind_is_transfer(call->kind))
        return message_advance(rank, &task->message);

    if (needs_peers(call)) {
        enum host_progress progress = task->zero_copy ? zero_copy_advance(rank->zero_copy)
                                      : task->in_shm  ? shm_collective_advance(rank)
                                                      : planned_advance(rank->planned);
        if (progress != PROGRESS_DONE)
            return progress;
        /* Only now has rank 0 finished with the first block. */
        if (call == &task->in_place && call->recv != call->send)
            memcpy((void *)call->send, call->recv, call_bytes(call));
    } else if (call->count) {
        run_alone(call);
    }
    if (call->bias && call->count)
        rank->kernels->reduce((struct reduction){call->type, OP_SUM, 1}, (const void *[]){call->recv, call->bias}, 2,
                              call->recv, NULL, call->count, false);
    return PROGRESS_DONE;
}

void task_abandon(struct host_task *task)
{
    struct host_rank *rank = task->call->host;
    if (kind_is_transfer(task->call->kind)) {
        message_abandon(rank, &task->message);
        return;
    }
    zero_copy_abandon(rank->zero_copy);
    planned_abandon(rank->planned);
}

static int compare_calls(const void *left, const void *right)
{
    const struct call *a = left, *b = right;
    if (a->host != b->host)
        return compare_integers((intptr_t)a->host, (intptr_t)b->host);
    return compare_integers(call_channel(a), call_channel(b)) ?: compare_integers((int64_t)a->index, (int64_t)b->index);
}

void queues_sort(struct call *calls, size_t ncalls)
{
    for (size_t i = 1; i < ncalls; i++) {
        if (compare_calls(&calls[i - 1], &calls[i]) > 0) {
            qsort(calls, ncalls, sizeof *calls, compare_calls);
            return;
        }
    }
}

struct call *queue_end(struct call *first, struct call *end)
{
    struct call *call = first;
    while (call < end && call->host == first->host && call_channel(call) == call_channel(first))
        call++;
    return call;
}

void calls_complete(const struct call *calls, size_t ncalls)
{
    for (const struct call *call = calls; call < calls + ncalls; call++) {
        struct team *team = call->host->team;
        if (atomic_load_explicit(&team->failure, memory_order_relaxed) == ncclSuccess &&
            call->index > atomic_load_explicit(&team->recorder->completed, memory_order_relaxed))
            recorder_complete(team->recorder, call->index);
    }
}

size_t slice_capacity(bool transfer, int nranks)
{
    /* Each peer has staging of its own for transfers; a collective's must hold a cache line for each rank. */
    if (transfer)
        return MAX(MIN(MIB, 4 * MIB / nranks / KIB * KIB), 4 * KIB);
    return MAX(4 * MIB, (size_t)nranks * CACHE_LINE);
}

static size_t slice_elements(const struct call *call)
{
    int nranks = call->host->team->nranks;
    size_t blocks = kind_sends_blocks(call->kind) || kind_receives_blocks(call->kind) ? nranks : 1;
    size_t bytes = slice_capacity(kind_is_transfer(call->kind), nranks) / blocks / CACHE_LINE * CACHE_LINE;
    return bytes / element_bytes(call->type);
}

size_t slice_count(const struct call *call)
{
    return MAX(divide_up(call->count, slice_elements(call)), 1);
}

struct call slice_of(const struct call *call, size_t index)
{
    size_t first = index * slice_elements(call), offset = first * element_bytes(call->type);
    struct call slice = *call;
    slice.count = MIN(slice_elements(call), call->count - first);
    slice.send = call->send ? (const char *)call->send + offset : NULL;
    slice.recv = call->recv ? (char *)call->recv + offset : NULL;
    slice.bias = call->bias ? (const char *)call->bias + offset : NULL;
    return slice;
}
