/* Communicators made from another: split, shrink and grow. Each rank works out the child's id for itself. */
#include "core/group.h"
#include "core/init.h"
#include <stdlib.h>

enum { SALT_SPLIT = 1, SALT_SHRINK, SALT_GROW };

/* Ranks that have their child may abort the parent, so its failure ends the others' wait only after this long. */
#define GRACE (700 * MILLISECOND)
#define LOOK_EVERY (10 * MILLISECOND)

/* This rank's place in a child. `leader` is the parent's rank that becomes rank 0. */
struct seat {
    int rank, nranks, leader;
    uint64_t salt;
    bool takes_all; /* the child has every rank of the parent that is not excluded */
};

struct child_job {
    struct job job; /* on the parent */
    ncclComm_t *handle;
    struct config config;
    struct seat seat;
    uint64_t call_salt; /* the seat's, until a split has learnt the colours */
    bool needs_all;     /* every rank of the parent takes part, so the parent's failure is the child's */
    bool revoked;       /* the parent was, when this was asked for */
    int color, key;
    struct rank_bits excluded; /* not on the heap, since a rank with no memory must still find the salt */
};

/* Until the child's ranks have met, only the parent can say that the wait is in vain. */
static void await_child(const struct child_job *plan, struct seat seat, struct ncclComm *child)
{
    const struct ncclComm *parent = plan->job.comm;
    uint64_t failed_for = 0, gone_for = 0;
    while (!jobs_wait_for(child, LOOK_EVERY)) {
        int gone = seat.takes_all && !child->joined ? team_find_gone(parent->team, &plan->excluded) : -1;
        char who[RANK_TEXT_BYTES];
        team_check_child_failure(parent->team, seat.salt, child->team);
        team_check_child_failure(parent->team, plan->call_salt, child->team);
        if (gone >= 0 && (gone_for += LOOK_EVERY) > GRACE)
            team_fail(child->team, ncclRemoteError,
                      "%s has died or left, but the new communicator needs it. Exclude it with ncclCommShrink",
                      team_describe(parent->team, gone, who));
        if (!parent->team->failure)
            continue;
        failed_for += plan->needs_all && !plan->revoked ? LOOK_EVERY : 0;
        if (!(parent->holds & HOLD_OPEN))
            comm_abandon(child, "aborted");
        else if (parent->obstacles & OBSTACLE_REVOKED && !plan->revoked)
            comm_abandon(child, "revoked");
        else if (failed_for >= GRACE && !child->joined)
            team_fail(child->team, parent->team->failure, "%s", team_failure_text(parent->team));
    }
}

static ncclResult_t make_child(const struct child_job *plan, struct seat seat, struct ncclComm **made)
{
    struct ncclComm *parent = plan->job.comm, *child;
    TRY(comm_create(&plan->config, &child));
    child->team->rank = seat.rank;
    child->team->nranks = seat.nranks;
    child->device = parent->device;
    struct init_job init = {{child, init_run, .background = true}};
    team_derive_id(parent->team, seat.leader, seat.salt, &init.id);
    ncclResult_t result = job_start(&init.job, sizeof init);
    await_child(plan, seat, child);
    result = result ?: jobs_check(child);
    /* A leader that was short of something may have turned this rank away before it opened the meeting. */
    if (result == ncclRemoteError && !child->joined)
        team_report_child_failure(parent->team, seat.salt, child->team);
    if (result)
        comm_close(child);
    else
        comm_publish(made, child);
    comm_release(child, HOLD_USER);
    return result;
}

static ncclResult_t run_seated(struct job *job)
{
    struct child_job *plan = (struct child_job *)job;
    return make_child(plan, plan->seat, plan->handle);
}

struct wish {
    int color, key;
};

/* A revoked team carries no exchange, so its ranks meet in a stand-in for it. */
static ncclResult_t exchange_wishes(const struct child_job *plan, struct wish *wishes)
{
    struct ncclComm *parent = plan->job.comm, *stand_in;
    struct wish mine = {plan->color, plan->key};
    if (!plan->revoked)
        return bootstrap_allgather(parent->team, &mine, wishes, sizeof mine);
    struct seat seat = {parent->team->rank, parent->team->nranks, 0, plan->seat.salt, true};
    TRY(make_child(plan, seat, &stand_in));
    ncclResult_t result = bootstrap_allgather(stand_in->team, &mine, wishes, sizeof mine);
    /* Others may have finished the exchange, and would wait for this rank in their child. */
    if (result)
        team_report_child_failure(parent->team, seat.salt, stand_in->team);
    ncclCommDestroy(stand_in);
    return result;
}

