#include "base/log.h"
#include "core/communicator.h"
#include "plan/predict.h"

/* The calls for one engine, in the order of issue. The arrays outlast the group, for the thread's next one. */
struct call_list {
    struct call *calls;
    struct ncclComm **comms;
    size_t count, capacity;
};

struct group {
    int depth;
    ncclResult_t refusal;
    struct call_list lists[ENGINE_COUNT];
    struct ncclComm *enlisted; /* each is held as its issuer */
    struct ncclComm *closed;
    struct async_job *first_job, *last_job;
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
        group->enlisted = comm->member.next;
        comm->member.calls_itself = false;
        comm->member.launch_event = NULL;
        atomic_store_explicit(&comm->member.group, NULL, memory_order_relaxed);
        comm_release(comm, HOLD_ISSUER);
    }
    for (struct ncclComm *comm; (comm = group->closed);) {
        group->closed = comm->member.next_closed;
        comm_release(comm, HOLD_USER);
    }
}

static void reset(struct group *group, ncclResult_t reason)
{
    async_jobs_drop(group->first_job, reason);
    for (struct group_step *step; (step = group->first_step); free(step))
        group->first_step = step->next;
    release_communicators(group);
    group->first_job = NULL;
    for (int i = 0; i < ENGINE_COUNT; i++)
        group->lists[i].count = 0;
    group->refusal = ncclSuccess;
}

static void free_at_thread_exit(void *argument)
{
    struct group *group = argument;
    reset(group, ncclInvalidUsage);
    for (int i = 0; i < ENGINE_COUNT; i++) {
        free(group->lists[i].calls);
        free(group->lists[i].comms);
    }
    *group = (struct group){0};
}

__attribute__((constructor)) static void make_cleanup_key(void)
{
    pthread_key_create(&cleanup_key, free_at_thread_exit);
}

static ncclResult_t grow(struct call_list *list)
{
    if (list->capacity == MAX_GROUP_CALLS)
        return fail(ncclInvalidUsage, "A group holds at most %d calls. Use several groups", MAX_GROUP_CALLS);
    size_t capacity = MAX(2 * list->capacity, 16);
    struct call *calls = reallocarray(list->calls, capacity, sizeof *calls);
    list->calls = calls ?: list->calls;
    struct ncclComm **comms = reallocarray(list->comms, capacity, sizeof(struct ncclComm *));
    list->comms = comms ?: list->comms;
    pthread_setspecific(cleanup_key, current_group());
    if (!calls || !comms)
        return fail(ncclSystemError, "Out of host memory for a group of %zu calls", capacity);
    list->capacity = capacity;
    return ncclSuccess;
}

static bool calls_itself(const struct ncclComm *comm, const struct call *call)
{
    return kind_is_transfer(call->kind) && call->peer == comm->team->rank;
}

static struct call_list *list_of(const struct ncclComm *comm)
{
    return &atomic_load_explicit(&comm->member.group, memory_order_relaxed)->lists[comm->engine->submit_order];
}

ncclResult_t group_add(struct ncclComm *comm, const struct call *call)
{
    struct call_list *list = list_of(comm);
    if (list->count == list->capacity)
        TRY(grow(list));
    list->calls[list->count] = *call;
    list->comms[list->count++] = comm;
    comm->member.calls_itself |= calls_itself(comm, call);
    return ncclSuccess;
}

ncclResult_t group_add_launch_event(struct ncclComm *comm, void *event, void *stream, const char *function)
{
    if (comm->member.launch_event)
        return fail(ncclInvalidUsage, "%s: a group takes one launchCompletionEvent for each communicator", function);
    comm->member.launch_event = event;
    comm->member.launch_stream = stream;
    return ncclSuccess;
}

ncclResult_t group_enlist_in(struct group *group, struct ncclComm *comm, const char *function)
{
    if (!comm || comm->magic != comm_magic ||
        atomic_load_explicit(&comm->member.group, memory_order_relaxed) != group) {
        TRY(comm_hold(comm, HOLD_ISSUER, function));
        atomic_store_explicit(&comm->member.group, group, memory_order_relaxed);
        comm->member.next = group->enlisted;
        group->enlisted = comm;
    }
    return comm_ready(comm, function);
}

