/* The device API's types, and its calls for the host. The layouts are those of NCCL 2.32, so the same library serves
 * kernels that were compiled against NVIDIA's nccl_device.h. nccl_device_wrapper.h has the calls for kernels. */
#ifndef TUTTI_DEVICE_H_
#define TUTTI_DEVICE_H_

/* Device code in plain C. It sees the kernels' forms of the names that both sides have. */
#if !defined(__cplusplus) && (defined(__NVPTX__) || defined(__AMDGCN__) || defined(TUTTI_DEVICE_PRIMITIVES))
#define TUTTI_DEVICE_IN_C
#ifndef TUTTI_NO_GPU_HEADERS
#define TUTTI_NO_GPU_HEADERS
#endif
#endif

#include "nccl.h"
#include <stdbool.h>

/* nRanks ranks, `stride` apart. This one is number `rank` among them. */
typedef struct ncclTeam {
    int nRanks, rank, stride;
} ncclTeam, ncclTeam_t;

/* What a ncclWindow_t points to, in memory that kernels read. The LSA ("load/store accessible") team is a host's ranks.
 * Rank r of that team has its buffer at lsaFlatBase + r * stride4G * 4 GiB. */
typedef struct ncclWindow_vidmem {
    void *winHost;
    char *lsaFlatBase;
    int lsaRank, worldRank;
    uint32_t stride4G, mcOffset4K, ginOffset4K, winFlags;
    uint64_t ginWins[4];
    void *ginMultiSegmentWins;
    int numSegments;
    uint32_t reserved[3];
} ncclWindow_vidmem, ncclWindow_vidmem_t;

/* A communicator's windows, for NVIDIA's ncclFindWindow. An unused entry is zeros. */
struct ncclDevCommWindowTable {
    struct {
        uintptr_t base, size;
        ncclWindow_t window;
    } entries[32];
    struct ncclDevCommWindowTable *next;
};

/* A place in a device communicator's own window, in units of 128 bytes. */
typedef uint32_t ncclDevResourceHandle, ncclDevResourceHandle_t;

typedef struct ncclLsaBarrierHandle {
    ncclDevResourceHandle bufHandle;
    int nBarriers;
} ncclLsaBarrierHandle, ncclLsaBarrierHandle_t;

typedef uint32_t ncclGinSignal_t, ncclGinCounter_t;

typedef struct ncclGinBarrierHandle {
    ncclGinSignal_t signal0;
    ncclDevResourceHandle bufHandle; /* for NVIDIA's older headers */
} ncclGinBarrierHandle, ncclGinBarrierHandle_t;

/* Tutti connects every two ranks, whichever kind of connection is asked for. */
enum {
    NCCL_GIN_CONNECTION_NONE,
    NCCL_GIN_CONNECTION_FULL,
    NCCL_GIN_CONNECTION_RAIL,
    NCCL_GIN_CONNECTION_CUSTOM_STRIDE
};
enum { NCCL_GIN_TYPE_NONE, NCCL_GIN_TYPE_PROXY = 2 };

typedef struct ncclLLA2AHandle {
    ncclDevResourceHandle bufHandle;
    uint32_t nSlots;
} ncclLLA2AHandle, ncclLLA2AHandle_t;

typedef struct ncclGinOutboxHandle {
    ncclDevResourceHandle bufHandle;
    uint32_t size_log2;
} ncclGinOutboxHandle;

typedef struct ncclGinInboxA2AHandle {
    ncclDevResourceHandle bufHandle;
    ncclGinSignal_t signals;
    uint32_t size_log2, nPeers_rcp32;
} ncclGinInboxA2AHandle;

typedef struct ncclMultimemHandle {
    void *mcBasePtr;
} ncclMultimemHandle, ncclMultimemHandle_t;

/* A kernel takes this by value. */
typedef struct ncclDevComm {
    unsigned magic, version;
    int rank, nRanks;
    uint32_t nRanks_rcp32;
    int lsaRank, lsaSize;
    uint32_t lsaSize_rcp32;
    struct ncclDevCommWindowTable *windowTable;
    ncclWindow_t resourceWindow;
    struct {
        char *lsaFlatBase;
        uint32_t stride4G, mcOffset4K;
    } resourceWindow_inlined;
    ncclGinBarrierHandle hybridDenseGinBarrier;
    ncclMultimemHandle lsaMultimem;
    ncclLsaBarrierHandle lsaBarrier;
    ncclGinBarrierHandle railGinBarrier;
    uint8_t ginConnectionCount, backendIndex, ginNetDeviceTypes[4];
    void *ginHandles[4];
    int ginSignalCount, ginCounterCount;
    uint64_t *ginSignalShadows;
    uint32_t ginContextCount;
    int ginConnectionStride, ginContextStride;
    bool ginStrongLegacySignals;
    uint32_t *abortFlag; /* not 0 once the communicator has failed or been aborted */
    ncclLsaBarrierHandle hybridLsaBarrier;
    ncclGinBarrierHandle hybridRailGinBarrier, worldGinBarrier;
    uint64_t reserved[6];
} ncclDevComm, ncclDevComm_t;

