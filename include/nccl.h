/* The NCCL API, as Tutti implements it. For C and C++, with or without CUDA's or HIP's headers. */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs count on this header to bring in the vendor's. Define TUTTI_NO_GPU_HEADERS to keep them out. */
#if defined(__HIP_PLATFORM_AMD__) || defined(__HIP_PLATFORM_HCC__) || defined(__HIP__)
typedef struct ihipStream_t *tuttiStream_t;
typedef struct ihipEvent_t *tuttiEvent_t;
#else
#if !defined(TUTTI_NO_GPU_HEADERS) && __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#endif
#else
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif
typedef cudaStream_t tuttiStream_t;
typedef cudaEvent_t tuttiEvent_t;
#endif

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 3
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23203
#define NCCL_VERSION(major, minor, patch) \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* Handles and enumerations */

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct ncclParamHandle *ncclParamHandle_t;
#define NCCL_COMM_NULL NULL

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclTimeout = 8,
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,
    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64
} ncclDataType_t;

/* Operators made at run time lie between ncclNumOps and ncclMaxRedOp. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

/* A device scalar is read when a call runs, and a host one when its operator is made. */
typedef enum { ncclScalarDevice = 0, ncclScalarHostImmediate = 1 } ncclScalarResidence_t;

typedef enum {
    ncclStatGpuMemSuspend = 0,   /* bytes that ncclCommSuspend gives back */
    ncclStatGpuMemSuspended = 1, /* 1 while suspended */
    ncclStatGpuMemPersist = 2,   /* bytes that it keeps */
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

#define NCCL_SPLIT_NOCOLOR (-1)
#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1

#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_GIN_ONLY 4
#define NCCL_WIN_CFT_COUNTED 8
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

/* Versioned structs. Start each from its initializer, and leave its first three fields alone. */

#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0f)

typedef enum {
    ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
    ncclHostCftEnable = 1,
    ncclHostCftDisable = 2,
    ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
    ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
    ncclNvlsHostModeEnable = 0,
    ncclNvlsHostModeDisableTransport = 1,
    ncclNvlsHostModeDisableSymmetricMultimem = 2,
    ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

/* Tutti acts on blocking, maxCTAs, netName and commName. The other fields are hints. */
typedef struct ncclConfig_v23100 {
    size_t size;
    unsigned int magic, version;
    int blocking, cgaClusterSize, minCTAs, maxCTAs;
    const char *netName;
    int splitShare, trafficClass;
    const char *commName;
    int collnetEnable, CTAPolicy, shrinkShare, nvlsCTAs, nChannelsPerNetPeer, nvlinkCentricSched;
    int graphUsageMode, numRmaCtx, maxP2pPeers, graphStreamOrdering;
    int launchOrderImplicit, numRmaSig, rmaEagerInit, hostCftMode, nvlsHostMode;
} ncclConfig_t;

/* clang-format off */
#define NCCL_CONFIG_INITIALIZER {sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN,                                                   \
    NULL,                                                                                 \
    INT_MIN, INT_MIN,                                                                     \
    NULL,                                                                                 \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,                                 \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN,                                                   \
    INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN}
/* clang-format on */

/* A list of vendors' options. Tutti defines none, and ignores the others'. */
typedef struct ncclConfigExt {
    struct ncclConfigExt *next;
    struct {
        int vendorId, optionId;
    } key;
    union {
        int i;
        const char *s;
        void *raw;
    } val;
} ncclConfigExt_t;

/* For one call. It must be the same on all ranks. */
typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic, version;
    ncclConfigExt_t *ext;
    int minCTAs, maxCTAs, nvlsCTAs, cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection, CTAPolicy;
    uint64_t userProfilerTag;
    tuttiEvent_t launchCompletionEvent;
} ncclCollConfig_t;

/* clang-format off */
#define NCCL_COLLCONFIG_INITIALIZER {sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
    NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, NULL, 1, INT_MIN, 0, NULL}
