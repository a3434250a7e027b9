#include "host/window.h"
#include "host/wait.h"

struct window_mapper *host_window_mapper(void)
{
    static struct window_mapper mapper = {&host_memory};
    return &mapper;
}

static void wait_for_signals(struct host_rank *rank, const struct one_sided *call)
{
    struct waiter waiter = {.ranks = &rank, .nranks = 1, .longest_sleep = 50 * MILLISECOND};
    struct signal_watch watch = {0};
    uint64_t wanted = call->signal->wanted += call->awaited;
    /* Acquire: the sender's data comes before its count. */
    while (atomic_load_explicit(&call->signal->count, memory_order_acquire) < wanted && !rank->team->failure) {
        wait_idle(&waiter);
        if (waiter.has_slept)
            windows_watch_signals(rank->team->windows, &watch);
    }
    wait_reset(&waiter);
}

/* The proxy consumes every descriptor, after a failure too, and has then stopped reading the source. */
static void post_to_proxy(struct host_rank *rank, const struct one_sided *call)
{
    struct signals *signals = windows_signals(rank->team->windows);
    struct waiter waiter = {.ranks = &rank, .nranks = 1, .longest_sleep = 50 * MILLISECOND};
    uint32_t before = signals->queues.consumed[call->peer];
    /* Release: the source, before its descriptor. */
    for (int i = 0; i < TUTTI_GIN_WORDS; i++)
        __atomic_store_n(&signals->queues.descriptors[call->peer].words[i], call->descriptor.words[i] | 1,
                         __ATOMIC_RELEASE);
    rma_wake(signals->rma);
    while (signals->queues.consumed[call->peer] == before)
        wait_idle(&waiter);
    wait_reset(&waiter);
}

static ncclResult_t run_one_sided(struct host_rank *rank, const void *argument)
{
    const struct one_sided *call = argument;
    if (call->awaited) {
        wait_for_signals(rank, call);
    } else if (!call->signal) {
        post_to_proxy(rank, call);
    } else if (!rank->team->failure) {
        if (call->bytes)
            memmove(call->to, call->from, call->bytes);
        call->signal->count++;
        if (rank->sleepers)
            sleepers_wake(rank->sleepers, local_rank_of(rank->team, call->peer), 1, &rank->team->doorbell);
    }
    /* Release: the call's use of a window comes before the reaper unmaps it. */
    atomic_store_explicit(call->done, call->number, memory_order_release);
    return team_check(rank->team);
}

ncclResult_t host_one_sided(struct engine_rank *handle, const struct one_sided *given)
{
    struct host_rank *rank = handle->host;
    struct one_sided call = *given;
    TRY(one_sided_begin(rank->team->windows, &call, true));
    return host_submit_function(rank, call.stream, run_one_sided, &call, sizeof call);
}
