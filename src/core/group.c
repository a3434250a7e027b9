#include "core/group.h"
#include "api/checks.h"
#include "api/estimate.h"
#include "base/log.h"
#include "core/async_job.h"
#include "gpu/driver/runtime.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* The calls for one engine, in the order of issue. The arrays outlast the group, for the thread's next one. */
struct batch {
    struct call *calls;
    struct ncclComm **comms;
    size_t count, capacity;
};

struct group {
    int depth;
    ncclResult_t refusal;
    struct batch host, gpu;
    struct ncclComm *enlisted; /* each is held as its issuer */
    struct ncclComm *closed;
    struct job *first_job, *last_job;
    struct group_step *first_step, *last_step;
};

static _Thread_local struct group this_group;
static pthread_key_t cleanup_key;

/* GCC takes the address for a constant, and so would ask the loader for it again at each use. */
static inline struct group *current_group(void)
{
    struct group *group = &this_group;
    __asm__("" : "+r"(group));
    return group;
}

static void release_communicators(struct group *group)
{
    for (struct ncclComm *comm; (comm = group->enlisted);) {
        group->enlisted = comm->next_in_group;
        comm->calls_itself = false;
        comm->launch_event = NULL;
        atomic_store_explicit(&comm->group, NULL, memory_order_relaxed);
        comm_release(comm, HOLD_ISSUER);
    }
    for (struct ncclComm *comm; (comm = group->closed);) {
        group->closed = comm->next_closed;
        comm_release(comm, HOLD_USER);
    }
}

static void reset(struct group *group, ncclResult_t reason)
{
    jobs_drop(group->first_job, reason);
    for (struct group_step *step; (step = group->first_step); free(step))
        group->first_step = step->next;
    release_communicators(group);
    group->first_job = NULL;
    group->host.count = group->gpu.count = 0;
    group->refusal = ncclSuccess;
}

static void free_at_thread_exit(void *argument)
{
    struct group *group = argument;
    reset(group, ncclInvalidUsage);
    free(group->host.calls);
    free(group->host.comms);
    free(group->gpu.calls);
    free(group->gpu.comms);
    *group = (struct group){0};
}

__attribute__((constructor)) static void make_cleanup_key(void)
{
    pthread_key_create(&cleanup_key, free_at_thread_exit);
}

static ncclResult_t grow(struct batch *batch)
{
    if (batch->capacity == MAX_GROUP_CALLS)
        return fail(ncclInvalidUsage, "A group holds at most %d calls. Use several groups", MAX_GROUP_CALLS);
    size_t capacity = MAX(2 * batch->capacity, 16);
    struct call *calls = reallocarray(batch->calls, capacity, sizeof *calls);
    batch->calls = calls ?: batch->calls;
    struct ncclComm **comms = reallocarray(batch->comms, capacity, sizeof(struct ncclComm *));
    batch->comms = comms ?: batch->comms;
    pthread_setspecific(cleanup_key, current_group());
    if (!calls || !comms)
        return fail(ncclSystemError, "Out of host memory for a group of %zu calls", capacity);
    batch->capacity = capacity;
    return ncclSuccess;
}

static bool calls_itself(const struct ncclComm *comm, const struct call *call)
{
    return kind_is_transfer(call->kind) && call->peer == comm->team->rank;
}

static ncclResult_t add(struct group *group, struct ncclComm *comm, const struct call *call)
{
    struct batch *batch = comm->gpu ? &group->gpu : &group->host;
    if (batch->count == batch->capacity)
        TRY(grow(batch));
    batch->calls[batch->count] = *call;
    batch->comms[batch->count++] = comm;
    comm->calls_itself |= calls_itself(comm, call);
    return ncclSuccess;
}

static ncclResult_t enlist(struct group *group, struct ncclComm *comm, const char *function)
{
    if (!comm || comm->magic != comm_magic || atomic_load_explicit(&comm->group, memory_order_relaxed) != group) {
        TRY(comm_hold(comm, HOLD_ISSUER, function));
        atomic_store_explicit(&comm->group, group, memory_order_relaxed);
        comm->next_in_group = group->enlisted;
        group->enlisted = comm;
    }
    return comm_ready(comm, function);
}

static size_t next_to_self(const struct batch *batch, const struct ncclComm *comm, enum call_kind kind, enum lane lane,
                           size_t from)
{
    for (; from < batch->count; from++) {
        const struct call *call = &batch->calls[from];
        if (batch->comms[from] == comm && call->kind == kind && call_lane(call) == lane && calls_itself(comm, call))
            break;
    }
    return from;
}