ncclResult_t group_enlist(struct ncclComm *comm, const char *function)
{
    return group_enlist_in(current_group(), comm, function);
}

struct group *group_if_open(void)
{
    struct group *group = current_group();
    return group->depth ? group : NULL;
}

static size_t next_to_self(const struct call_list *list, const struct ncclComm *comm, enum call_kind kind,
                           enum lane lane, size_t from)
{
    for (; from < list->count; from++) {
        const struct call *call = &list->calls[from];
        if (list->comms[from] == comm && call->kind == kind && call_lane(call) == lane && calls_itself(comm, call))
            break;
    }
    return from;
}

static ncclResult_t check_lane_to_self(const struct call_list *list, const struct ncclComm *comm, enum lane lane)
{
    for (size_t send = 0, recv = 0;; send++, recv++) {
        send = next_to_self(list, comm, CALL_SEND, lane, send);
        recv = next_to_self(list, comm, CALL_RECV, lane, recv);
        if (send == list->count && recv == list->count)
            return ncclSuccess;
        if (send == list->count || recv == list->count)
            return fail(ncclInvalidUsage, "rank %d %s itself, but the same group has no matching %s", comm->team->rank,
                        send == list->count ? "receives from" : "sends to",
                        send == list->count ? "ncclSend" : "ncclRecv");
        if (call_bytes(&list->calls[send]) != call_bytes(&list->calls[recv]))
            return fail(ncclInvalidUsage, "rank %d sends itself %zu bytes, but receives %zu", comm->team->rank,
                        call_bytes(&list->calls[send]), call_bytes(&list->calls[recv]));
    }
}

static ncclResult_t check_calls_to_self(const struct call_list *list, const struct ncclComm *comm)
{
    return check_lane_to_self(list, comm, LANE_TRANSFER) ?: check_lane_to_self(list, comm, LANE_ALL_TO_ALL);
}

__attribute__((cold)) static void log_call(const struct ncclComm *comm, const struct call *call)
{
    log_write_info("%s: opCount %llx sendbuff %p recvbuff %p count %zu datatype %d op %d root %d comm %p [nranks=%d] "
                   "stream %p",
                   kind_name(call->kind), (unsigned long long)call->index - 1, call->send, call->recv, call->count,
                   call->type, call->op, call->peer, (void *)comm, comm->team->nranks, call->stream);
}

/* Recorded calls that will never run would leave the peers waiting, so an engine's error must fail a team. */
__attribute__((cold)) static ncclResult_t spread_failure(const struct call_list *list, ncclResult_t result)
{
    for (size_t i = 0; i < list->count; i++)
        if (list->comms[i]->team->failure)
            return result;
    for (size_t i = 0; i < list->count; i++)
        team_fail(list->comms[i]->team, result, "%s", error_text());
    return result;
}

static inline ncclResult_t record_and_submit(const struct call_list *list, bool observed)
{
    for (size_t i = 0; i < list->count; i++) {
        recorder_add(list->comms[i]->team, &list->calls[i]);
        if (observed && log_topics & LOG_COLL)
            log_call(list->comms[i], &list->calls[i]);
        if (observed)
            observers_see(list->comms[i], &list->calls[i]);
    }
    for (size_t i = 0; i < list->count; i++)
        recorder_end_group(list->comms[i]->team->recorder);
    ncclResult_t result = observed ? observers_submit(list->comms, list->calls, list->count)
                                   : list->comms[0]->engine->submit(list->calls, list->count);
    return result == ncclSuccess ? result : spread_failure(list, result);
}

/* Apart, and given a copy of the list, so that other calls keep theirs in registers. */
__attribute__((cold, noinline)) static ncclResult_t submit_observed(struct call *calls, struct ncclComm **comms,
                                                                    size_t count)
{
    return record_and_submit(&(struct call_list){calls, comms, count}, true);
}

