/* The device API's calls for kernels, in CUDA, HIP or plain C. Link libnccl_device.bc (NVIDIA) or librccl_device.bc
 * (AMD), or define TUTTI_DEVICE_INLINE to get the functions from the headers. With nvcc that is the default. */
#ifndef TUTTI_NCCL_DEVICE_WRAPPER_H_
#define TUTTI_NCCL_DEVICE_WRAPPER_H_

#include "tutti_device.h"
#include "tutti_device/gin_queue.h"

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

/* Networking from kernels (GIN). The fields of the three structs are private. */
typedef struct ncclGin_C {
    const ncclDevComm *comm;
    const tuttiGinContext *context;
    uint64_t *shadows;
} ncclGin_C;

typedef struct ncclGinBarrierSession_C {
    ncclCoopAny coop;
    ncclGin_C net;
    ncclTeam team;
    ncclGinSignal_t firstSignal;
} ncclGinBarrierSession_C;

typedef struct ncclBarrierSession_C {
    ncclLsaBarrierSession_C inner;
    ncclGinBarrierSession_C outer;
} ncclBarrierSession_C;

typedef enum { ncclGinSignalInc, ncclGinSignalAdd } ncclGinSignalOp_t;
/* What has ended when a barrier returns: the team's earlier puts to this rank, and this rank's earlier gets. */
enum { ncclGinFenceNone, ncclGinFencePut, ncclGinFenceGet };

TUTTI_DEVICE_CALL ncclGinBarrierHandle ncclDevComm_RailGinBarrier(const ncclDevComm *comm);
TUTTI_DEVICE_CALL ncclGinBarrierHandle ncclDevComm_WorldGinBarrier(const ncclDevComm *comm);
TUTTI_DEVICE_CALL ncclLsaBarrierHandle ncclDevComm_HybridLsaBarrier(const ncclDevComm *comm);
TUTTI_DEVICE_CALL ncclGinBarrierHandle ncclDevComm_HybridRailGinBarrier(const ncclDevComm *comm);

/* Each context has its own signals and counters. What one context sends to one peer takes effect in order. */
TUTTI_DEVICE_CALL void ncclGin_C_init(ncclGin_C *net, unsigned backendMask, tuttiDevCommRef comm, int contextIndex);

/* The whole group makes each call, with the same arguments, and its earlier writes are sent. The signal is the peer's,
 * and changes once the data is in place. The counter is this rank's, and goes up by 1 once the source may be reused.
 * `backendMask` above, and all that follows `coop` here, is only for NCCL's sake: pass zeros. */
TUTTI_DEVICE_CALL void ncclGinPut(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t to, size_t toOffset,
                                  ncclWindow_t from, size_t fromOffset, size_t bytes, bool isSignal,
                                  ncclGinSignal_t signal, ncclGinSignalOp_t operation, uint64_t amount, bool isCounter,
                                  ncclGinCounter_t counter, ncclCoopAny coop, bool isDescriptor, void *descriptor,
                                  int givenRelease, int requiredRelease);
/* Puts the value's low bytes, at most 8. */
TUTTI_DEVICE_CALL void ncclGinPutValue(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t to, size_t toOffset,
                                       uint64_t value, size_t bytes, bool isSignal, ncclGinSignal_t signal,
                                       ncclGinSignalOp_t operation, uint64_t amount, ncclCoopAny coop,
                                       bool isDescriptor, void *descriptor, int givenRelease, int requiredRelease);
TUTTI_DEVICE_CALL void ncclGinSignal(ncclGin_C *net, ncclTeam team, int peer, bool isSignal, ncclGinSignal_t signal,
                                     ncclGinSignalOp_t operation, uint64_t amount, ncclCoopAny coop, bool isDescriptor,
                                     void *descriptor, int givenRelease, int requiredRelease);
/* Copies from the peer's window to this rank's. The data is there after the next flush. */
TUTTI_DEVICE_CALL void ncclGinGet(ncclGin_C *net, ncclTeam team, int peer, ncclWindow_t from, size_t fromOffset,
                                  ncclWindow_t to, size_t toOffset, size_t bytes, ncclCoopAny coop, bool isDescriptor,
                                  void *descriptor, uint32_t flags);
/* Waits until the sources of the context's earlier puts may be reused, and its earlier gets have ended. */
TUTTI_DEVICE_CALL void ncclGinFlush(ncclGin_C *net, ncclCoopAny coop, int order);

/* Only the low `bits` count, from 1 to 64, and they may wrap. A wait ends early if the communicator fails. Nothing may
 * be on its way to a counter or a signal that is being reset. */
TUTTI_DEVICE_CALL uint64_t ncclGinReadCounter(ncclGin_C *net, ncclGinCounter_t counter, int bits, int order);
TUTTI_DEVICE_CALL void ncclGinWaitCounter(ncclGin_C *net, ncclCoopAny coop, ncclGinCounter_t counter, uint64_t least,
                                          int bits, int order);
TUTTI_DEVICE_CALL void ncclGinResetCounter(ncclGin_C *net, ncclGinCounter_t counter);
TUTTI_DEVICE_CALL uint64_t ncclGinReadSignal(ncclGin_C *net, ncclGinSignal_t signal, int bits, int order);
TUTTI_DEVICE_CALL void ncclGinWaitSignal(ncclGin_C *net, ncclCoopAny coop, ncclGinSignal_t signal, uint64_t least,
                                         int bits, int order);
TUTTI_DEVICE_CALL void ncclGinResetSignal(ncclGin_C *net, ncclGinSignal_t signal);
/* A word that goes with the signal, in which a kernel may note how much of it has been seen. Resetting clears it. */
TUTTI_DEVICE_CALL uint64_t *ncclGinGetSignalShadowPtr(ncclGin_C *net, ncclGinSignal_t signal);

/* A barrier made of signals, for any team. Its ranks all use the same context. `fence` is a set of ncclGinFence bits.
 */
TUTTI_DEVICE_CALL size_t ncclGinBarrierSession_C_size(void);
TUTTI_DEVICE_CALL void ncclGinBarrierSessionInit(ncclGinBarrierSession_C *session, ncclCoopAny coop, ncclGin_C net,
                                                 ncclTeam team, ncclGinBarrierHandle handle, uint32_t index);
TUTTI_DEVICE_CALL void ncclGinBarrierSessionSync(ncclGinBarrierSession_C *session, ncclCoopAny coop, int order,
                                                 unsigned fence TUTTI_DEFAULT(ncclGinFencePut | ncclGinFenceGet));

/* A hybrid barrier: that of the LSA team, and then that of the rail. */
TUTTI_DEVICE_CALL size_t ncclBarrierSession_C_size(void);
TUTTI_DEVICE_CALL void ncclBarrierSessionInit(ncclBarrierSession_C *session, ncclCoopAny coop, ncclTeam innerTeam,
                                              ncclTeam outerTeam, ncclGin_C net, ncclLsaBarrierHandle innerHandle,
                                              ncclGinBarrierHandle outerHandle, uint32_t index,
                                              bool multimem TUTTI_DEFAULT(false),
                                              ncclMultimemHandle multimemHandle TUTTI_DEFAULT({}));
TUTTI_DEVICE_CALL void ncclBarrierSessionSync(ncclBarrierSession_C *session, ncclCoopAny coop, int order,
                                              unsigned fence TUTTI_DEFAULT(ncclGinFencePut | ncclGinFenceGet));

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
