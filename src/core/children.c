#include "base/timing.h"
#include "bootstrap/membership.h"
#include "core/init.h"
#include "core/state.h"

#define LOOK_EVERY (10 * MILLISECOND)

struct child_job {
    struct async_job job; /* on the parent */
    ncclComm_t *handle;
    struct config config;
    struct placement place; /* its ranks are the job's to free */
    int kind;               /* a SALT_* */
    uint64_t call_salt;     /* the placement's, until a split has learnt the colours */
    bool revoked;           /* the parent was when the job started, or is to be then */
    bool started, lacks_memory;
    int color, key;
    uint64_t gone_for, failed_for;
};

/* Until the child's ranks have met, only the parent can say that the wait is in vain. Ranks that have their child may
 * abort the parent, so its failure ends the wait only after REPLY_TIME. */
static void watch_parent(void *context, struct ncclComm *child)
{
    struct child_job *request = context;
    const struct ncclComm *parent = request->job.comm;
    int gone = child->joined ? -1 : team_find_gone(parent->team, request->place.ranks, request->place.nranks);
    char who[RANK_TEXT_BYTES];
    team_check_child_failure(parent->team, request->place.salt, child->team);
    team_check_child_failure(parent->team, request->call_salt, child->team);
    if (gone >= 0 && (request->gone_for += LOOK_EVERY) > REPLY_TIME)
        team_fail(child->team, ncclRemoteError,
                  "%s has died or left, but the new communicator needs it. Exclude it with ncclCommShrink, or call "
                  "tuttiCommRecover%s",
                  team_describe(parent->team, gone, who), team_cause_of_leaving(parent->team, gone));
    if (!parent->team->failure)
        return;
    int away =
        child->joined ? -1 : membership_find_recovering(parent->team, request->place.ranks, request->place.nranks);
    if (away >= 0)
        team_fail(child->team, ncclRemoteError, "%s has called tuttiCommRecover instead, so this rank must too: %s",
                  team_describe(parent->team, away, who), team_failure_text(parent->team));
    request->failed_for += request->kind != SALT_SHRINK && !request->revoked ? LOOK_EVERY : 0;
    if (!(parent->holds & HOLD_OPEN))
        comm_abandon(child, "aborted");
    else if (parent->obstacles & OBSTACLE_REVOKED && !request->revoked)
        comm_abandon(child, "revoked");
    else if (request->failed_for >= REPLY_TIME && !child->joined)
        team_fail(child->team, parent->team->failure, "%s", team_failure_text(parent->team));
}

static ncclResult_t number_as_parent(struct team *child, struct placement place)
{
    if (!place.ranks)
        return ncclSuccess;
    child->parent_ranks = TRY_ALLOC(malloc(place.nranks * sizeof(int)), "a list of %d ranks", place.nranks);
    memcpy(child->parent_ranks, place.ranks, place.nranks * sizeof(int));
    return ncclSuccess;
}

ncclResult_t child_build(ncclComm_t parent, const struct config *config, struct placement place,
                         void (*watch)(void *context, ncclComm_t child), void *context, ncclComm_t *made)
{
    int rank = place.ranks ? 0 : parent->team->rank;
    while (place.ranks && place.ranks[rank] != parent->team->rank)
        rank++;
    struct ncclComm *child;
    ncclUniqueId id;
    TRY(comm_create(config, rank, place.nranks, &child));
    comm_set_device(child, parent->device);
    team_derive_id(parent->team, place.ranks ? place.ranks[0] : 0, place.salt, &id);
    ncclResult_t result = number_as_parent(child->team, place) ?: init_start(child, &id);
    while (!async_jobs_wait_for(child, LOOK_EVERY))
        watch(context, child);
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

static ncclResult_t make_child(struct child_job *request, struct ncclComm **made)
{
    if (request->lacks_memory)
        return fail(ncclSystemError, "Out of host memory to shrink a communicator");
    request->gone_for = request->failed_for = 0;
    return child_build(request->job.comm, &request->config, request->place, watch_parent, request, made);
}

static ncclResult_t run_placed(struct async_job *job)
{
    struct child_job *request = (struct child_job *)job;
    return make_child(request, request->handle);
}

struct split_info {
    int color, key;
};

/* A revoked team carries no exchange, so its ranks meet in a stand-in for it. */
static ncclResult_t gather_split_info(struct child_job *request, struct split_info *infos)
{
    struct ncclComm *parent = request->job.comm, *stand_in;
    struct split_info mine = {request->color, request->key};
    if (!request->revoked)
        return bootstrap_allgather(parent->team, &mine, infos, sizeof mine);
    TRY(make_child(request, &stand_in));
    ncclResult_t result = bootstrap_allgather(stand_in->team, &mine, infos, sizeof mine);
    /* Others may have finished the exchange, and would wait for this rank in their child. */
    if (result)
        team_report_child_failure(parent->team, request->place.salt, stand_in->team);
    comm_destroy(stand_in);
    return result;
}

static int compare_keys(const void *left, const void *right, void *infos)
{
    int a = *(const int *)left, b = *(const int *)right;
    return compare_integers(((struct split_info *)infos)[a].key, ((struct split_info *)infos)[b].key) ?: a - b;
}

static struct placement place_by_key(const struct team *parent, struct split_info *infos, uint64_t salt, int *ranks)
{
    int color = infos[parent->rank].color;
    struct placement place = {hash_mix(salt, (unsigned)color), 0, ranks};
    for (int rank = 0; rank < parent->nranks; rank++)
        if (infos[rank].color == color)
            ranks[place.nranks++] = rank;
    qsort_r(ranks, place.nranks, sizeof *ranks, compare_keys, infos);
    return place;
}

static ncclResult_t run_split(struct async_job *job)
{
    struct child_job *request = (struct child_job *)job;
    struct team *parent = job->comm->team;
    struct split_info *infos = calloc(parent->nranks, sizeof *infos);
    int *ranks = calloc(parent->nranks, sizeof *ranks);
    ncclResult_t result = infos && ranks ? gather_split_info(request, infos) : async_job_fail_for_memory(job);
    if (!result && infos && ranks && request->color != NCCL_SPLIT_NOCOLOR) {
        request->place = place_by_key(parent, infos, request->place.salt, ranks);
        result = run_placed(job);
    } else {
        free(ranks);
    }
    free(infos);
    return result;
}

/* Excluded ranks do not call Shrink, so only the shrinks with the same members count alike on all of them. */
static bool count_shrink(struct lineage *lineage, uint64_t *salt)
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
        return false;
    }
    shrinks[lineage->nshrinks++] = members;
    lineage->shrinks = shrinks;
    return true;
}