static ncclResult_t check_lane_to_self(const struct batch *batch, const struct ncclComm *comm, enum lane lane)
{
    for (size_t send = 0, recv = 0;; send++, recv++) {
        send = next_to_self(batch, comm, CALL_SEND, lane, send);
        recv = next_to_self(batch, comm, CALL_RECV, lane, recv);
        if (send == batch->count && recv == batch->count)
            return ncclSuccess;
        if (send == batch->count || recv == batch->count)
            return fail(ncclInvalidUsage, "rank %d %s itself, but the same group has no matching %s", comm->team->rank,
                        send == batch->count ? "receives from" : "sends to",
                        send == batch->count ? "ncclSend" : "ncclRecv");
        if (call_bytes(&batch->calls[send]) != call_bytes(&batch->calls[recv]))
            return fail(ncclInvalidUsage, "rank %d sends itself %zu bytes, but receives %zu", comm->team->rank,
                        call_bytes(&batch->calls[send]), call_bytes(&batch->calls[recv]));
    }
}

static ncclResult_t check_calls_to_self(const struct batch *batch, const struct ncclComm *comm)
{
    return check_lane_to_self(batch, comm, LANE_TRANSFER) ?: check_lane_to_self(batch, comm, LANE_ALL_TO_ALL);
}

__attribute__((cold)) static void log_call(const struct ncclComm *comm, const struct call *call)
{
    log_write_info("%s: opCount %llx sendbuff %p recvbuff %p count %zu datatype %d op %d root %d comm %p [nranks=%d] "
                   "stream %p",
                   kind_name(call->kind), (unsigned long long)call->index - 1, call->send, call->recv, call->count,
                   call->type, call->op, call->peer, (void *)comm, comm->team->nranks, call->stream);
}

/* Recorded calls that will never run would leave the peers waiting, so an engine's error must fail a team. */
__attribute__((cold)) static ncclResult_t spread_failure(const struct batch *batch, ncclResult_t result)
{
    for (size_t i = 0; i < batch->count; i++)
        if (batch->comms[i]->team->failure)
            return result;
    for (size_t i = 0; i < batch->count; i++)
        team_fail(batch->comms[i]->team, result, "%s", error_text());
    return result;
}

static inline ncclResult_t submit(const struct batch *batch)
{
    if (!batch->count)
        return ncclSuccess;
    for (size_t i = 0; i < batch->count; i++) {
        recorder_add(batch->comms[i]->team, &batch->calls[i]);
        if (atomic_load_explicit(&log_topics, memory_order_relaxed) & LOG_COLL)
            log_call(batch->comms[i], &batch->calls[i]);
    }
    for (size_t i = 0; i < batch->count; i++)
        recorder_end_group(batch->comms[i]->team->recorder);
    ncclResult_t result = (batch->calls->gpu ? gpu_submit : host_submit)(batch->calls, batch->count);
    return result == ncclSuccess ? result : spread_failure(batch, result);
}

static ncclResult_t record_launch_event(const struct ncclComm *comm)
{
    void *previous;
    TRY(runtime_enter(&comm->device, &previous));
    ncclResult_t result = runtime_event_record(&comm->device, comm->launch_event, comm->launch_stream, false);
    runtime_leave(&comm->device, previous);
    return result;
}

/* Peers count on a step as they do on a call, so its error fails the team, and the other steps still run. */
static ncclResult_t run_steps(const struct group *group, bool last)
{
    ncclResult_t first = ncclSuccess;
    for (const struct group_step *step = group->first_step; step; step = step->next) {
        ncclResult_t result = step->last == last ? step->run(step) : ncclSuccess;
        if (result != ncclSuccess)
            team_fail(step->comm->team, result, "%s", error_text());
        first = first ?: result;
    }
    return first;
}

static ncclResult_t check(struct group *group)
{
    TRY(group->refusal);
    for (struct ncclComm *comm = group->enlisted; comm; comm = comm->next_in_group) {
        TRY(comm_ready(comm, "ncclGroupEnd"));
        if (comm->calls_itself)
            TRY(check_calls_to_self(comm->gpu ? &group->gpu : &group->host, comm));
        if (comm->launch_event)
            TRY(record_launch_event(comm));
    }
    return ncclSuccess;
}

/* Ranks hear of a failure at different times, so peers may have started the calls that this rank now drops. Its next
 * calls on the group's other communicators would be taken for those. */
__attribute__((cold)) static ncclResult_t drop(const struct group *group, ncclResult_t reason)
{
    const struct ncclComm *failed = group->enlisted;
    while (failed && !failed->team->failure)
        failed = failed->next_in_group;
    if (!failed)
        return reason;
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", error_text());
    for (const struct ncclComm *comm = group->enlisted; comm; comm = comm->next_in_group)
        if (!comm->team->failure)
            team_fail(comm->team, failed->team->failure,
                      "a group was dropped, since another communicator in it failed: %s",
                      team_failure_text(failed->team));
    return fail(reason, "%s", text);
}