static struct seat seat_by_wish(const struct team *parent, const struct wish *wishes, uint64_t salt)
{
    struct wish mine = wishes[parent->rank];
    struct seat seat = {.salt = hash_mix(salt, (unsigned)mine.color)};
    for (int rank = 0; rank < parent->nranks; rank++) {
        if (wishes[rank].color != mine.color)
            continue;
        if (!seat.nranks++ || wishes[rank].key < wishes[seat.leader].key)
            seat.leader = rank;
        seat.rank += wishes[rank].key < mine.key || (wishes[rank].key == mine.key && rank < parent->rank);
    }
    return seat;
}

static ncclResult_t run_split(struct job *job)
{
    struct child_job *plan = (struct child_job *)job;
    struct team *parent = job->comm->team;
    struct wish *wishes = calloc(parent->nranks, sizeof *wishes);
    if (!wishes)
        return job_fail_for_memory(job);
    ncclResult_t result = exchange_wishes(plan, wishes);
    if (!result && plan->color != NCCL_SPLIT_NOCOLOR) {
        plan->seat = seat_by_wish(parent, wishes, plan->seat.salt);
        result = run_seated(job);
    }
    free(wishes);
    return result;
}

/* The others may be waiting for a meeting that this rank could not open, or could not reach. */
static void end_child(struct job *job, ncclResult_t result)
{
    struct child_job *plan = (struct child_job *)job;
    if (result == ncclSystemError)
        team_report_child_failure(job->comm->team, plan->seat.salt, NULL);
}

static ncclResult_t plan_child(struct ncclComm *parent, ncclComm_t *handle, const ncclConfig_t *config,
                               struct child_job *plan, const char *function)
{
    if (!handle)
        return fail(ncclInvalidArgument, "%s: the place for the new communicator is NULL", function);
    /* Earlier jobs need no waiting for, as this one queues behind them. */
    if (parent->obstacles & ~(unsigned)(OBSTACLE_JOBS | OBSTACLE_REVOKED))
        TRY(comm_pass_obstacles(parent, OBSTACLE_REVOKED, function));
    *plan = (struct child_job){{parent, run_seated, end_child, !parent->config.blocking}, handle};
    return config_read(config, &parent->config, &plan->config);
}

static ncclResult_t submit(struct child_job *plan)
{
    plan->call_salt = plan->seat.salt;
    plan->revoked = plan->job.comm->obstacles & OBSTACLE_REVOKED;
    comm_publish(plan->handle, NULL);
    return job_submit(&plan->job, sizeof *plan);
}

static ncclResult_t split(ncclComm_t comm, int color, int key, ncclComm_t *child, const ncclConfig_t *config)
{
    HOLD_FOR(comm, "ncclCommSplit");
    struct child_job plan;
    TRY(plan_child(comm, child, config, &plan, "ncclCommSplit"));
    plan.job.run = run_split;
    plan.needs_all = true;
    plan.color = color;
    plan.key = key;
    plan.seat.salt = hash_mix(hash_mix(0, SALT_SPLIT), comm->splits++);
    return submit(&plan);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config)
{
    return group_note(split(comm, color, key, child, config));
}

static ncclResult_t seat_without(const struct team *parent, const int *excluded, int nexcluded, struct rank_bits *gone,
                                 struct seat *seat)
{
    for (int i = 0; i < nexcluded; i++) {
        if (excluded[i] < 0 || excluded[i] >= parent->nranks)
            return fail(ncclInvalidArgument, "ncclCommShrink: it excludes rank %d, but the ranks are 0 to %d",
                        excluded[i], parent->nranks - 1);
        gone->bytes[excluded[i] / 8] |= 1 << excluded[i] % 8;
    }
    if (rank_bits_have(gone, parent->rank))
        return fail(ncclInvalidArgument, "ncclCommShrink: rank %d excludes itself. Only the ranks that stay call it",
                    parent->rank);
    seat->salt = hash_mix(0, SALT_SHRINK);
    seat->takes_all = true;
    for (int rank = 0; rank < parent->nranks; rank++) {
        if (rank_bits_have(gone, rank)) {
            seat->salt = hash_mix(seat->salt, rank);
            continue;
        }
        if (!seat->nranks++)
            seat->leader = rank;
        seat->rank += rank < parent->rank;
    }
    return ncclSuccess;
}