/* A zeroed buffer that every rank gets, and that its LSA team can reach. */
typedef struct ncclDevResourceRequirements {
    struct ncclDevResourceRequirements *next;
    size_t bufferSize, bufferAlign;
    ncclDevResourceHandle *outBufferHandle;
    int ginSignalCount, ginCounterCount;
    uint32_t *outGinSignalStart, *outGinCounterStart;
} ncclDevResourceRequirements, ncclDevResourceRequirements_t;

typedef struct ncclTeamRequirements {
    struct ncclTeamRequirements *next;
    ncclTeam team;
    bool multimem;
    ncclMultimemHandle *outMultimemHandle;
} ncclTeamRequirements, ncclTeamRequirements_t;

/* Asking for multimem or CFT is an error. GIN's signals, counters and barriers need a ginConnectionType. */
typedef struct ncclDevCommRequirements {
    size_t size;
    unsigned magic, version;
    ncclDevResourceRequirements *resourceRequirementsList;
    ncclTeamRequirements *teamRequirementsList;
    bool lsaMultimem;
    int barrierCount;    /* for the hybrid barriers */
    int lsaBarrierCount; /* for lsaBarrier */
    int railGinBarrierCount;
    int lsaLLA2ABlockCount, lsaLLA2ASlotCount;
    bool ginForceEnable;
    int ginContextCount; /* 0 means 4 */
    int ginSignalCount, ginCounterCount, ginConnectionType;
    bool ginExclusiveContexts;
    int ginQueueDepth, ginTrafficClass, worldGinBarrierCount;
    bool ginStrongSignalsRequired, ginVaSignalsRequired;
    int ginCustomStride, ginType;
    bool useRuntimeVersion;
    int cftCaps, cftBarrierCount;
} ncclDevCommRequirements, ncclDevCommRequirements_t;

typedef struct ncclCommProperties {
    size_t size;
    unsigned magic, version;
    int rank, nRanks, cudaDev, nvmlDev;
    bool deviceApiSupport, multimemSupport;
    int ginType, nLsaTeams;
    bool hostRmaSupport;
    int railedGinType;
    uint64_t commHash;
    int ginMinStride, ginConnectionType;
    bool ginSupport[64];
    size_t devCommRuntimeVersionSize;
    bool cftSupport, cftMulticastSupport, cftCountedSupport;
} ncclCommProperties, ncclCommProperties_t;

#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER {sizeof(ncclDevCommRequirements), NCCL_API_MAGIC, NCCL_VERSION_CODE}
#define NCCL_COMM_PROPERTIES_INITIALIZER {sizeof(ncclCommProperties), NCCL_API_MAGIC, NCCL_VERSION_CODE}

#ifndef TUTTI_DEVICE_IN_C
#ifdef __cplusplus
extern "C" {
#endif

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties *properties);

/* Collective, with equal requirements on all ranks. In a group, `devComm` is filled at the group's end. */
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements *requirements, ncclDevComm *devComm);
/* This rank's kernels that use it must have ended. */
ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm *devComm);

/* On an error, a team has no ranks and a rank is -1. */
ncclTeam ncclTeamWorld(ncclComm_t comm);
ncclTeam ncclTeamLsa(ncclComm_t comm);
ncclTeam ncclTeamRail(ncclComm_t comm);
int ncclTeamRankToWorld(ncclComm_t comm, ncclTeam team, int rank);
int ncclTeamRankToLsa(ncclComm_t comm, ncclTeam team, int rank);

/* Where a kernel of this rank finds a peer's buffer. NULL for a peer outside the LSA team. */
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int lsaRank, void **pointer);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **pointer);

/* Each fills a requirement for ncclDevCommCreate, which then completes the handle. */
ncclResult_t ncclLsaBarrierCreateRequirement(ncclTeam team, int nBarriers, ncclLsaBarrierHandle *handle,
                                             ncclDevResourceRequirements *requirement);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t comm, ncclTeam team, int nBarriers,
                                             ncclGinBarrierHandle *handle, ncclDevResourceRequirements *requirement);
ncclResult_t ncclLLA2ACreateRequirement(int nBlocks, int nSlots, ncclLLA2AHandle *handle,
                                        ncclDevResourceRequirements *requirement);
ncclResult_t ncclGinOutboxCreateRequirement(int nBlocks, int size_log2, ncclGinOutboxHandle *handle,
                                            ncclDevResourceRequirements *requirement);
ncclResult_t ncclGinInboxA2ACreateRequirement(ncclTeam peers, int nBlocks, int size_log2, ncclGinInboxA2AHandle *handle,
                                              ncclDevResourceRequirements *requirement);
int ncclLLA2ACalcSlots(int maxElements, int maxElementBytes);

#ifdef __cplusplus
}
#endif
#endif
#endif