static inline ncclResult_t submit(const struct call_list *list)
{
    if (!list->count)
        return ncclSuccess;
    if (__builtin_expect(atomic_load_explicit(&log_topics, memory_order_relaxed) & (LOG_COLL | LOG_OBSERVED), 0))
        return submit_observed(list->calls, list->comms, list->count);
    return record_and_submit(list, false);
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
    for (struct ncclComm *comm = group->enlisted; comm; comm = comm->member.next) {
        TRY(comm_ready(comm, "ncclGroupEnd"));
        if (comm->member.calls_itself)
            TRY(check_calls_to_self(list_of(comm), comm));
        if (comm->member.launch_event)
            TRY(comm->engine->record_event(&comm->engine_rank, comm->member.launch_event, comm->member.launch_stream));
    }
    return ncclSuccess;
}

/* Ranks hear of a failure at different times, so peers may have started the calls that this rank now drops. Its next
 * calls on the group's other communicators would be taken for those. */
__attribute__((cold)) static ncclResult_t drop(const struct group *group, ncclResult_t reason)
{
    const struct ncclComm *failed = group->enlisted;
    while (failed && !failed->team->failure)
        failed = failed->member.next;
    if (!failed)
        return reason;
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", error_text());
    for (const struct ncclComm *comm = group->enlisted; comm; comm = comm->member.next)
        if (!comm->team->failure)
            team_fail_with(comm->team, failed->team, "a group was dropped, since another communicator in it failed");
    return fail(reason, "%s", text);
}

static ncclResult_t run(struct group *group)
{
    ncclResult_t result = run_steps(group, false);
    for (int i = 0; i < ENGINE_COUNT; i++)
        result = submit(&group->lists[i]) ?: result;
    TRY(run_steps(group, true) ?: result);
    struct async_job *jobs = group->first_job;
    group->first_job = NULL;
    return jobs ? async_jobs_run(jobs) : ncclSuccess;
}

ncclResult_t group_run_alone(struct ncclComm *comm, struct call *call)
{
    struct call_list list = {call, &comm, 1};
    return calls_itself(comm, call) ? check_calls_to_self(&list, comm) : submit(&list);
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

const struct group_step *group_newest_step(void)
{
    return this_group.last_step;
}

ncclResult_t group_note(ncclResult_t result)
{
    if (result != ncclSuccess && result != ncclInProgress && this_group.depth && !this_group.refusal)
        this_group.refusal = result;
    return result;
}

ncclResult_t group_submit_job(const struct async_job *given, size_t bytes)
{
    struct group *group = current_group();
    struct async_job *job;
    TRY(async_job_copy(given, bytes, &job));
    if (!group->depth)
        return async_jobs_run(job);
    *(group->first_job ? &group->last_job->next : &group->first_job) = job;
    group->last_job = job;
    pthread_setspecific(cleanup_key, group);
    return ncclSuccess;
}

void group_keep_closed(struct ncclComm *comm)
{
    struct group *group = current_group();
    if (!group->depth)
        return;
    comm->holds += HOLD_USER;
    comm->member.next_closed = group->closed;
    group->closed = comm;
}

int group_depth(void)
{
    return this_group.depth;
}

void group_start(void)
{
    this_group.depth++;
}

ncclResult_t group_end(ncclResult_t result)
{
    struct group *group = current_group();
    if (!group->depth)
        return fail(ncclInvalidUsage, "ncclGroupEnd: this thread has no open group");
    group_note(result);
    if (--group->depth)
        return result;
    ncclResult_t ended = check(group);
    ended = ended ? drop(group, ended) : run(group);
    reset(group, ended);
    return ended ?: result;
}

ncclResult_t group_simulate_end(float *microseconds)
{
    struct group *group = current_group();
    ncclResult_t result = group->refusal;
    *microseconds = 0;
    for (const struct ncclComm *comm = group->enlisted; comm; comm = comm->member.next) {
        const struct call_list *list = list_of(comm);
        double sum = 0;
        for (size_t i = 0; i < list->count && !result; i++) {
            struct prediction prediction = {0};
            if (list->comms[i] == comm && !call_is_empty(&list->calls[i]))
                result = comm->engine->predict(&comm->engine_rank, comm->team, &list->calls[i], &prediction);
            sum += prediction.microseconds;
        }
        *microseconds = MAX(*microseconds, (float)sum);
    }
    group->depth = 0;
    reset(group, ncclInvalidUsage);
    return result;
}
