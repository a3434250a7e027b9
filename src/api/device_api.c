/* The device API's queries, teams and requirements, on the host. */
#include "api/checks.h"
#include "mem/window.h"
#include <tutti_device.h>

const char *device_api_obstacle(const struct ncclComm *comm)
{
    const struct engine_ops *engine = comm->engine;
    return engine->dev_comm_obstacle ? engine->dev_comm_obstacle(&comm->engine_rank) : "this rank is not on a GPU";
}

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties *properties)
{
    HOLD(comm);
    REQUIRE(properties);
    TRY(comm_ready(comm, __func__));
    ncclCommProperties given = NCCL_COMM_PROPERTIES_INITIALIZER;
    TRY(versioned_read(properties, &given, "NCCL_COMM_PROPERTIES_INITIALIZER"));
    const struct team *team = comm->team;
    bool supported = !device_api_obstacle(comm);
    ncclCommProperties answer;
    memset(&answer, 0, sizeof answer);
    memcpy(&answer, &given, offsetof(ncclCommProperties, rank));
    answer.rank = team->rank;
    answer.nRanks = team->nranks;
    answer.cudaDev = answer.nvmlDev = comm->device.ordinal;
    answer.deviceApiSupport = supported;
    answer.nLsaTeams = supported ? team->nhosts : team->nranks;
    answer.hostRmaSupport = windows_mapper(team) && windows_signals(team->windows)->memory;
    if (supported) {
        answer.ginType = answer.railedGinType = NCCL_GIN_TYPE_PROXY;
        answer.ginSupport[NCCL_GIN_TYPE_PROXY] = true;
        answer.ginConnectionType = NCCL_GIN_CONNECTION_FULL;
        answer.ginMinStride = 1;
        /* Before 2.29.5 the type is the byte after this field, which has since become padding. */
        ((char *)&answer)[offsetof(ncclCommProperties, multimemSupport) + 1] = NCCL_GIN_TYPE_PROXY;
    }
    answer.commHash = team->job;
    answer.devCommRuntimeVersionSize = sizeof(ncclDevComm);
    memcpy(properties, &answer, MIN(given.size, sizeof answer));
    return ncclSuccess;
}

/* A rank's kernels map either all ranks of its host, or none but their own. */
static ncclResult_t find_teams(ncclComm_t comm, ncclTeam *world, ncclTeam *lsa, const char *function)
{
    HOLD_FOR(comm, function);
    TRY(comm_ready(comm, function));
    *world = (ncclTeam){comm->team->nranks, comm->team->rank, 1};
    *lsa = device_api_obstacle(comm) ? (ncclTeam){1, 0, 1} : (ncclTeam){comm->team->nlocal, comm->team->local_rank, 1};
    return ncclSuccess;
}

ncclTeam ncclTeamWorld(ncclComm_t comm)
{
    ncclTeam world, lsa;
    return find_teams(comm, &world, &lsa, __func__) ? (ncclTeam){0} : world;
}

ncclTeam ncclTeamLsa(ncclComm_t comm)
{
    ncclTeam world, lsa;
    return find_teams(comm, &world, &lsa, __func__) ? (ncclTeam){0} : lsa;
}

ncclTeam ncclTeamRail(ncclComm_t comm)
{
    ncclTeam world, lsa;
    if (find_teams(comm, &world, &lsa, __func__))
        return (ncclTeam){0};
    return (ncclTeam){world.nRanks / lsa.nRanks, world.rank / lsa.nRanks, lsa.nRanks};
}

int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam team, int rank)
{
    ncclTeam world, lsa;
    return find_teams(comm, &world, &lsa, __func__) ? -1 : world.rank + (rank - team.rank) * team.stride;
}

int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam team, int rank)
{
    ncclTeam world, lsa;
    return find_teams(comm, &world, &lsa, __func__) ? -1 : lsa.rank + (rank - team.rank) * team.stride;
}

/* tutti_device/functions.h describes the buffer. */
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam team, int nBarriers, ncclLsaBarrierHandle *handle,
                                             ncclDevResourceRequirements *requirement)
{
    REQUIRE(handle);
    REQUIRE(requirement);
    if (nBarriers < 0 || team.nRanks < 1)
        return fail(ncclInvalidArgument, "There cannot be %d barriers for a team of %d ranks", nBarriers, team.nRanks);
    handle->nBarriers = nBarriers;
    *requirement = (ncclDevResourceRequirements){.bufferSize = (3 + (size_t)team.nRanks) * nBarriers * sizeof(uint32_t),
                                                 .bufferAlign = sizeof(uint32_t),
                                                 .outBufferHandle = &handle->bufHandle};
    return ncclSuccess;
}

