/* The calls that ask about a communicator, pause it or end it. */
#include "core/state.h"
#include "api/checks.h"
#include "diag/monitor.h"
#include <tutti.h>

#define QUERY(name, type, answer, value)                       \
    ncclResult_t name(ncclComm_t comm, typeof(type) *(answer)) \
    {                                                          \
        HOLD(comm);                                            \
        REQUIRE(answer);                                       \
        *(answer) = (type)(value);                             \
        return ncclSuccess;                                    \
    }

QUERY(ncclCommGetAsyncError, ncclResult_t, state, comm_state(comm))
QUERY(ncclCommCount, int, nranks, comm->team->nranks)
QUERY(ncclCommUserRank, int, rank, comm->team->rank)
QUERY(ncclCommCuDevice, int, device, comm->device.kind == DEVICE_HOST ? -1 : comm->device.ordinal)
QUERY(tuttiCommDeviceKind, tuttiDeviceKind_t, kind, comm->device.kind)

ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count)
{
    HOLD(comm);
    REQUIRE(count);
    *count = comm->joined ? team_list_failed(comm->team, ranks) : 0;
    return ncclSuccess;
}

ncclResult_t tuttiCommSetLabels(ncclComm_t comm, const char *name, const int global_ranks[])
{
    HOLD(comm);
    TRY(comm_pass_obstacles(comm, 0, __func__));
    team_label(comm->team, name, global_ranks);
    monitor_relabel(comm->team);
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

static ncclResult_t submit(struct ncclComm *comm, ncclResult_t (*run)(struct async_job *job))
{
    struct async_job job = {comm, run, .background = !comm->config.blocking};
    return group_note(group_submit_job(&job, sizeof job));
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    REJECT(comm->obstacles & OBSTACLE_REVOKED, "the communicator has been revoked. Destroy it");
    TRY(comm_pass_obstacles(comm, OBSTACLE_SUSPENDED, __func__));
    return submit(comm, comm_run_finalize);
}

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags)
{
    if (!comm)
        return ncclSuccess;
    HOLD(comm);
    REJECT(flags != NCCL_REVOKE_DEFAULT, "%#x is not a flag", flags);
    REJECT(comm->obstacles & (OBSTACLE_REVOKED | OBSTACLE_FINALIZED),
           "the communicator is already revoked or finalized");
    struct async_job job = {comm, comm_run_revoke, .background = !comm->config.blocking, comm_start_revoke};
    return group_note(group_submit_job(&job, sizeof job));
}

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags)
{
    HOLD(comm);
    REJECT(flags & ~NCCL_SUSPEND_MEM, "%#x is not a flag", flags);
    TRY(comm_ready(comm, __func__));
    return flags ? submit(comm, comm_run_suspend) : ncclSuccess;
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
    size_t total = 0, suspendable = 0;
    if (comm->engine->memory_stats)
        comm->engine->memory_stats(&comm->engine_rank, &total, &suspendable);
    const uint64_t stats[] = {[ncclStatGpuMemSuspend] = suspendable,
                              [ncclStatGpuMemSuspended] = (comm->obstacles & OBSTACLE_SUSPENDED) != 0,
                              [ncclStatGpuMemPersist] = total - suspendable,
                              [ncclStatGpuMemTotal] = total};
    REJECT((unsigned)stat >= COUNT_OF(stats), "%d is not a statistic", (int)stat);
    *value = stats[stat];
    return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return !comm || comm_is_inherited(comm) ? ncclSuccess : comm_destroy(comm);
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
    return !comm || comm_is_inherited(comm) ? ncclSuccess : comm_abort(comm);
}
