/* The host side of the device API, as on a machine with no support for it. */
#include "api/communicator.h"

struct ncclTeam {
    int nRanks, rank, stride;
};

/* No argument is read, so none is declared. */
#define UNSUPPORTED(name)                                                         \
    ncclResult_t name(void)                                                       \
    {                                                                             \
        return fail(ncclInvalidUsage, #name ": the device API is not supported"); \
    }
#define NO_TEAM(name)                \
    struct ncclTeam name(void)       \
    {                                \
        return (struct ncclTeam){0}; \
    }
#define NO_NUMBER(name) \
    int name(void)      \
    {                   \
        return -1;      \
    }

UNSUPPORTED(ncclCommQueryProperties)
UNSUPPORTED(ncclDevCommCreate)
UNSUPPORTED(ncclDevCommDestroy)
UNSUPPORTED(ncclGetCftDeviceLeInfo)
UNSUPPORTED(ncclGetMultimemDeviceLeInfo)
UNSUPPORTED(ncclGetPeerDeviceLeInfo)
UNSUPPORTED(ncclGinBarrierCreateRequirement)
UNSUPPORTED(ncclGinInboxA2ACreateRequirement)
UNSUPPORTED(ncclGinOutboxCreateRequirement)
UNSUPPORTED(ncclLLA2ACreateRequirement)
UNSUPPORTED(ncclLsaBarrierCreateRequirement)
NO_TEAM(ncclTeamCft)
NO_TEAM(ncclTeamCftMultimem)
NO_TEAM(ncclTeamLsa)
NO_TEAM(ncclTeamRail)
NO_TEAM(ncclTeamWorld)
NO_NUMBER(ncclTeamRankToLsa)
NO_NUMBER(ncclTeamRankToWorld)
NO_NUMBER(ncclLLA2ACalcSlots)
