#include "base/timing.h"
#include "core/init.h"
#include "core/state.h"

enum { SALT_SPLIT = 1, SALT_SHRINK, SALT_GROW };

#define LOOK_EVERY (10 * MILLISECOND)

/* This rank's place in a child. `leader` is the parent's rank that becomes rank 0. */
struct placement {
    int rank, nranks, leader;
    uint64_t salt;
    bool takes_all; /* the child has every rank of the parent that is not excluded */
};

struct child_job {
    struct async_job job; /* on the parent */
    ncclComm_t *handle;
    struct config config;
    struct placement place;
    uint64_t call_salt; /* the placement's, until a split has learnt the colours */
    bool needs_all;     /* every rank of the parent takes part, so the parent's failure is the child's */
    bool revoked;       /* the parent was, when this was asked for */
    int color, key;
    struct rank_bits excluded; /* not on the heap, since a rank with no memory must still find the salt */
};

/* Until the child's ranks have met, only the parent can say that the wait is in vain. Ranks that have their child may
 * abort the parent, so its failure ends the wait only after REPLY_TIME. */
static void await_child(const struct child_job *request, struct placement place, struct ncclComm *child)
{
    const struct ncclComm *parent = request->job.comm;
    uint64_t failed_for = 0, gone_for = 0;
    while (!async_jobs_wait_for(child, LOOK_EVERY)) {
        int gone = place.takes_all && !child->joined ? team_find_gone(parent->team, &request->excluded) : -1;
        char who[RANK_TEXT_BYTES];
        team_check_child_failure(parent->team, place.salt, child->team);
        team_check_child_failure(parent->team, request->call_salt, child->team);
        if (gone >= 0 && (gone_for += LOOK_EVERY) > REPLY_TIME)
            team_fail(child->team, ncclRemoteError,
                      "%s has died or left, but the new communicator needs it. Exclude it with ncclCommShrink",
                      team_describe(parent->team, gone, who));
        if (!parent->team->failure)
            continue;
        failed_for += request->needs_all && !request->revoked ? LOOK_EVERY : 0;
        if (!(parent->holds & HOLD_OPEN))
            comm_abandon(child, "aborted");
        else if (parent->obstacles & OBSTACLE_REVOKED && !request->revoked)
            comm_abandon(child, "revoked");
        else if (failed_for >= REPLY_TIME && !child->joined)
            team_fail(child->team, parent->team->failure, "%s", team_failure_text(parent->team));
    }
}

static ncclResult_t make_child(const struct child_job *request, struct placement place, struct ncclComm **made)
{
    struct ncclComm *parent = request->job.comm, *child;
    ncclUniqueId id;
    TRY(comm_create(&request->config, place.rank, place.nranks, &child));
    comm_set_device(child, parent->device);
    team_derive_id(parent->team, place.leader, place.salt, &id);
    ncclResult_t result = init_start(child, &id);
    await_child(request, place, child);
    result = result ?: async_jobs_check(child);
    /* A leader that was short of something may have turned this rank away before it opened the meeting. */
    if (result == ncclRemoteError && !child->joined)
        team_report_child_failure(parent->team, place.salt, child->team);
    if (result)
        comm_close(child);
    else
        comm_publish(made, child);
    comm_release(child, HOLD_USER);
    return result;
}

static ncclResult_t run_placed(struct async_job *job)
{
    struct child_job *request = (struct child_job *)job;
    return make_child(request, request->place, request->handle);
}

struct split_info {
    int color, key;
};

/* A revoked team carries no exchange, so its ranks meet in a stand-in for it. */
static ncclResult_t gather_split_info(const struct child_job *request, struct split_info *infos)
{
    struct ncclComm *parent = request->job.comm, *stand_in;
    struct split_info mine = {request->color, request->key};
    if (!request->revoked)
        return bootstrap_allgather(parent->team, &mine, infos, sizeof mine);
    struct placement place = {parent->team->rank, parent->team->nranks, 0, request->place.salt, true};
    TRY(make_child(request, place, &stand_in));
    ncclResult_t result = bootstrap_allgather(stand_in->team, &mine, infos, sizeof mine);
    /* Others may have finished the exchange, and would wait for this rank in their child. */
    if (result)
        team_report_child_failure(parent->team, place.salt, stand_in->team);
    comm_destroy(stand_in);
    return result;
}

static struct placement place_by_key(const struct team *parent, const struct split_info *infos, uint64_t salt)
{
    struct split_info mine = infos[parent->rank];
    struct placement place = {.salt = hash_mix(salt, (unsigned)mine.color)};
    for (int rank = 0; rank < parent->nranks; rank++) {
        if (infos[rank].color != mine.color)
            continue;
        if (!place.nranks++ || infos[rank].key < infos[place.leader].key)
            place.leader = rank;
        place.rank += infos[rank].key < mine.key || (infos[rank].key == mine.key && rank < parent->rank);
    }
    return place;
}

