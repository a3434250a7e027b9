/* A GPU call's times come from marks on its stream. Only the thread that issues calls reads them, at its next call or
 * at the end, since the watchdog may make no driver call. */
#include "core/observers.h"
#include "base/log.h"
#include "core/communicator.h"
#include "diag/profiler.h"
#include "diag/ranges.h"
#include "diag/trace.h"
#include <sys/queue.h>

struct observed_call {
    STAILQ_ENTRY(observed_call) entry;
    struct call call;
    uint64_t sequence;
    void *event; /* the plug-in's */
    bool is_timed, is_captured;
    bool shares_times; /* with the call before it, which is in the same group and stream */
    void *start, *end;
    uint64_t start_ns, end_ns;
};

STAILQ_HEAD(observed_calls, observed_call);

struct observers {
    struct profiler profiler;
    struct observed_calls issuing, running;
    struct observed_call *last_seen;
    /* A mark whose time on the wall clock is known. A recent one, since drivers give spans as 32-bit floats. */
    void *anchor;
    uint64_t anchor_ns;
    uint64_t start_ns, end_ns; /* of the last call that has ended; 0 if they could not be had */
};

ncclResult_t observers_open(struct ncclComm *comm)
{
    bool traces = comm->team->recorder->trace;
    if (!traces && !comm->team->settings.profiler_plugin[0] && !ranges_are_wanted())
        return ncclSuccess;
    struct observers *observers = comm->observers = TRY_ALLOC(calloc(1, sizeof *observers), "a record of calls' times");
    profiler_open(&observers->profiler, comm->team);
    STAILQ_INIT(&observers->issuing);
    STAILQ_INIT(&observers->running);
    log_topics |= LOG_OBSERVED;
    if (!comm->engine->marks || !(traces || observers->profiler.plugin))
        return ncclSuccess;
    return comm->engine->marks->now(&comm->device, &observers->anchor, &observers->anchor_ns);
}

static void free_mark(const struct ncclComm *comm, void *mark)
{
    if (comm->engine->marks && mark)
        comm->engine->marks->free(&comm->device, mark);
}

/* False if the call has not ended. */
static bool read_times(const struct ncclComm *comm, struct observed_call *observed)
{
    struct observers *observers = comm->observers;
    const struct mark_ops *marks = comm->engine->marks;
    int64_t to_end = 0, length = 0;
    if (marks && observed->end) {
        ncclResult_t result = marks->between(&comm->device, observers->anchor, observed->end, &to_end)
                                  ?: marks->between(&comm->device, observed->start, observed->end, &length);
        if (result == ncclInProgress)
            return false;
        observed->end_ns = result ? 0 : observers->anchor_ns + to_end;
        observed->start_ns = observed->end_ns - length;
        if (!result && to_end > (int64_t)SECOND) {
            free_mark(comm, observers->anchor);
            observers->anchor = observed->end;
            observers->anchor_ns = observed->end_ns;
            observed->end = NULL;
        }
    }
    observers->start_ns = observed->start_ns;
    observers->end_ns = observed->end_ns;
    return true;
}

/* With `is_last`, calls that have not ended are dropped. */
static void report_ended(const struct ncclComm *comm, bool is_last)
{
    struct observers *observers = comm->observers;
    struct trace *trace = comm->team->recorder->trace;
    for (struct observed_call *observed; (observed = STAILQ_FIRST(&observers->running)); free(observed)) {
        if (!observed->shares_times && !read_times(comm, observed)) {
            if (!is_last)
                return;
            observers->end_ns = 0;
        }
        STAILQ_REMOVE_HEAD(&observers->running, entry);
        if (observers->end_ns && trace)
            trace_ran(trace, &observed->call, observed->sequence, observers->start_ns, observers->end_ns);
        if (observers->end_ns && observed->event)
            profiler_kernel(&observers->profiler, observed->event, observers->start_ns, observers->end_ns);
        free_mark(comm, observed->start);
        free_mark(comm, observed->end);
    }
}

void observers_close(struct ncclComm *comm)
{
    struct observers *observers = comm->observers;
    if (!observers)
        return;
    report_ended(comm, true);
    free_mark(comm, observers->anchor);
    if (observers->profiler.plugin)
        profiler_close(&observers->profiler);
    free(observers);
}

/* A call on a host stream ends on another thread, and a captured one runs unseen, so neither is timed here. */
static void start_timing(const struct ncclComm *comm, struct observed_call *observed)
{
    const struct observed_call *last = comm->observers->last_seen;
    const struct mark_ops *marks = comm->engine->marks;
    if (last && last->call.stream == observed->call.stream) {
        observed->is_timed = observed->shares_times = last->is_timed;
        observed->is_captured = last->is_captured;
    } else if (marks) {
        ncclResult_t result = marks->place(&comm->device, observed->call.stream, &observed->start);
        observed->is_timed = observed->start;
        observed->is_captured = !result && !observed->start;
    } else {
        observed->is_timed = !observed->call.stream;
        observed->start_ns = wall_ns();
    }
}

/* Out of memory, an observer misses a call, which is better than that the job fails. */
void observers_see(struct ncclComm *comm, const struct call *call)
{
    struct observers *observers = comm->observers;
    struct trace *trace = comm->team->recorder->trace;
    struct recorder_entry entry = {0};
    if (!observers)
        return;
    recorder_read(comm->team->recorder, call->index, &entry);
    if (trace)
        trace_issued(trace, call, entry.sequence);
    bool traces_gpu = trace && comm->engine->marks && !trace_is_full(trace);
    struct observed_call *observed = traces_gpu || observers->profiler.plugin ? malloc(sizeof *observed) : NULL;
    if (!observed)
        return;
    *observed = (struct observed_call){.call = *call, .sequence = entry.sequence};
    start_timing(comm, observed);
    if (observers->profiler.plugin)
        observed->event = profiler_start(&observers->profiler, call, observed->is_timed, observed->is_captured);
    STAILQ_INSERT_TAIL(&observers->issuing, observed, entry);
    observers->last_seen = observed;
}

static void end_group(const struct ncclComm *comm)
{
    struct observers *observers = comm->observers;
    for (struct observed_call *observed; (observed = STAILQ_FIRST(&observers->issuing));) {
        STAILQ_REMOVE_HEAD(&observers->issuing, entry);
        if (!comm->engine->marks)
            observed->end_ns = wall_ns();
        else if (observed->start)
            comm->engine->marks->place(&comm->device, observed->call.stream, &observed->end);
        profiler_stop(&observers->profiler, observed->event);
        if (observed->is_timed)
            STAILQ_INSERT_TAIL(&observers->running, observed, entry);
        else
            free(observed);
    }
    observers->last_seen = NULL;
    profiler_end_group(&observers->profiler);
    report_ended(comm, false);
}

ncclResult_t observers_submit(struct ncclComm *const *comms, struct call *calls, size_t ncalls)
{
    bool has_range = ranges_are_wanted();
    if (has_range) {
        char name[96];
        if (ncalls > 1)
            snprintf(name, sizeof name, "ncclGroup of %zu calls", ncalls);
        else
            snprintf(name, sizeof name, "nccl%s count=%zu %s", kind_name(calls->kind), calls->count,
                     element_name(calls->type));
        range_push(name);
    }
    ncclResult_t result = comms[0]->engine->submit(calls, ncalls);
    if (has_range)
        range_pop();
    for (size_t i = 0; i < ncalls; i++)
        if (comms[i]->observers && comms[i]->observers->last_seen)
            end_group(comms[i]);
    return result;
}