/* clang-format on */

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic, version;
    float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER {sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT}

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic, version;
    int mode;
    const char *psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER \
    {sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, NCCL_ENCRYPTION_MODE_NONE, NULL}

/* Asks ncclWaitSignal for `opCnt` more signals from `peer`. */
typedef struct {
    int opCnt, peer, sigIdx, ctx;
} ncclWaitSignalDesc_t;

/* The library */

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);
/* What went wrong and what to do about it. `comm` may be NULL. */
const char *ncclGetLastError(ncclComm_t comm);
/* Reads the NCCL_DEBUG settings again. */
void ncclResetDebugInit(void);
/* Protects the network traffic of ids and communicators made from now on. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

/* Making communicators. A rank takes the calling thread's current GPU, or the host if there is none. */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config);
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nids, ncclUniqueId *ids,
                                      ncclConfig_t *config);
/* All ranks in this process. A device may be listed twice; NULL deals the GPUs out in turn. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices);
/* Ranks of one color form a child, in the order of their keys. A NULL config inherits the parent's. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config);
/* Only the ranks that stay call this. It works after the parent has failed. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child, ncclConfig_t *config,
                            int flags);
/* One member makes the id for the next ncclCommGrow, and hands it to the newcomers. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
/* Members pass their communicator and rank -1, and need no id. Newcomers pass NULL, the id and their rank. */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *child,
                          ncclConfig_t *config);

/* Pausing and ending them */

/* Waits for this rank's calls, and takes no more. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);
/* Waits for this rank's calls, and frees it. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
/* Ends this rank's calls at once, and frees it. Safe while another thread is inside a call on it. */
ncclResult_t ncclCommAbort(ncclComm_t comm);
/* Ends its calls at once, but leaves it to be split, shrunk or destroyed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

/* Asking them */

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);
ncclResult_t ncclCommCount(ncclComm_t comm, int *nranks);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);
/* -1 on the host. */
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* Groups nest. Nothing starts before the outermost end, and then everything advances together. */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);
/* Drops the group's calls, and predicts the time that they would have taken. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info);

/* Collectives. Where a buffer holds a block for each rank, `count` is the elements of one block. */

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream);
ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           tuttiStream_t stream);
ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, tuttiStream_t stream);
ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           tuttiStream_t stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       tuttiStream_t stream);
ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, tuttiStream_t stream);
ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          tuttiStream_t stream);
ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        tuttiStream_t stream);
ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         tuttiStream_t stream);

/* The same, with a config, which may be NULL. */

ncclResult_t ncclAllReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                              ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config);

/* Sends and receives meet in order for each pair of ranks. Those that depend on each other need one group. */

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      tuttiStream_t stream);
ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, tuttiStream_t stream);

/* A sum of each rank's input times that rank's scalar. It may be destroyed as soon as the calls given it return. */

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* Memory that peers can reach without staging. Registering a window is collective. */

ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer);

/* One-sided calls. A put's signal arrives after its data; `offset` is in bytes. */

ncclResult_t ncclPutSignal(const void *send, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int signal, int context, unsigned int flags, ncclComm_t comm,
                           tuttiStream_t stream);
ncclResult_t ncclSignal(int peer, int signal, int context, unsigned int flags, ncclComm_t comm, tuttiStream_t stream);
ncclResult_t ncclWaitSignal(int nwaits, ncclWaitSignalDesc_t *waits, ncclComm_t comm, tuttiStream_t stream);

/* Settings, by name. A string that comes back lasts until the thread's next call of the same function. */

ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *name);
ncclResult_t ncclParamGetI8(ncclParamHandle_t handle, int8_t *value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t handle, int16_t *value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t handle, int32_t *value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t handle, int64_t *value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t handle, uint8_t *value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t handle, uint16_t *value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t handle, uint32_t *value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t handle, uint64_t *value);
ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value);
ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *bytes);
ncclResult_t ncclParamGetParameter(const char *name, const char **value, int *length);
ncclResult_t ncclParamGetAllParameterKeys(const char ***names, int *count);
void ncclParamDumpAll(void);

