/* The device API's calls for kernels, in CUDA, HIP or plain C. Link libnccl_device.bc (NVIDIA) or librccl_device.bc
 * (AMD), or define TUTTI_DEVICE_INLINE to get the functions from the headers. With nvcc that is the default. */
#ifndef TUTTI_NCCL_DEVICE_WRAPPER_H_
#define TUTTI_NCCL_DEVICE_WRAPPER_H_

#include "tutti_device.h"

#if defined(__CUDACC__) || defined(__CUDA__) || defined(__HIP__) || defined(TUTTI_DEVICE_IN_C)

#if (defined(__NVCC__) || defined(TUTTI_DEVICE_PRIMITIVES)) && !defined(TUTTI_DEVICE_INLINE)
#define TUTTI_DEVICE_INLINE
#endif

/* A device communicator is passed by reference in C++, and by pointer in C. */
#ifdef __cplusplus
#define TUTTI_ON_DEVICE __attribute__((device))
#define TUTTI_DEFAULT(value) = value
typedef const ncclDevComm &tuttiDevCommRef;
#else
#define TUTTI_ON_DEVICE
#define TUTTI_DEFAULT(value)
typedef const ncclDevComm *tuttiDevCommRef;
#endif

#define TUTTI_DEVICE_HELPER static inline TUTTI_ON_DEVICE __attribute__((always_inline, unused))
#if defined(TUTTI_DEVICE_INLINE)
#define TUTTI_DEVICE_CALL TUTTI_DEVICE_HELPER
#elif defined(__cplusplus)
#define TUTTI_DEVICE_CALL extern "C" TUTTI_ON_DEVICE
#elif !defined(TUTTI_DEVICE_CALL)
#define TUTTI_DEVICE_CALL
#endif

#if defined(__AMDGCN__) || defined(__HIP__) || defined(TUTTI_DEVICE_PRIMITIVES)
typedef uint64_t tuttiLaneMask;
#else
typedef uint32_t tuttiLaneMask;
#endif

/* Threads of one block that act together. The fields of this struct and the next are private. */
typedef struct ncclCoopAny {
    uint64_t lanes;
    int kind, rank, size, id;
} ncclCoopAny;

/* Each thread of the group has its own. */
typedef struct ncclLsaBarrierSession_C {
    ncclCoopAny coop;
    uint32_t *savedEpoch, *inboxes;
    const uint32_t *abortFlag;
    int64_t peerDistance;
    int nRanks, rank;
    uint32_t epoch, reserved[3];
} ncclLsaBarrierSession_C;

TUTTI_DEVICE_CALL ncclTeam ncclTeamWorld(tuttiDevCommRef comm);
TUTTI_DEVICE_CALL ncclTeam ncclTeamLsa(tuttiDevCommRef comm);
/* The ranks that have this one's place in their LSA teams. */
TUTTI_DEVICE_CALL ncclTeam ncclTeamRail(tuttiDevCommRef comm);
TUTTI_DEVICE_CALL int ncclTeamRankToWorld(tuttiDevCommRef comm, ncclTeam team, int rank);
TUTTI_DEVICE_CALL int ncclTeamRankToLsa(tuttiDevCommRef comm, ncclTeam team, int rank);

TUTTI_DEVICE_CALL int ncclDevComm_Rank(const ncclDevComm *comm);
TUTTI_DEVICE_CALL int ncclDevComm_NRanks(const ncclDevComm *comm);
TUTTI_DEVICE_CALL int ncclDevComm_LsaRank(const ncclDevComm *comm);
TUTTI_DEVICE_CALL int ncclDevComm_LsaSize(const ncclDevComm *comm);
TUTTI_DEVICE_CALL ncclLsaBarrierHandle ncclDevComm_LsaBarrier(const ncclDevComm *comm);

/* A peer is numbered within the LSA team, the world or the given team, and must belong to the LSA team. */
TUTTI_DEVICE_CALL void *ncclGetLocalPointer(ncclWindow_t window, size_t offset);
TUTTI_DEVICE_CALL void *ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer);
TUTTI_DEVICE_CALL void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer);
TUTTI_DEVICE_CALL void *ncclGetPeerPointerTeam(ncclWindow_t window, size_t offset, ncclTeam team, int peer);
TUTTI_DEVICE_CALL void *ncclGetResourceBufferLocalPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle);
TUTTI_DEVICE_CALL void *ncclGetResourceBufferLsaPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle, int peer);
TUTTI_DEVICE_CALL void *ncclGetResourceBufferPeerPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle,
                                                         ncclTeam team, int peer);

/* Each thread makes its own. Blocks have one dimension. */
TUTTI_DEVICE_CALL void ncclCoopAnyInitThread(ncclCoopAny *coop);
TUTTI_DEVICE_CALL void ncclCoopAnyInitWarp(ncclCoopAny *coop);
/* Bits beyond the warp's size are ignored. */
TUTTI_DEVICE_CALL void ncclCoopAnyInitLanes(ncclCoopAny *coop, tuttiLaneMask lanes);
/* Spans that synchronise at the same time need different ids, from 0 to 14. */
TUTTI_DEVICE_CALL void ncclCoopAnyInitWarpSpan(ncclCoopAny *coop, int warp0, int nWarps, int id);
TUTTI_DEVICE_CALL void ncclCoopAnyInitCta(ncclCoopAny *coop);
TUTTI_DEVICE_CALL int ncclCoopSize(const ncclCoopAny *coop);
TUTTI_DEVICE_CALL int ncclCoopNumThreads(const ncclCoopAny *coop);
TUTTI_DEVICE_CALL int ncclCoopThreadRank(const ncclCoopAny *coop);
TUTTI_DEVICE_CALL void ncclCoopSync(const ncclCoopAny *coop);

/* A barrier between the groups, one on each rank of the team, that use the same index. `multimem` must be false.
 * `order` is one of __ATOMIC_RELAXED, __ATOMIC_ACQUIRE, __ATOMIC_RELEASE, __ATOMIC_ACQ_REL and __ATOMIC_SEQ_CST.
 * A wait ends early if the communicator fails. The next session, in any kernel, carries on from the last wait, whether
 * or not Destroy was called. */
TUTTI_DEVICE_CALL size_t ncclLsaBarrierSession_C_size(void);
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionInit(ncclLsaBarrierSession_C *session, ncclCoopAny coop,
                                                 tuttiDevCommRef comm, ncclTeam team, ncclLsaBarrierHandle handle,
                                                 uint32_t index, bool multimem TUTTI_DEFAULT(false),
                                                 ncclMultimemHandle multimemHandle TUTTI_DEFAULT({}));
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionArrive(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order);
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionWait(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order);
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionSync(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order);
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionDestroy(ncclLsaBarrierSession_C *session);

/* The memory_order enumerations of C++ and CUDA have the same values. */
#ifdef __cplusplus
#define TUTTI_WITH_ANY_ORDER(name)                                                                 \
    template <typename Order>                                                                      \
    TUTTI_DEVICE_HELPER void name(ncclLsaBarrierSession_C *session, ncclCoopAny coop, Order order) \
    {                                                                                              \
        name(session, coop, static_cast<int>(order));                                              \
    }
TUTTI_WITH_ANY_ORDER(ncclLsaBarrierSessionArrive)
TUTTI_WITH_ANY_ORDER(ncclLsaBarrierSessionWait)
TUTTI_WITH_ANY_ORDER(ncclLsaBarrierSessionSync)
#endif

#ifdef TUTTI_DEVICE_INLINE
#include "tutti_device/functions.h"
#endif
#endif
#endif
