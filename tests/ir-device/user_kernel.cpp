/* A user's kernel in HIP or CUDA C++ that calls every group of the device API. It is compiled and linked, not run. */
#include <nccl_device_wrapper.h>

static_assert(sizeof(ncclDevComm) == 248 && sizeof(ncclWindow_vidmem) == 96, "NCCL 2.32's sizes");
static_assert(sizeof(ncclCoopAny) == 24 && sizeof(ncclLsaBarrierSession_C) == 80, "NCCL 2.32's sizes");
static_assert(sizeof(ncclDevCommRequirements) == 120 && sizeof(ncclCommProperties) == 152, "NCCL 2.32's sizes");

enum class Order { release = __ATOMIC_RELEASE };

extern "C" __attribute__((global)) void user_kernel(ncclDevComm comm, ncclWindow_t window, int kind)
{
    ncclCoopAny coop;
    if (kind == 0)
        ncclCoopAnyInitThread(&coop);
    else if (kind == 1)
        ncclCoopAnyInitWarp(&coop);
    else if (kind == 2)
        ncclCoopAnyInitLanes(&coop, 0x55);
    else if (kind == 3)
        ncclCoopAnyInitWarpSpan(&coop, 0, 2, 0);
    else
        ncclCoopAnyInitCta(&coop);
    ncclTeam team = ncclTeamLsa(comm);
    ncclLsaBarrierSession_C session;
    ncclLsaBarrierSessionInit(&session, coop, comm, team, comm.lsaBarrier, 0);
    ncclLsaBarrierSessionSync(&session, coop, __ATOMIC_ACQ_REL);
    int *words = static_cast<int *>(ncclGetPeerPointerTeam(window, 0, team, 1));
    words[ncclCoopThreadRank(&coop)] = ncclCoopSize(&coop) + ncclCoopNumThreads(&coop);
    ncclLsaBarrierSessionArrive(&session, coop, Order::release);
    ncclLsaBarrierSessionWait(&session, coop, __ATOMIC_ACQUIRE);
    ncclCoopSync(&coop);

    ncclGin_C net;
    ncclBarrierSession_C hybrid;
    ncclGin_C_init(&net, 0, comm, 0);
    ncclGinPut(&net, team, 1, window, 0, window, 64, 64, true, 0, ncclGinSignalInc, 0, false, 0, coop, false, nullptr,
               0, 0);
    ncclGinWaitSignal(&net, coop, 0, 1, 64, __ATOMIC_ACQUIRE);
    ncclBarrierSessionInit(&hybrid, coop, team, ncclTeamRail(comm), net, comm.hybridLsaBarrier,
                           comm.hybridRailGinBarrier, 0);
    ncclBarrierSessionSync(&hybrid, coop, __ATOMIC_ACQ_REL);
}

/* The host's call of the same name. */
int ranks_of(ncclComm_t comm)
{
    return ncclTeamLsa(comm).nRanks;
}
