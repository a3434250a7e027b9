#include "host/eager.h"
#include "host/task.h"
#include "host/wait.h"

static inline bool may_skip_queue(const struct call *call)
{
    return !call->host->proxied &&
           atomic_load_explicit(&call->host->team->failure, memory_order_relaxed) == ncclSuccess;
}

/* A rank's FIFO to itself is never opened. */
static inline struct fifo *open_fifo_for(const struct call *call)
{
    struct fifo *fifo = rank_fifo(call->host, call->peer, call_lane(call));
    return fifo && fifo->link.methods && call_bytes(call) <= FIFO_WHOLE_BYTES && may_skip_queue(call) ? fifo : NULL;
}

static inline struct message_header header_of(const struct call *call)
{
    return (struct message_header){call->signature, call_bytes(call)};
}

bool eager_send(const struct call *call)
{
    struct fifo *fifo = open_fifo_for(call);
    return fifo && fifo_send_whole(fifo, header_of(call), call->send);
}

ncclResult_t eager_probe(struct engine_rank *handle, int peer, uint64_t timeout_ns)
{
    struct host_rank *rank = handle->host;
    bool can_see = host_is_idle(rank) && peer != rank->team->rank;
    const struct fifo *fifo = can_see ? message_fifo(rank, peer, call_lane(&(struct call){.kind = CALL_RECV})) : NULL;
    struct waiter waiter = {&rank, 1};
    for (uint64_t start = now_ns(), waited; fifo && !fifo_arrival(fifo) && (waited = now_ns() - start) < timeout_ns;) {
        waiter.longest_sleep = timeout_ns - waited;
        if (!wait_after_look(&waiter, false))
            return team_check(rank->team);
    }
    wait_reset(&waiter);
    return fifo && fifo_arrival(fifo) ? ncclSuccess : ncclInProgress;
}

static bool try_receive(const struct call *call)
{
    struct fifo *fifo = open_fifo_for(call);
    if (!fifo)
        return false;
    struct waiter waiter = {&call->host, 1};
    while (!fifo_arrival(fifo)) {
        call->host->awaited = call->peer;
        if (!wait_after_look(&waiter, false))
            return false;
    }
    wait_reset(&waiter);
    return fifo_recv_whole(fifo, header_of(call), call->recv);
}

static bool try_collective(const struct call *call)
{
    return call_uses_shm(call) && !call_is_empty(call) && call_bytes(call) < ZERO_COPY_FROM_BYTES && !call->bias &&
           may_skip_queue(call) && shm_collective_run(call->host, call);
}

/* Flattened, since a call to eager_send would be a good share of a short exchange. */
__attribute__((flatten)) size_t eager_run(struct call *calls, size_t ncalls)
{
    struct call *next = calls, *end = calls + ncalls;
    for (struct call *call = calls; call < end; call++) {
        if (call->kind != CALL_SEND || call_is_to_self(call))
            continue;
        /* Later sends might overtake this one. */
        if (!eager_send(call))
            return next - calls;
        if (call != next) {
            struct call waiting = *next;
            *next = *call;
            *call = waiting;
        }
        next++;
    }
    if (next + 1 == end)
        next += next->kind == CALL_RECV ? try_receive(next) : try_collective(next);
    return next - calls;
}
