/* Advances all of a group's calls in one loop. Running them one by one would deadlock on a cycle of sends, and when
 * one thread drives several ranks. */
#include "base/overlap.h"
#include "host/eager.h"
#include "host/task.h"
#include "host/wait.h"

enum { QUEUES_ON_STACK = 16 };

struct call_queue {
    struct call *call, *end;
    size_t slice, slices;
    struct call sliced;
    struct host_task task;
    /* Of a receive that this rank times for the autotuner, or 0. */
    size_t timed_bytes;
    uint64_t timed_from_ns;
};

static void start_slice(struct call_queue *queue)
{
    if (queue->slices > 1)
        queue->sliced = slice_of(queue->call, queue->slice);
    task_start(&queue->task, queue->slices > 1 ? &queue->sliced : queue->call);
}

static void start_call(struct call_queue *queue)
{
    queue->slice = queue->timed_bytes = 0;
    queue->slices = queue->call->host->proxied ? slice_count(queue->call) : 1;
    start_slice(queue);
}

static enum host_progress advance_queue(struct call_queue *queue)
{
    /* First, since a failed rank may have been left in the middle of an earlier call. */
    if (atomic_load_explicit(&queue->call->host->team->failure, memory_order_relaxed) != ncclSuccess)
        return PROGRESS_FAILED;
    enum host_progress progress = task_advance(&queue->task);
    if (progress != PROGRESS_DONE)
        return progress;
    if (++queue->slice < queue->slices) {
        start_slice(queue);
        return PROGRESS_MOVED;
    }
    if (queue->timed_bytes)
        autotune_record(rank_autotune(queue->call->host, queue->call->peer), queue->timed_bytes,
                        now_ns() - queue->timed_from_ns);
    if (++queue->call == queue->end)
        return PROGRESS_DONE;
    start_call(queue);
    return PROGRESS_MOVED;
}

/* In one direction, two cores stage and fetch side by side, which is faster than one CMA copy. */
static bool is_long_exchange(const struct call_queue *sends, const struct call_queue *receives)
{
    const struct call *send = sends->call, *recv = receives->call;
    return send->host->allows_cma && recv != receives->end && recv->host == send->host &&
           call_channel(recv) == call_channel(send) + 1 && MIN(call_bytes(send), call_bytes(recv)) >= CMA_FROM_BYTES &&
           rank_fifo(send->host, send->peer, call_lane(send));
}

/* Returns whether the peer should fetch the send. */
static bool autotune_exchange(const struct call_queue *sends, struct call_queue *receives)
{
    const struct call *send = sends->call;
    size_t bytes = MAX(call_bytes(send), call_bytes(receives->call));
    if (send->host->team->rank < send->peer && !receives->timed_bytes && !receives->task.message.moved) {
        receives->timed_bytes = bytes;
        receives->timed_from_ns = now_ns();
    }
    return rank_favours_cma(send->host, rank_autotune(send->host, send->peer), bytes);
}

static ncclResult_t run_queues(struct call_queue *queues, size_t nqueues, struct waiter *waiter)
{
    ncclResult_t result = ncclSuccess;
    for (size_t running = nqueues; running;) {
        bool moved = false;
        for (struct call_queue *queue = queues; queue < queues + nqueues; queue++) {
            if (queue->call == queue->end)
                continue;
            if (queue->call->kind == CALL_SEND && queue + 1 < queues + nqueues)
                queue->task.message.allows_cma =
                    is_long_exchange(queue, queue + 1) && autotune_exchange(queue, queue + 1);
            enum host_progress progress = advance_queue(queue);
            moved |= progress != PROGRESS_STALLED;
            /* Other communicators' calls go on: their peers count on them. */
            if (progress == PROGRESS_FAILED) {
                task_abandon(&queue->task);
                result = result ?: team_check(queue->call->host->team);
                queue->call = queue->end;
            }
            running -= queue->call == queue->end;
        }
        if (moved)
            wait_reset(waiter);
        else
            wait_idle(waiter);
    }
    return result;
}

/* The API has checked that a rank's sends to itself pair up with its receives, which follow them here. */
static struct call *copy_to_self(struct call *sends, struct call *end)
{
    struct call *receives = queue_end(sends, end);
    size_t pairs = receives - sends;
    for (size_t i = 0; i < pairs; i++)
        if (sends[i].count)
            memcpy(receives[i].recv, sends[i].send, call_bytes(&receives[i]));
    return receives + pairs;
}

static ncclResult_t run_group(struct call *calls, size_t ncalls, struct call_queue *queues, struct host_rank **ranks)
{
    struct waiter waiter = {.ranks = ranks};
    size_t nqueues = 0;
    queues_sort(calls, ncalls);
    for (struct call *call = calls, *end = calls + ncalls; call < end;) {
        if (call_is_to_self(call)) {
            call = copy_to_self(call, end);
            continue;
        }
        if (!waiter.nranks || ranks[waiter.nranks - 1] != call->host)
            ranks[waiter.nranks++] = call->host;
        struct call_queue *queue = &queues[nqueues++];
        queue->call = call;
        queue->end = call = queue_end(call, end);
        start_call(queue);
    }
    return run_queues(queues, nqueues, &waiter);
}

ncclResult_t host_abandon(const struct call *calls, size_t ncalls, ncclResult_t code)
{
    for (size_t i = 0; i < ncalls; i++)
        team_fail(calls[i].host->team, code, "%s", error_text());
    return code;
}

static void copy_overwritten(struct call *calls, size_t ncalls, char *room)
{
    for (struct call *call = calls; call < calls + ncalls; room += overlap_room(call++))
        if (call->is_overwritten)
            *overlap_input(call) = memcpy(room, *overlap_input(call), call_bytes(call));
}

/* Not inlined, so that a call that skips the queues needs no large frame. */
__attribute__((noinline, flatten)) static ncclResult_t run_in_queues(struct call *calls, size_t ncalls)
{
    size_t room;
    ncclResult_t result = overlaps_mark(calls, ncalls, &room);
    if (result != ncclSuccess)
        return host_abandon(calls, ncalls, result);
    if (ncalls <= QUEUES_ON_STACK && !room) {
        struct call_queue queues[QUEUES_ON_STACK];
        struct host_rank *ranks[QUEUES_ON_STACK];
        return run_group(calls, ncalls, queues, ranks);
    }
    struct call_queue *queues = malloc(ncalls * (sizeof *queues + sizeof(struct host_rank *)) + room);
    if (!queues)
        return host_abandon(
            calls, ncalls,
            fail_errno("cannot allocate a group of %zu calls, with %zu bytes for the inputs that it overwrites", ncalls,
                       room));
    struct host_rank **ranks = (struct host_rank **)(queues + ncalls);
    copy_overwritten(calls, ncalls, (char *)(ranks + ncalls));
    result = run_group(calls, ncalls, queues, ranks);
    free(queues);
    return result;
}

ncclResult_t host_run(struct call *calls, size_t ncalls)
{
    size_t done = eager_run(calls, ncalls);
    ncclResult_t result = done < ncalls ? run_in_queues(calls + done, ncalls - done) : ncclSuccess;
    calls_complete(calls, ncalls);
    return result;
}
