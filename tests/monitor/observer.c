/* A profiler plug-in of that VERSION, and an NVTX profiler, for a process with one rank. */
#include "diag/profiler_abi.h"
#include "monitor/observer_log.h"

/* Where NCCL's own headers put them. */
_Static_assert(offsetof(struct profiler_event, collective.count) == 56 &&
                   offsetof(struct profiler_event, collective.channels) == 80 &&
                   offsetof(struct profiler_event, collective.group) == 104 &&
                   offsetof(struct profiler_event, transfer.channels) == 60 &&
                   offsetof(struct profiler_event, kernel.start_ns) == 32,
               "an event has NCCL's layout");

struct observer_log observer_log;
static struct profiler_event events[32];
static size_t nevents;

#define NOTE(...) APPEND(observer_log.text, sizeof observer_log.text, __VA_ARGS__)
#define UNUSED __attribute__((unused))

#if VERSION == 4
static ncclResult_t init(void **context, int *mask, UNUSED const char *name, UNUSED uint64_t id, UNUSED int nhosts,
                         int nranks, int rank, UNUSED profiler_logger *log)
#else
static ncclResult_t init(void **context, UNUSED uint64_t id, int *mask, UNUSED const char *name, UNUSED int nhosts,
                         int nranks, int rank, UNUSED profiler_logger *log)
#endif
{
    if (getenv("OBSERVER_IS_OFF"))
        return ncclSuccess;
    *context = events;
    *mask = PROFILE_COLLECTIVE | PROFILE_TRANSFER | PROFILE_KERNEL;
    NOTE("init rank %d of %d; ", rank, nranks);
    return ncclSuccess;
}

static ncclResult_t start(UNUSED void *context, void **handle, struct profiler_event *event)
{
    const struct profiler_event *parent = event->parent;
    const char *place = !parent ? "nothing" : parent->type == PROFILE_GROUP ? "group" : "api";
    if (event->type == PROFILE_COLLECTIVE)
        NOTE("%s %zu %s in %s; ", event->collective.function, event->collective.count, event->collective.type, place);
    if (event->type == PROFILE_TRANSFER)
        NOTE("%s %zu %s peer %d in %s; ", event->transfer.function, event->transfer.count, event->transfer.type,
             event->transfer.peer, place);
    observer_log.groups += event->type == PROFILE_GROUP;
    observer_log.open++;
    events[nevents] = *event;
    *handle = &events[nevents++];
    return ncclSuccess;
}

static ncclResult_t stop(UNUSED void *handle)
{
    observer_log.open--;
    return ncclSuccess;
}

static ncclResult_t record(void *handle, int state, uint64_t *stop_ns)
{
    const struct profiler_event *event = handle, *call = event->parent;
    int channels = call->type == PROFILE_COLLECTIVE ? call->collective.channels : call->transfer.channels;
    if (state == PROFILE_STATE_KERNEL_STOP && channels == 1 && observer_log.kernels++ == 0)
        observer_log.first_kernel_ns = *stop_ns - event->kernel.start_ns;
    return ncclSuccess;
}

static ncclResult_t finalize(UNUSED void *context)
{
    NOTE("finalize; ");
    return ncclSuccess;
}

#if VERSION == 4
const struct profiler_plugin ncclProfiler_v4 = {"observer", {.init_v4 = init}, start, stop, record, finalize};
#else
const struct profiler_plugin ncclProfiler_v5 = {"observer", {.init_v5 = init}, start, stop, record, finalize};
#endif

static int push(const char *name)
{
    NOTE("%s; ", name);
    return observer_log.open++;
}

static int pop(void)
{
    return --observer_log.open;
}

int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id));
int InitializeInjectionNvtx2(const void *(*export_table)(uint32_t id))
{
    const struct {
        size_t size;
        int (*module_table)(unsigned module, void ****table, unsigned *size);
    } *callbacks = export_table(1);
    void ***table;
    unsigned size;
    if (!callbacks->module_table(1, &table, &size) || size < 11)
        return 0;
    *table[9] = (void *)push;
    *table[11] = (void *)pop;
    return 1;
}
