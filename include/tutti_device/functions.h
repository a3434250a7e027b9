/* The functions that nccl_device_wrapper.h declares, written once for C, CUDA and HIP. Include that header, not this.
 */
#ifndef TUTTI_DEVICE_FUNCTIONS_H_
#define TUTTI_DEVICE_FUNCTIONS_H_

#ifdef TUTTI_DEVICE_PRIMITIVES
#include TUTTI_DEVICE_PRIMITIVES
#else
#include "primitives.h"
#endif

#ifdef __cplusplus
#define TUTTI_COMM (&comm)
#define TUTTI_COMM_AT(address) (*(address))
#else
#define TUTTI_COMM comm
#define TUTTI_COMM_AT(address) (address)
#endif

TUTTI_DEVICE_CALL ncclTeam ncclTeamWorld(tuttiDevCommRef comm)
{
    ncclTeam team = {TUTTI_COMM->nRanks, TUTTI_COMM->rank, 1};
    return team;
}

TUTTI_DEVICE_CALL ncclTeam ncclTeamLsa(tuttiDevCommRef comm)
{
    ncclTeam team = {TUTTI_COMM->lsaSize, TUTTI_COMM->lsaRank, 1};
    return team;
}

TUTTI_DEVICE_CALL ncclTeam ncclTeamRail(tuttiDevCommRef comm)
{
    int size = TUTTI_COMM->lsaSize;
    ncclTeam team = {TUTTI_COMM->nRanks / size, TUTTI_COMM->rank / size, size};
    return team;
}

TUTTI_DEVICE_CALL int ncclTeamRankToWorld(tuttiDevCommRef comm, ncclTeam team, int rank)
{
    return TUTTI_COMM->rank + (rank - team.rank) * team.stride;
}

TUTTI_DEVICE_CALL int ncclTeamRankToLsa(tuttiDevCommRef comm, ncclTeam team, int rank)
{
    return TUTTI_COMM->lsaRank + (rank - team.rank) * team.stride;
}

#define TUTTI_GETTER(type, name, field)                                \
    TUTTI_DEVICE_CALL type ncclDevComm_##name(const ncclDevComm *comm) \
    {                                                                  \
        return comm->field;                                            \
    }
TUTTI_GETTER(int, Rank, rank)
TUTTI_GETTER(int, NRanks, nRanks)
TUTTI_GETTER(int, LsaRank, lsaRank)
TUTTI_GETTER(int, LsaSize, lsaSize)
TUTTI_GETTER(ncclLsaBarrierHandle, LsaBarrier, lsaBarrier)

TUTTI_DEVICE_HELPER void *tuttiFlatAddress(const char *base, uint32_t stride4G, int lsaRank, size_t offset)
{
    return (void *)((uintptr_t)base + ((uint64_t)((uint32_t)lsaRank * stride4G) << 32) + offset);
}

TUTTI_DEVICE_CALL void *ncclGetLsaPointer(ncclWindow_t window, size_t offset, int peer)
{
    return tuttiFlatAddress(window->lsaFlatBase, window->stride4G, peer, offset);
}

TUTTI_DEVICE_CALL void *ncclGetLocalPointer(ncclWindow_t window, size_t offset)
{
    return ncclGetLsaPointer(window, offset, window->lsaRank);
}

TUTTI_DEVICE_CALL void *ncclGetPeerPointer(ncclWindow_t window, size_t offset, int peer)
{
    return ncclGetLsaPointer(window, offset, window->lsaRank + peer - window->worldRank);
}

TUTTI_DEVICE_CALL void *ncclGetPeerPointerTeam(ncclWindow_t window, size_t offset, ncclTeam team, int peer)
{
    return ncclGetLsaPointer(window, offset, window->lsaRank + (peer - team.rank) * team.stride);
}

TUTTI_DEVICE_CALL void *ncclGetResourceBufferLsaPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle, int peer)
{
    return tuttiFlatAddress(TUTTI_COMM->resourceWindow_inlined.lsaFlatBase, TUTTI_COMM->resourceWindow_inlined.stride4G,
                            peer, (size_t)handle * 128);
}

TUTTI_DEVICE_CALL void *ncclGetResourceBufferLocalPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle)
{
    return ncclGetResourceBufferLsaPointer(comm, handle, TUTTI_COMM->lsaRank);
}

TUTTI_DEVICE_CALL void *ncclGetResourceBufferPeerPointer(tuttiDevCommRef comm, ncclDevResourceHandle handle,
                                                         ncclTeam team, int peer)
{
    return ncclGetResourceBufferLsaPointer(comm, handle, ncclTeamRankToLsa(comm, team, peer));
}