/* Excluded ranks do not call Shrink, so only the shrinks with the same members count alike on all of them. */
static ncclResult_t count_shrink(struct ncclComm *parent, uint64_t *salt)
{
    uint64_t members = *salt;
    uint64_t unstored = parent->unstored_shrink == members ? parent->nunstored : 0, repeats = unstored;
    for (size_t i = 0; i < parent->nshrinks; i++)
        repeats += parent->shrinks[i] == members;
    *salt = hash_mix(members, repeats);
    uint64_t *shrinks = reallocarray(parent->shrinks, parent->nshrinks + 1, sizeof *shrinks);
    if (!shrinks) {
        parent->unstored_shrink = members;
        parent->nunstored = unstored + 1;
        return fail(ncclSystemError, "Out of host memory to shrink a communicator");
    }
    shrinks[parent->nshrinks++] = members;
    parent->shrinks = shrinks;
    return ncclSuccess;
}

static ncclResult_t shrink(ncclComm_t comm, const int *excluded, int nexcluded, ncclComm_t *child,
                           const ncclConfig_t *config, int flags)
{
    HOLD_FOR(comm, "ncclCommShrink");
    struct child_job plan;
    TRY(plan_child(comm, child, config, &plan, "ncclCommShrink"));
    if (flags & ~NCCL_SHRINK_ABORT)
        return fail(ncclInvalidArgument, "ncclCommShrink: %#x is not a flag", flags);
    if (!excluded || nexcluded < 1)
        return fail(ncclInvalidArgument, "ncclCommShrink: there is no rank to exclude");
    TRY(seat_without(comm->team, excluded, nexcluded, &plan.excluded, &plan.seat));
    ncclResult_t result = count_shrink(comm, &plan.seat.salt);
    if (result != ncclSuccess) {
        end_child(&plan.job, result);
        return result;
    }
    if (flags & NCCL_SHRINK_ABORT)
        comm_revoke(comm);
    return submit(&plan);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child, ncclConfig_t *config,
                            int flags)
{
    return group_note(shrink(comm, excluded, nexcluded, child, config, flags));
}

static uint64_t next_grow_salt(const struct ncclComm *comm)
{
    return hash_mix(hash_mix(0, SALT_GROW), comm->grows);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    HOLD(comm);
    REQUIRE(id);
    TRY(comm_pass_obstacles(comm, OBSTACLE_REVOKED, __func__));
    team_derive_id(comm->team, 0, next_grow_salt(comm), id);
    return ncclSuccess;
}

static ncclResult_t grow(ncclComm_t comm, int nranks, int rank, ncclComm_t *child, const ncclConfig_t *config)
{
    HOLD_FOR(comm, "ncclCommGrow");
    struct child_job plan;
    TRY(plan_child(comm, child, config, &plan, "ncclCommGrow"));
    if (rank != -1)
        return fail(ncclInvalidArgument, "ncclCommGrow: a member keeps its rank, and passes -1, not %d", rank);
    if (nranks <= comm->team->nranks || nranks > MAX_RANKS)
        return fail(ncclInvalidArgument, "ncclCommGrow: the new size is %d, but must be %d to %d", nranks,
                    comm->team->nranks + 1, MAX_RANKS);
    plan.needs_all = true;
    plan.seat = (struct seat){comm->team->rank, nranks, 0, next_grow_salt(comm), true};
    comm->grows++;
    return submit(&plan);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *child,
                          ncclConfig_t *config)
{
    if (comm)
        return group_note(grow(comm, nranks, rank, child, config));
    if (!id)
        return group_note(fail(ncclInvalidArgument, "%s: a newcomer needs the id from ncclCommGetUniqueId", __func__));
    return group_note(init_rank(child, nranks, id, rank, CURRENT_DEVICE, config, __func__));
}
