/* Asks a communicator how it is, and pauses or retires it. */
#include "core/async_job.h"
#include "core/group.h"
#include "diag/diagnose.h"
#include <stdlib.h>
#include <tutti.h>

static ncclResult_t current_state(struct ncclComm *comm)
{
    unsigned obstacles = comm->obstacles;
    /* A failure that the application has answered by revoking is no longer news. */
    if (obstacles & OBSTACLE_REVOKED)
        return obstacles & OBSTACLE_JOBS ? ncclInProgress : jobs_check(comm);
    if (obstacles & OBSTACLE_JOBS && !comm->config.blocking)
        return ncclInProgress;
    if (obstacles & OBSTACLE_UNBUILT)
        return jobs_check(comm) ?: team_check(comm->team) ?: ncclInProgress;
    if (comm->gpu)
        gpu_poll(comm->gpu);
    return comm->team->failure ? team_check(comm->team) : jobs_check(comm);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
    HOLD(comm);
    REQUIRE(state);
    *state = current_state(comm);
    return ncclSuccess;
}

const char *ncclGetLastError(ncclComm_t comm)
{
    if (comm && comm_try_hold(comm, HOLD_USER)) {
        if (!(comm->obstacles & OBSTACLE_REVOKED))
            team_check(comm->team);
        comm_release(comm, HOLD_USER);
    }
    return error_text();
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *nranks)
{
    HOLD(comm);
    REQUIRE(nranks);
    *nranks = comm->team->nranks;
    return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank)
{
    HOLD(comm);
    REQUIRE(rank);
    *rank = comm->team->rank;
    return ncclSuccess;
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device)
{
    HOLD(comm);
    REQUIRE(device);
    *device = comm->device.kind == DEVICE_HOST ? -1 : comm->device.ordinal;
    return ncclSuccess;
}

ncclResult_t tuttiCommDeviceKind(ncclComm_t comm, tuttiDeviceKind_t *kind)
{
    HOLD(comm);
    REQUIRE(kind);
    *kind = (tuttiDeviceKind_t)comm->device.kind;
    return ncclSuccess;
}

static ncclResult_t submit(struct ncclComm *comm, ncclResult_t (*run)(struct job *job))
{
    struct job job = {comm, run, .background = !comm->config.blocking};
    return group_note(job_submit(&job, sizeof job));
}

static ncclResult_t run_finalize(struct job *job)
{
    job->comm->obstacles |= OBSTACLE_FINALIZED;
    TRY(comm_drain(job->comm));
    if (job->comm->gpu)
        gpu_poll(job->comm->gpu);
    return diagnose_last_audit(job->comm->team) ?: team_check(job->comm->team);
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    if (comm->obstacles & OBSTACLE_REVOKED)
        return fail(ncclInvalidArgument, "%s: the communicator has been revoked. Destroy it", __func__);
    TRY(comm_pass_obstacles(comm, OBSTACLE_SUSPENDED, __func__));
    return submit(comm, run_finalize);
}

/* The calls end with the error that revoking gave them, which is no failure of the revoking. */
static ncclResult_t run_revoke(struct job *job)
{
    comm_drain(job->comm);
    return ncclSuccess;
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    if (flags != NCCL_REVOKE_DEFAULT)
        return fail(ncclInvalidArgument, "%s: %#x is not a flag", __func__, flags);
    if (comm->obstacles & (OBSTACLE_REVOKED | OBSTACLE_FINALIZED))
        return fail(ncclInvalidArgument, "%s: the communicator is already revoked or finalized", __func__);
    comm_revoke(comm);
    return submit(comm, run_revoke);
}

static ncclResult_t run_suspend(struct job *job)
{
    struct ncclComm *comm = job->comm;
    TRY(comm_drain(comm));
    if (comm->gpu)
        TRY(gpu_suspend(comm->gpu));
    comm->obstacles |= OBSTACLE_SUSPENDED;
    return ncclSuccess;
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    HOLD(comm);
    if (flags & ~NCCL_SUSPEND_MEM)
        return fail(ncclInvalidArgument, "%s: %#x is not a flag", __func__, flags);
    TRY(comm_ready(comm, __func__));
    return flags ? submit(comm, run_suspend) : ncclSuccess;
}

/* Staging grows again on demand. */
ncclResult_t ncclCommResume(ncclComm_t comm)
{
    HOLD(comm);
    TRY(comm_pass_obstacles(comm, OBSTACLE_SUSPENDED, __func__));
    if (!(atomic_fetch_and(&comm->obstacles, ~(unsigned)OBSTACLE_SUSPENDED) & OBSTACLE_SUSPENDED))
        return fail(ncclInvalidUsage, "%s: the communicator is not suspended", __func__);
    return ncclSuccess;
}

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value)
{
    HOLD(comm);
    REQUIRE(value);
    TRY(comm_pass_obstacles(comm, ~(unsigned)OBSTACLE_UNBUILT, __func__));
    uint64_t total = comm->gpu ? gpu_memory_bytes(comm->gpu) : 0;
    uint64_t suspendable = comm->gpu ? gpu_suspendable_bytes(comm->gpu) : 0;
    const uint64_t stats[] = {[ncclStatGpuMemSuspend] = suspendable,
                              [ncclStatGpuMemSuspended] = (comm->obstacles & OBSTACLE_SUSPENDED) != 0,
                              [ncclStatGpuMemPersist] = total - suspendable,
                              [ncclStatGpuMemTotal] = total};
    if ((unsigned)stat >= COUNT_OF(stats))
        return fail(ncclInvalidArgument, "%s: %d is not a statistic", __func__, (int)stat);
    *value = stats[stat];
    return ncclSuccess;
}