/* A tag, where NCCL has a table of functions: once inlined, only the one kind's code is left. */
enum { TUTTI_COOP_THREAD, TUTTI_COOP_LANES, TUTTI_COOP_SPAN, TUTTI_COOP_BLOCK };

TUTTI_DEVICE_HELPER uint64_t tuttiAllLanes(void)
{
    return ~(uint64_t)0 >> (64 - tuttiWarpSize());
}

TUTTI_DEVICE_HELPER void tuttiCoopSet(ncclCoopAny *coop, int kind, int rank, int size, uint64_t lanes, int id)
{
    ncclCoopAny made = {lanes, kind, rank, size, id};
    *coop = made;
}

TUTTI_DEVICE_CALL void ncclCoopAnyInitThread(ncclCoopAny *coop)
{
    tuttiCoopSet(coop, TUTTI_COOP_THREAD, 0, 1, 0, 0);
}

TUTTI_DEVICE_CALL void ncclCoopAnyInitWarp(ncclCoopAny *coop)
{
    tuttiCoopSet(coop, TUTTI_COOP_LANES, tuttiLane(), tuttiWarpSize(), tuttiAllLanes(), 0);
}

TUTTI_DEVICE_CALL void ncclCoopAnyInitLanes(ncclCoopAny *coop, tuttiLaneMask lanes)
{
    uint64_t mask = lanes & tuttiAllLanes(), below = ((uint64_t)1 << tuttiLane()) - 1;
    tuttiCoopSet(coop, TUTTI_COOP_LANES, tuttiCountBits(mask & below), tuttiCountBits(mask), mask, 0);
}

TUTTI_DEVICE_CALL void ncclCoopAnyInitWarpSpan(ncclCoopAny *coop, int warp0, int nWarps, int id)
{
    tuttiCoopSet(coop, TUTTI_COOP_SPAN, tuttiThread() - warp0 * tuttiWarpSize(), nWarps * tuttiWarpSize(), 0, id);
}

TUTTI_DEVICE_CALL void ncclCoopAnyInitCta(ncclCoopAny *coop)
{
    tuttiCoopSet(coop, TUTTI_COOP_BLOCK, tuttiThread(), tuttiBlockSize(), 0, 0);
}

TUTTI_DEVICE_CALL int ncclCoopSize(const ncclCoopAny *coop)
{
    return coop->size;
}

TUTTI_DEVICE_CALL int ncclCoopNumThreads(const ncclCoopAny *coop)
{
    return coop->size;
}

TUTTI_DEVICE_CALL int ncclCoopThreadRank(const ncclCoopAny *coop)
{
    return coop->rank;
}

#ifdef TUTTI_HAS_NAMED_BARRIERS
TUTTI_DEVICE_HELPER void tuttiSpanSync(const ncclCoopAny *coop)
{
    tuttiNamedSync(1 + coop->id, coop->size);
}
#else
/* The span's first wave calls the roll of the others through shared memory, which nobody has had a chance to clear.
 * So no value means anything in itself: a wave is there when it answers a call that differs from its last answer, and
 * may go when it is granted a request that differs from its last grant. Each byte has one writer. */
struct tuttiRoll {
    uint8_t call, grant;     /* from the first wave */
    uint8_t answer, request; /* from the other */
};

typedef struct {
    struct tuttiRoll of[16][32]; /* by id and wave */
} tuttiRolls;

TUTTI_DEVICE_HELPER void tuttiCallRoll(volatile struct tuttiRoll *rolls, int waves)
{
    for (int i = 1; i < waves; i++) {
        uint8_t call = rolls[i].answer + 1;
        rolls[i].call = call;
        while (rolls[i].answer != call)
            tuttiPause();
    }
    for (int i = 1; i < waves; i++)
        rolls[i].grant = rolls[i].request;
}

/* The call is read before the grant, so that a wave on its way out never answers for the next barrier. */
TUTTI_DEVICE_HELPER void tuttiAnswerRoll(volatile struct tuttiRoll *roll)
{
    uint8_t request = roll->grant + 1;
    roll->request = request;
    for (uint8_t call = roll->call; roll->grant != request; call = roll->call) {
        roll->answer = call;
        tuttiPause();
    }
}

TUTTI_DEVICE_HELPER void tuttiSpanSync(const ncclCoopAny *coop)
{
    TUTTI_SHARED(tuttiRolls, rolls);
    volatile struct tuttiRoll *own = &rolls->of[coop->id][tuttiThread() / tuttiWarpSize()];
    tuttiWarpSync(tuttiAllLanes());
    if (coop->rank == 0)
        tuttiCallRoll(own, coop->size / tuttiWarpSize());
    else if (tuttiLane() == 0)
        tuttiAnswerRoll(own);
    tuttiWarpSync(tuttiAllLanes());
}
#endif