/* Each function has a second name, which a profiler that replaces the first can call. */

/* clang-format off */
#define TUTTI_ALIAS(name) extern __typeof__(nccl##name) pnccl##name;
TUTTI_ALIAS(GetVersion) TUTTI_ALIAS(GetErrorString) TUTTI_ALIAS(GetLastError) TUTTI_ALIAS(ResetDebugInit)
TUTTI_ALIAS(SetEncryption) TUTTI_ALIAS(GetUniqueId) TUTTI_ALIAS(CommInitRank) TUTTI_ALIAS(CommInitRankConfig)
TUTTI_ALIAS(CommInitRankScalable) TUTTI_ALIAS(CommInitAll) TUTTI_ALIAS(CommSplit) TUTTI_ALIAS(CommShrink)
TUTTI_ALIAS(CommGetUniqueId) TUTTI_ALIAS(CommGrow) TUTTI_ALIAS(CommFinalize) TUTTI_ALIAS(CommDestroy)
TUTTI_ALIAS(CommAbort) TUTTI_ALIAS(CommRevoke) TUTTI_ALIAS(CommSuspend) TUTTI_ALIAS(CommResume)
TUTTI_ALIAS(CommGetAsyncError) TUTTI_ALIAS(CommCount) TUTTI_ALIAS(CommUserRank) TUTTI_ALIAS(CommCuDevice)
TUTTI_ALIAS(CommMemStats) TUTTI_ALIAS(GroupStart) TUTTI_ALIAS(GroupEnd) TUTTI_ALIAS(GroupSimulateEnd)
TUTTI_ALIAS(AllReduce) TUTTI_ALIAS(AllGather) TUTTI_ALIAS(ReduceScatter) TUTTI_ALIAS(Broadcast) TUTTI_ALIAS(Bcast)
TUTTI_ALIAS(Reduce) TUTTI_ALIAS(AlltoAll) TUTTI_ALIAS(Gather) TUTTI_ALIAS(Scatter) TUTTI_ALIAS(AllReduceConfig)
TUTTI_ALIAS(AllGatherConfig) TUTTI_ALIAS(ReduceScatterConfig) TUTTI_ALIAS(BroadcastConfig) TUTTI_ALIAS(ReduceConfig)
TUTTI_ALIAS(AlltoAllConfig) TUTTI_ALIAS(GatherConfig) TUTTI_ALIAS(ScatterConfig) TUTTI_ALIAS(Send) TUTTI_ALIAS(Recv)
TUTTI_ALIAS(RedOpCreatePreMulSum) TUTTI_ALIAS(RedOpDestroy) TUTTI_ALIAS(MemAlloc) TUTTI_ALIAS(MemFree)
TUTTI_ALIAS(CommRegister) TUTTI_ALIAS(CommDeregister) TUTTI_ALIAS(CommWindowRegister) TUTTI_ALIAS(CommWindowDeregister)
TUTTI_ALIAS(WinGetUserPtr) TUTTI_ALIAS(PutSignal) TUTTI_ALIAS(Signal) TUTTI_ALIAS(WaitSignal) TUTTI_ALIAS(ParamBind)
TUTTI_ALIAS(ParamGetI8) TUTTI_ALIAS(ParamGetI16) TUTTI_ALIAS(ParamGetI32) TUTTI_ALIAS(ParamGetI64)
TUTTI_ALIAS(ParamGetU8) TUTTI_ALIAS(ParamGetU16) TUTTI_ALIAS(ParamGetU32) TUTTI_ALIAS(ParamGetU64)
TUTTI_ALIAS(ParamGetStr) TUTTI_ALIAS(ParamGet) TUTTI_ALIAS(ParamGetParameter) TUTTI_ALIAS(ParamGetAllParameterKeys)
TUTTI_ALIAS(ParamDumpAll)
/* clang-format on */

#ifdef __cplusplus
}
#endif
#endif
