/* One-sided calls on streams: a copy into the peer's window, then a write to its signal in pinned memory.
 *
 * Stream writes and waits need no kernel, so they cost processes that share a GPU no turn on it. But a graph freezes
 * their values. Once a rank has captured a call, the host no longer knows the counts, and a kernel does the counting.
 * That kernel also posts what goes to another host. */
#include "base/timing.h"
#include "gpu/rank.h"
#include "gpu/window.h"
#include "kernels/signals.h"

struct gpu_signals {
    struct gpu_device gpu;
    struct windows *windows;
    struct signals *shared; /* the windows' */
    char *device_memory;
    void *latest; /* an event after the last eager call */
    struct gpu_kernel kernel;
    bool kernel_counts;
    uint32_t *produced; /* of the queues to other hosts */

    /* A thread watches while any call may be waiting, and frees all this in the end. */
    pthread_t watcher;
    pthread_mutex_t lock;
    pthread_cond_t changed;
    int graphs; /* calls in live graphs */
    bool idle, closed;

    struct signal_totals {
        uint64_t sent, awaited;
    } totals[][SIGNAL_CHANNELS]; /* by rank, until the kernel takes over */
};

static void destroy(struct gpu_signals *signals)
{
    {
        GPU_VISIT(&signals->gpu);
        if (visit.result == ncclSuccess)
            runtime_event_destroy(visit.gpu, signals->latest);
        if (visit.result == ncclSuccess)
            runtime_free(visit.gpu, MEMORY_DEVICE, signals->produced);
        if (visit.result == ncclSuccess && signals->device_memory)
            runtime_unregister_host(visit.gpu, signals->shared->memory);
    }
    windows_release(signals->windows);
    free(signals);
}

static void *watch(void *argument)
{
    struct gpu_signals *signals = argument;
    struct signal_watch state = {0};
    pthread_mutex_lock(&signals->lock);
    for (bool busy; (busy = signals->graphs || signals_pending(signals->shared)) || !signals->closed;) {
        signals->idle = !busy;
        if (busy) {
            pthread_mutex_unlock(&signals->lock);
            if (!windows_watch_signals(signals->windows, &state))
                signals_break(signals->shared);
            pthread_mutex_lock(&signals->lock);
            condition_wait_for(&signals->changed, &signals->lock, 20 * MILLISECOND);
        } else {
            pthread_cond_wait(&signals->changed, &signals->lock);
        }
    }
    pthread_mutex_unlock(&signals->lock);
    destroy(signals);
    return NULL;
}

/* After a call has been counted, or a graph's share of them has changed. */
static void tell_watcher(struct gpu_signals *signals, int more_graphs)
{
    LOCK_GUARD(&signals->lock);
    signals->graphs += more_graphs;
    if (signals->idle || signals->closed)
        pthread_cond_signal(&signals->changed);
}

static void graph_gone(void *signals)
{
    tell_watcher(signals, -1);
}

static ncclResult_t make_counts(struct gpu_signals *signals)
{
    const struct gpu_device *gpu = &signals->gpu;
    size_t bytes = signals->shared->nranks * sizeof *signals->produced;
    void *stream;
    TRY(runtime_alloc(gpu, MEMORY_DEVICE, bytes, (void **)&signals->produced));
    TRY(runtime_stream_create(gpu, &stream));
    ncclResult_t result =
        runtime_fill(gpu, signals->produced, 0, bytes, stream) ?: runtime_stream_synchronize(gpu, stream);
    runtime_stream_destroy(gpu, stream);
    return result;
}

static ncclResult_t set_up(struct gpu_signals *signals)
{
    struct gpu_properties properties;
    TRY(runtime_properties(&signals->gpu, &properties));
    signals->kernel_counts = !properties.stream_values;
    TRY(runtime_kernel(&signals->gpu, "signals", "step_signal", &signals->kernel));
    if (signals->shared->nlocal < signals->shared->nranks)
        TRY(make_counts(signals));
    TRY(runtime_event_create(&signals->gpu, false, &signals->latest));
    TRY(runtime_register_host(&signals->gpu, signals->shared->memory, signals->shared->bytes,
                              (void **)&signals->device_memory));
    return thread_start(&signals->watcher, "tutti-signals", watch, signals);
}

static ncclResult_t open_signals(struct team *team, const struct gpu_device *gpu, struct gpu_signals **opened)
{
    struct gpu_signals *signals =
        TRY_ALLOC(calloc(1, sizeof *signals + team->nranks * sizeof *signals->totals), "a rank's signals");
    signals->gpu = *gpu;
    signals->windows = windows_hold(team);
    signals->shared = windows_signals(signals->windows);
    pthread_mutex_init(&signals->lock, NULL);
    pthread_cond_init(&signals->changed, NULL);
    ncclResult_t result = set_up(signals);
    if (result == ncclSuccess)
        *opened = signals;
    else
        destroy(signals);
    return result;
}