static uint64_t nth_salt(int kind, uint64_t earlier)
{
    return hash_mix(hash_mix(0, kind), earlier);
}

/* A call counts only once it starts, so a group that is dropped leaves the next child's id as it was. */
static void start_child(struct async_job *job)
{
    struct child_job *request = (struct child_job *)job;
    struct lineage *lineage = &job->comm->lineage;
    if (request->kind == SALT_SHRINK)
        request->lacks_memory = !count_shrink(lineage, &request->place.salt) || !request->place.ranks;
    else
        request->place.salt =
            nth_salt(request->kind, request->kind == SALT_SPLIT ? lineage->splits++ : lineage->grows++);
    request->call_salt = request->place.salt;
    if (request->revoked && !request->lacks_memory)
        comm_revoke(job->comm);
    request->revoked = job->comm->obstacles & OBSTACLE_REVOKED;
    request->started = true;
}

/* The others may be waiting for a meeting that this rank could not open, or could not reach. They count the call. */
static void end_child(struct async_job *job, ncclResult_t result)
{
    struct child_job *request = (struct child_job *)job;
    if (result == ncclSystemError && !request->started)
        start_child(job);
    if (result == ncclSystemError)
        team_report_child_failure(job->comm->team, request->place.salt, NULL);
    free(request->place.ranks);
}

static ncclResult_t submit(struct child_job *request, struct ncclComm *parent,
                           ncclResult_t (*run)(struct async_job *job))
{
    request->job = (struct async_job){parent, run, end_child, !parent->config.blocking, start_child};
    comm_publish(request->handle, NULL);
    return group_submit_job(&request->job, sizeof *request);
}

ncclResult_t comm_split(ncclComm_t parent, int color, int key, const struct config *config, ncclComm_t *child)
{
    struct child_job request = {
        .handle = child, *config, {.nranks = parent->team->nranks}, SALT_SPLIT, .color = color, .key = key};
    return submit(&request, parent, run_split);
}

/* A rank with no memory must still find the salt. */
static struct placement place_without(int nranks, const int *excluded, int nexcluded)
{
    struct placement place = {hash_mix(0, SALT_SHRINK), 0, malloc(nranks * sizeof(int))};
    for (int rank = 0; rank < nranks; rank++) {
        int i = 0;
        while (i < nexcluded && excluded[i] != rank)
            i++;
        if (i < nexcluded)
            place.salt = hash_mix(place.salt, rank);
        else if (place.ranks)
            place.ranks[place.nranks++] = rank;
    }
    return place;
}

ncclResult_t comm_shrink(ncclComm_t parent, const int *excluded, int nexcluded, bool revoke,
                         const struct config *config, ncclComm_t *child)
{
    struct child_job request = {.handle = child,
                                *config,
                                place_without(parent->team->nranks, excluded, nexcluded),
                                SALT_SHRINK,
                                .revoked = revoke};
    return submit(&request, parent, run_placed);
}

void comm_grow_id(const struct ncclComm *parent, ncclUniqueId *id)
{
    team_derive_id(parent->team, 0, nth_salt(SALT_GROW, parent->lineage.grows), id);
}

ncclResult_t comm_grow(ncclComm_t parent, int nranks, const struct config *config, ncclComm_t *child)
{
    struct child_job request = {.handle = child, *config, {.nranks = nranks}, SALT_GROW};
    return submit(&request, parent, run_placed);
}