/* tutti_device/gin.h describes the signals. Before 2.29.5, the buffer has a barrier's count in each of 4 contexts. */
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam team, int nBarriers,
                                             ncclGinBarrierHandle *handle, ncclDevResourceRequirements *requirement)
{
    (void)comm;
    REQUIRE(handle);
    REQUIRE(requirement);
    int signals;
    REJECT(nBarriers < 0 || team.nRanks < 1 || __builtin_mul_overflow(nBarriers, team.nRanks, &signals),
           "there cannot be %d barriers for a team of %d ranks", nBarriers, team.nRanks);
    *requirement = (ncclDevResourceRequirements){.bufferSize = nBarriers * sizeof(uint32_t[4]),
                                                 .bufferAlign = sizeof(uint32_t),
                                                 .outBufferHandle = &handle->bufHandle,
                                                 .ginSignalCount = signals,
                                                 .outGinSignalStart = &handle->signal0};
    return ncclSuccess;
}

/* For NVIDIA's low-latency all-to-all. A slot has 16 bytes and carries 8; a block has an epoch and two sets of slots.
 */
int ncclLLA2ACalcSlots(int maxElements, int maxElementBytes)
{
    int slots;
    if (maxElements < 0 || maxElementBytes < 0 ||
        __builtin_mul_overflow(maxElements, divide_up(maxElementBytes, 8), &slots))
        return -1;
    return slots;
}

ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ncclLLA2AHandle *handle,
                                        ncclDevResourceRequirements *requirement)
{
    REQUIRE(handle);
    REQUIRE(requirement);
    size_t bytes;
    REJECT(nBlocks < 0 || nSlots < 0 || __builtin_mul_overflow(16 * (1 + 2 * (size_t)nSlots), nBlocks, &bytes),
           "there cannot be %d blocks of %d slots", nBlocks, nSlots);
    handle->nSlots = nSlots;
    *requirement =
        (ncclDevResourceRequirements){.bufferSize = bytes, .bufferAlign = 16, .outBufferHandle = &handle->bufHandle};
    return ncclSuccess;
}

/* For kernels that are built on gin_scratch.h of NCCL's source. A block has a line of state and then its buffers, and
 * an outbox has a request for each buffer between them. */
enum { SCRATCH_LINE = 128, SCRATCH_MOST_BUFFERS = 512, SCRATCH_REQUEST_BYTES = 16, SCRATCH_PHASES = 4 };

static ncclResult_t require_scratch(int nBlocks, int size_log2, size_t request_bytes, ncclDevResourceHandle *handle,
                                    ncclDevResourceRequirements *requirement)
{
    REQUIRE(requirement);
    REJECT(nBlocks < 0 || size_log2 < 0 || size_log2 > 30, "there cannot be %d blocks of 2^%d bytes", nBlocks,
           size_log2);
    size_t block_bytes = SCRATCH_LINE + request_bytes + round_up((size_t)1 << size_log2, SCRATCH_LINE);
    *requirement = (ncclDevResourceRequirements){
        .bufferSize = nBlocks * block_bytes, .bufferAlign = SCRATCH_LINE, .outBufferHandle = handle};
    return ncclSuccess;
}

ncclResult_t ncclGinOutboxCreateRequirement(int nBlocks, int size_log2, ncclGinOutboxHandle *handle,
                                            ncclDevResourceRequirements *requirement)
{
    REQUIRE(handle);
    handle->size_log2 = MAX(size_log2, __builtin_ctz(SCRATCH_LINE));
    return require_scratch(nBlocks, (int)handle->size_log2, (size_t)SCRATCH_MOST_BUFFERS * SCRATCH_REQUEST_BYTES,
                           &handle->bufHandle, requirement);
}

ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam peers, int nBlocks, int size_log2, ncclGinInboxA2AHandle *handle,
                                              ncclDevResourceRequirements *requirement)
{
    REQUIRE(handle);
    REJECT(peers.nRanks < 2, "an inbox needs a team of at least 2 ranks, not %d", peers.nRanks);
    TRY(require_scratch(nBlocks, size_log2, 0, &handle->bufHandle, requirement));
    uint32_t senders = peers.nRanks - 1;
    REJECT(__builtin_mul_overflow(SCRATCH_PHASES * (size_t)nBlocks, senders + SCRATCH_MOST_BUFFERS,
                                  &requirement->ginSignalCount),
           "there cannot be %d inboxes for a team of %d ranks", nBlocks, peers.nRanks);
    requirement->outGinSignalStart = &handle->signals;
    handle->size_log2 = size_log2;
    handle->nPeers_rcp32 = (uint32_t)((UINT64_C(1) << 32) / senders);
    return ncclSuccess;
}

/* Features of NVIDIA's switches. No argument is read, so none is declared. */
#define UNSUPPORTED(name, feature)                                             \
    ncclResult_t name(void)                                                    \
    {                                                                          \
        return fail(ncclInvalidUsage, #name ": " feature " is not supported"); \
    }
UNSUPPORTED(ncclGetCftDeviceLeInfo, "CFT")
UNSUPPORTED(ncclGetMultimemDeviceLeInfo, "CFT")
UNSUPPORTED(ncclGetPeerDeviceLeInfo, "CFT")

ncclTeam ncclTeamCft(void)
{
    return (ncclTeam){0};
}

ALIAS(ncclTeamCftMultimem, ncclTeamCft);
