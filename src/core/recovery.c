#include "core/recovery.h"
#include "bootstrap/membership.h"

struct recovery_job {
    struct async_job job; /* on the parent */
    ncclComm_t *handle;
    int *old_ranks;
    struct config config;
    bool started;
};

static void watch_candidate(void *context, struct ncclComm *child)
{
    const struct ncclComm *parent = context;
    if (!(parent->holds & HOLD_OPEN) || membership_has_moved(parent->team))
        comm_abandon(child, "aborted");
}

/* A rank that decided on it, and was then left out, must not take this one for ended and go on alone. */
static void drop_candidate(struct ncclComm **child)
{
    if (!*child)
        return;
    membership_withdraw((*child)->team);
    (*child)->holds += HOLD_USER;
    comm_abandon(*child, "aborted");
    comm_close(*child);
    comm_release(*child, HOLD_USER);
    *child = NULL;
}

static ncclResult_t try_candidate(struct recovery_job *request, const struct membership *membership,
                                  struct ncclComm **child)
{
    struct ncclComm *parent = request->job.comm;
    struct placement place = {hash_mix(hash_mix(0, SALT_RECOVER), membership->salt), membership->nranks,
                              membership->ranks};
    ncclResult_t result = child_build(parent, &request->config, place, watch_candidate, parent, child);
    /* After a failure of its own, this rank gives up, and the others go on without it. */
    if (result && result != ncclRemoteError && result != ncclTimeout)
        return result;
    return membership_report(parent->team, !result) ? ncclSuccess : result;
}

static ncclResult_t agree(struct recovery_job *request, struct membership *membership, struct ncclComm **child)
{
    struct ncclComm *parent = request->job.comm;
    for (enum agreement_step step = AGREEMENT_WAIT; step != AGREEMENT_DONE;) {
        if (!(parent->holds & HOLD_OPEN))
            return fail(ncclRemoteError, "This rank has aborted the communicator");
        TRY(membership_advance(parent->team, membership, &step));
        if (step == AGREEMENT_BUILD) {
            drop_candidate(child);
            TRY(try_candidate(request, membership, child));
        }
    }
    return *child ? ncclSuccess
                  : fail(ncclInvalidUsage, "tuttiCommRecover: this communicator has been recovered already. If the new "
                                           "one has failed, recover that");
}

static ncclResult_t run_recovery(struct async_job *job)
{
    struct recovery_job *request = (struct recovery_job *)job;
    struct membership membership = {.ranks = calloc(job->comm->team->nranks, sizeof(int))};
    struct ncclComm *child = NULL;
    if (!membership.ranks)
        return async_job_fail_for_memory(job);
    ncclResult_t result = agree(request, &membership, &child);
    if (result)
        drop_candidate(&child);
    else if (request->old_ranks)
        memcpy(request->old_ranks, membership.ranks, membership.nranks * sizeof(int));
    comm_publish(request->handle, child);
    free(membership.ranks);
    return result;
}

/* Ranks that have not noticed a fault must leave their calls, and come too. */
static void start_recovery(struct async_job *job)
{
    ((struct recovery_job *)job)->started = true;
    comm_revoke(job->comm);
}

/* A rank that has aborted counts as ended. */
static void end_recovery(struct async_job *job, ncclResult_t result)
{
    if (result && job->comm->holds & HOLD_OPEN && (((struct recovery_job *)job)->started || result == ncclSystemError))
        membership_withdraw(job->comm->team);
}

ncclResult_t comm_recover(ncclComm_t parent, const struct config *config, ncclComm_t *child, int *old_ranks)
{
    struct recovery_job request = {
        {parent, run_recovery, end_recovery, !parent->config.blocking, start_recovery}, child, old_ranks, *config};
    comm_publish(child, NULL);
    return group_submit_job(&request.job, sizeof request);
}