TUTTI_DEVICE_CALL void ncclCoopSync(const ncclCoopAny *coop)
{
    if (coop->kind == TUTTI_COOP_LANES)
        tuttiWarpSync(coop->lanes);
    else if (coop->kind == TUTTI_COOP_SPAN)
        tuttiSpanSync(coop);
    else if (coop->kind == TUTTI_COOP_BLOCK)
        tuttiBlockSync();
}

/* Pauses, and says whether a wait goes on. The flag is in host memory, which is slow to read. */
TUTTI_DEVICE_HELPER bool tuttiMayWait(const uint32_t *abortFlag, uint32_t polls)
{
    tuttiPause();
    return polls % 64 || !abortFlag || !tuttiLoad(abortFlag);
}

/* What a wait has seen, before the group's later accesses. */
TUTTI_DEVICE_HELPER void tuttiAcquireFor(int order)
{
    if (order != __ATOMIC_RELAXED && order != __ATOMIC_RELEASE)
        tuttiAcquire();
}

TUTTI_DEVICE_CALL size_t ncclLsaBarrierSession_C_size(void)
{
    return sizeof(ncclLsaBarrierSession_C);
}

/* The buffer is laid out as NCCL's is, so sessions of both can take turns on an index. For B barriers it has B words
 * for multimem, B epochs, B more for multimem, and then for each barrier an inbox for each sender. */
TUTTI_DEVICE_CALL void ncclLsaBarrierSessionInit(ncclLsaBarrierSession_C *session, ncclCoopAny coop,
                                                 tuttiDevCommRef comm, ncclTeam team, ncclLsaBarrierHandle handle,
                                                 uint32_t index, bool multimem, ncclMultimemHandle multimemHandle)
{
    (void)multimem, (void)multimemHandle;
    uint32_t *words = (uint32_t *)ncclGetResourceBufferLocalPointer(comm, handle.bufHandle);
    session->coop = coop;
    session->savedEpoch = words + handle.nBarriers + index;
    session->inboxes = words + 3 * handle.nBarriers + index * team.nRanks;
    session->abortFlag = TUTTI_COMM->abortFlag;
    session->peerDistance = (int64_t)team.stride * TUTTI_COMM->resourceWindow_inlined.stride4G * ((int64_t)1 << 32);
    session->nRanks = team.nRanks;
    session->rank = team.rank;
    session->epoch = *session->savedEpoch;
}

TUTTI_DEVICE_CALL void ncclLsaBarrierSessionArrive(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order)
{
    (void)coop;
    ncclCoopSync(&session->coop);
    for (int i = session->coop.rank; i < session->nRanks - 1; i += session->coop.size) {
        int peer = i + (i >= session->rank);
        uintptr_t inbox =
            (uintptr_t)(session->inboxes + session->rank) + (peer - session->rank) * session->peerDistance;
        /* The group's accesses so far, before the peer learns of this arrival. */
        if (order >= __ATOMIC_RELEASE)
            tuttiRelease();
        tuttiStore((uint32_t *)inbox, session->epoch + 1);
    }
}

TUTTI_DEVICE_CALL void ncclLsaBarrierSessionWait(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order)
{
    (void)coop;
    session->epoch++;
    for (int i = session->coop.rank; i < session->nRanks - 1; i += session->coop.size) {
        const uint32_t *inbox = session->inboxes + i + (i >= session->rank);
        for (uint32_t polls = 1; (int32_t)(tuttiLoad(inbox) - session->epoch) < 0; polls++)
            if (!tuttiMayWait(session->abortFlag, polls))
                break;
        tuttiAcquireFor(order);
    }
    /* Every thread read the old value before Arrive's barrier. */
    if (session->coop.rank == 0)
        *session->savedEpoch = session->epoch;
    ncclCoopSync(&session->coop);
}

TUTTI_DEVICE_CALL void ncclLsaBarrierSessionSync(ncclLsaBarrierSession_C *session, ncclCoopAny coop, int order)
{
    ncclLsaBarrierSessionArrive(session, coop, order);
    ncclLsaBarrierSessionWait(session, coop, order);
}

TUTTI_DEVICE_CALL void ncclLsaBarrierSessionDestroy(ncclLsaBarrierSession_C *session)
{
    ncclCoopSync(&session->coop);
}

#include "gin.h"

#endif
