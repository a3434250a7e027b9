#include "core/state.h"
#include "diag/diagnose.h"

ncclResult_t comm_state(struct ncclComm *comm)
{
    unsigned obstacles = comm->obstacles;
    /* A failure that the application has answered by revoking is no longer news. */
    if (obstacles & OBSTACLE_REVOKED)
        return obstacles & OBSTACLE_JOBS ? ncclInProgress : async_jobs_check(comm);
    if (obstacles & OBSTACLE_JOBS && !comm->config.blocking)
        return ncclInProgress;
    if (obstacles & OBSTACLE_UNBUILT)
        return async_jobs_check(comm) ?: team_check(comm->team) ?: ncclInProgress;
    return comm_check(comm) ?: async_jobs_check(comm);
}

ncclResult_t comm_run_finalize(struct async_job *job)
{
    struct ncclComm *comm = job->comm;
    comm->obstacles |= OBSTACLE_FINALIZED;
    TRY(comm->engine->drain(&comm->engine_rank));
    if (comm->engine->poll)
        comm->engine->poll(&comm->engine_rank);
    return diagnose_last_audit(comm->team) ?: team_check(comm->team);
}

void comm_start_revoke(struct async_job *job)
{
    comm_revoke(job->comm);
}

/* The calls end with the error that revoking gave them, which is no failure of the revoking. */
ncclResult_t comm_run_revoke(struct async_job *job)
{
    job->comm->engine->drain(&job->comm->engine_rank);
    return ncclSuccess;
}

ncclResult_t comm_run_suspend(struct async_job *job)
{
    struct ncclComm *comm = job->comm;
    TRY(comm->engine->drain(&comm->engine_rank));
    if (comm->engine->suspend)
        TRY(comm->engine->suspend(&comm->engine_rank));
    comm->obstacles |= OBSTACLE_SUSPENDED;
    return ncclSuccess;
}

ncclResult_t comm_destroy(struct ncclComm *comm)
{
    HOLD_FOR(comm, "ncclCommDestroy");
    /* The handle stays open meanwhile, so that Abort can end these waits. */
    if (!group_depth()) {
        async_jobs_wait(comm);
        comm->engine->drain(&comm->engine_rank);
    }
    ncclResult_t result = comm->obstacles & OBSTACLE_UNBUILT ? ncclSuccess : diagnose_last_audit(comm->team);
    if (comm_close(comm))
        group_keep_closed(comm);
    return result;
}

/* For a closed handle that the caller holds. With no other hold, no call or job is under way, and none can start. */
static bool has_nothing_pending(const struct ncclComm *comm)
{
    if (comm->holds != HOLD_USER || comm->obstacles & OBSTACLE_UNBUILT || comm->team->failure ||
        !comm->engine->is_idle(&comm->engine_rank))
        return false;
    team_tick(comm->team);
    return comm->team->recorder->completed == comm->team->recorder->issued;
}

ncclResult_t comm_abort(struct ncclComm *comm)
{
    HOLD_FOR(comm, "ncclCommAbort");
    bool closed = comm_close(comm);
    /* Frameworks abort as an ordinary way to end, while peers are still finishing calls that this rank has done. */
    if (!closed || !has_nothing_pending(comm))
        comm_abandon(comm, "aborted");
    async_jobs_wait(comm);
    /* Another thread may be the one to free it, but no queued call may touch its buffers once this returns. */
    if (!(comm->obstacles & OBSTACLE_UNBUILT) && comm->engine->abort)
        comm->engine->abort(&comm->engine_rank);
    if (closed)
        group_keep_closed(comm);
    return ncclSuccess;
}