static ncclResult_t run_split(struct async_job *job)
{
    struct child_job *request = (struct child_job *)job;
    struct team *parent = job->comm->team;
    struct split_info *infos = calloc(parent->nranks, sizeof *infos);
    if (!infos)
        return async_job_fail_for_memory(job);
    ncclResult_t result = gather_split_info(request, infos);
    if (!result && request->color != NCCL_SPLIT_NOCOLOR) {
        request->place = place_by_key(parent, infos, request->place.salt);
        result = run_placed(job);
    }
    free(infos);
    return result;
}

/* The others may be waiting for a meeting that this rank could not open, or could not reach. */
static void end_child(struct async_job *job, ncclResult_t result)
{
    struct child_job *request = (struct child_job *)job;
    if (result == ncclSystemError)
        team_report_child_failure(job->comm->team, request->place.salt, NULL);
}

static ncclResult_t submit(struct child_job *request, struct ncclComm *parent,
                           ncclResult_t (*run)(struct async_job *job))
{
    request->job = (struct async_job){parent, run, end_child, !parent->config.blocking};
    request->call_salt = request->place.salt;
    request->revoked = parent->obstacles & OBSTACLE_REVOKED;
    comm_publish(request->handle, NULL);
    return group_submit_job(&request->job, sizeof *request);
}

ncclResult_t comm_split(ncclComm_t parent, int color, int key, const struct config *config, ncclComm_t *child)
{
    struct child_job request = {.handle = child, .config = *config, .needs_all = true, .color = color, .key = key};
    request.place.salt = hash_mix(hash_mix(0, SALT_SPLIT), parent->lineage.splits++);
    return submit(&request, parent, run_split);
}

static struct placement place_without(const struct team *parent, const struct rank_bits *excluded)
{
    struct placement place = {.salt = hash_mix(0, SALT_SHRINK), .takes_all = true};
    for (int rank = 0; rank < parent->nranks; rank++) {
        if (rank_bits_have(excluded, rank)) {
            place.salt = hash_mix(place.salt, rank);
            continue;
        }
        if (!place.nranks++)
            place.leader = rank;
        place.rank += rank < parent->rank;
    }
    return place;
}

/* Excluded ranks do not call Shrink, so only the shrinks with the same members count alike on all of them. */
static ncclResult_t count_shrink(struct lineage *lineage, uint64_t *salt)
{
    uint64_t members = *salt;
    uint64_t unstored = lineage->unstored_shrink == members ? lineage->nunstored : 0, repeats = unstored;
    for (size_t i = 0; i < lineage->nshrinks; i++)
        repeats += lineage->shrinks[i] == members;
    *salt = hash_mix(members, repeats);
    uint64_t *shrinks = reallocarray(lineage->shrinks, lineage->nshrinks + 1, sizeof *shrinks);
    if (!shrinks) {
        lineage->unstored_shrink = members;
        lineage->nunstored = unstored + 1;
        return fail(ncclSystemError, "Out of host memory to shrink a communicator");
    }
    shrinks[lineage->nshrinks++] = members;
    lineage->shrinks = shrinks;
    return ncclSuccess;
}

ncclResult_t comm_shrink(ncclComm_t parent, const struct rank_bits *excluded, bool revoke, const struct config *config,
                         ncclComm_t *child)
{
    struct child_job request = {{parent}, child, *config, place_without(parent->team, excluded), .excluded = *excluded};
    ncclResult_t result = count_shrink(&parent->lineage, &request.place.salt);
    if (result != ncclSuccess) {
        end_child(&request.job, result);
        return result;
    }
    if (revoke)
        comm_revoke(parent);
    return submit(&request, parent, run_placed);
}

static uint64_t grow_salt(uint64_t earlier_grows)
{
    return hash_mix(hash_mix(0, SALT_GROW), earlier_grows);
}

void comm_grow_id(const struct ncclComm *parent, ncclUniqueId *id)
{
    team_derive_id(parent->team, 0, grow_salt(parent->lineage.grows), id);
}

ncclResult_t comm_grow(ncclComm_t parent, int nranks, const struct config *config, ncclComm_t *child)
{
    struct child_job request = {.handle = child, .config = *config, .needs_all = true};
    request.place = (struct placement){parent->team->rank, nranks, 0, grow_salt(parent->lineage.grows++), true};
    return submit(&request, parent, run_placed);
}