static void *on_device(const struct gpu_signals *signals, const void *word)
{
    return signals->device_memory + ((const char *)word - signals->shared->memory);
}

static ncclResult_t enqueue_post(const struct gpu_signals *signals, const struct one_sided *call, void *done)
{
    const struct rma_queues *queues = &signals->shared->queues;
    struct signal_step step = {.done = done,
                               .number = call->number,
                               .proxy = {signals->shared->nranks, queues->depth,
                                         on_device(signals, queues->descriptors), signals->produced,
                                         on_device(signals, queues->consumed)},
                               .broken = on_device(signals, call->broken),
                               .peer = call->peer,
                               .descriptor = call->descriptor};
    rma_wake(signals->shared->rma);
    return runtime_launch(&signals->gpu, &signals->kernel, 1, 1, &step, call->stream);
}

static ncclResult_t enqueue(struct gpu_signals *signals, const struct one_sided *call)
{
    void *done = call->number ? on_device(signals, call->done) : NULL;
    if (!call->signal)
        return enqueue_post(signals, call, done);
    void *count = on_device(signals, &call->signal->count), *wanted = on_device(signals, &call->signal->wanted);
    if (call->bytes)
        TRY(runtime_copy(&signals->gpu, call->to, call->from, call->bytes, call->stream));
    if (signals->kernel_counts)
        return runtime_launch(&signals->gpu, &signals->kernel, 1, 1,
                              &(struct signal_step){count, wanted, call->awaited, done, call->number}, call->stream);

    struct signal_totals *totals = &signals->totals[call->peer][call->channel];
    struct stream_value values[3], *value = values;
    if (call->awaited) {
        totals->awaited += call->awaited;
        *value++ = (struct stream_value){VALUE_WRITE, totals->awaited, wanted, .wide = true};
        *value++ = (struct stream_value){VALUE_WAIT_AT_LEAST, totals->awaited, count, .wide = true};
    } else {
        *value++ = (struct stream_value){VALUE_WRITE, ++totals->sent, count, .wide = true};
    }
    *value++ = (struct stream_value){VALUE_WRITE, call->number, done, .wide = true};
    return runtime_stream_values(&signals->gpu, call->stream, values, value - values);
}

static ncclResult_t capture_call(struct gpu_signals *signals, const struct one_sided *call, void *graph)
{
    signals->kernel_counts = true;
    tell_watcher(signals, 1);
    ncclResult_t result = runtime_graph_attach(&signals->gpu, graph, graph_gone, signals);
    if (result != ncclSuccess)
        graph_gone(signals);
    return result ?: enqueue(signals, call);
}

ncclResult_t gpu_one_sided(struct engine_rank *handle, const struct one_sided *given)
{
    struct gpu_rank *rank = handle->gpu;
    struct team *team = rank->team;
    const struct gpu_device *gpu = &rank->gpu;
    GPU_VISIT(gpu);
    struct one_sided call = *given;
    struct capture capture;
    TRY(visit.result);
    TRY(runtime_capture_info(gpu, call.stream, &capture));
    if (!rank->signals)
        TRY(open_signals(team, gpu, &rank->signals));
    struct gpu_signals *signals = rank->signals;
    TRY(one_sided_begin(team->windows, &call, !capture.graph));
    if (capture.graph)
        return capture_call(signals, &call, capture.graph);

    tell_watcher(signals, 0);
    ncclResult_t result = runtime_event_wait(gpu, signals->latest, call.stream, false) ?: enqueue(signals, &call);
    if (result != ncclSuccess)
        signals_cancel(signals->shared);
    return result ?: runtime_event_record(gpu, signals->latest, call.stream, false);
}

void gpu_signals_drain(const struct team *team, const struct gpu_signals *signals)
{
    if (!signals)
        return;
    GPU_VISIT(&signals->gpu);
    /* The event ends the wait if the GPU has faulted, and so will never write that the calls are done. */
    while (visit.result == ncclSuccess && !team->failure && signals_pending(signals->shared) &&
           runtime_event_query(visit.gpu, signals->latest) == ncclInProgress)
        usleep(100);
}

void gpu_signals_close(struct gpu_signals *signals)
{
    if (!signals)
        return;
    pthread_mutex_lock(&signals->lock);
    pthread_t watcher = signals->watcher;
    bool in_use = signals->graphs;
    signals->closed = true;
    pthread_cond_signal(&signals->changed);
    pthread_mutex_unlock(&signals->lock);
    thread_join_within(watcher, in_use ? 0 : SETTLE_TIME);
}