static ncclResult_t run(struct group *group)
{
    ncclResult_t checked = check(group);
    if (checked != ncclSuccess)
        return drop(group, checked);
    ncclResult_t stepped = run_steps(group, false);
    /* GPU calls only enqueue, so they go first: a host call may be waiting for one of them. */
    ncclResult_t on_gpus = submit(&group->gpu);
    ncclResult_t on_host = submit(&group->host);
    TRY(run_steps(group, true) ?: on_host ?: on_gpus ?: stepped);
    struct job *jobs = group->first_job;
    group->first_job = NULL;
    return jobs ? jobs_run(jobs) : ncclSuccess;
}

static ncclResult_t note(struct group *group, ncclResult_t result)
{
    if (result != ncclSuccess && result != ncclInProgress && group->depth && !group->refusal)
        group->refusal = result;
    return result;
}

static ncclResult_t call_alone(struct ncclComm *comm, struct call *call, const char *function)
{
    TRY(comm_ready(comm, function));
    TRY(check_call(comm, call, function));
    struct batch batch = {call, &comm, 1};
    return calls_itself(comm, call) ? check_calls_to_self(&batch, comm) : submit(&batch);
}

ncclResult_t group_call(struct ncclComm *comm, struct call *call, const char *function)
{
    struct group *group = current_group();
    if (group->depth)
        return note(group, enlist(group, comm, function) ?: check_call(comm, call, function) ?: add(group, comm, call));
    TRY(comm_hold(comm, HOLD_ISSUER, function));
    ncclResult_t result = call_alone(comm, call, function);
    comm_release(comm, HOLD_ISSUER);
    return result;
}

ncclResult_t group_enlist(struct ncclComm *comm, const char *function)
{
    return enlist(current_group(), comm, function);
}

ncclResult_t group_add(struct ncclComm *comm, const struct call *call)
{
    return add(current_group(), comm, call);
}

ncclResult_t group_add_step(const struct group_step *step, size_t bytes)
{
    struct group *group = current_group();
    struct group_step *copy = malloc(bytes);
    if (!copy)
        return fail(ncclSystemError, "Out of host memory for a group");
    memcpy(copy, step, bytes);
    *(group->first_step ? &group->last_step->next : &group->first_step) = copy;
    group->last_step = copy;
    pthread_setspecific(cleanup_key, group);
    return ncclSuccess;
}

ncclResult_t group_leave(ncclResult_t result)
{
    group_note(result);
    return ncclGroupEnd() ?: result;
}

bool group_is_open(void)
{
    return current_group()->depth > 0;
}

ncclResult_t group_note(ncclResult_t result)
{
    return note(current_group(), result);
}

bool group_defer(struct job *job)
{
    struct group *group = current_group();
    if (!group->depth)
        return false;
    *(group->first_job ? &group->last_job->next : &group->first_job) = job;
    group->last_job = job;
    pthread_setspecific(cleanup_key, group);
    return true;
}

void group_keep_closed(struct ncclComm *comm)
{
    struct group *group = current_group();
    if (!group->depth)
        return;
    comm->holds += HOLD_USER;
    comm->next_closed = group->closed;
    group->closed = comm;
}

ncclResult_t ncclGroupStart(void)
{
    current_group()->depth++;
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    struct group *group = current_group();
    if (!group->depth)
        return fail(ncclInvalidUsage, "ncclGroupEnd: this thread has no open group");
    if (--group->depth)
        return ncclSuccess;
    ncclResult_t result = run(group);
    reset(group, result);
    return result;
}

static ncclResult_t simulate(const struct group *group, ncclSimInfo_t *info)
{
    ncclSimInfo_t ours = NCCL_SIM_INFO_INITIALIZER;
    TRY(group->refusal);
    if (!info)
        return fail(ncclInvalidArgument, "ncclGroupSimulateEnd: info is NULL");
    TRY(versioned_read(info, &ours, "NCCL_SIM_INFO_INITIALIZER"));
    double slowest = 0;
    for (const struct ncclComm *comm = group->enlisted; comm; comm = comm->next_in_group) {
        const struct batch *batch = comm->gpu ? &group->gpu : &group->host;
        double microseconds = 0;
        for (size_t i = 0; i < batch->count; i++)
            if (batch->comms[i] == comm)
                TRY(estimate_add(comm, &batch->calls[i], &microseconds));
        slowest = MAX(slowest, microseconds);
    }
    ours.estimatedTime = (float)slowest;
    memcpy(info, &ours, MIN(ours.size, sizeof ours));
    return ncclSuccess;
}

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    struct group *group = current_group();
    if (!group->depth)
        return fail(ncclInvalidUsage, "ncclGroupSimulateEnd: this thread has no open group");
    if (--group->depth)
        return ncclSuccess;
    ncclResult_t result = simulate(group, info);
    reset(group, ncclInvalidUsage);
    return result;
}
