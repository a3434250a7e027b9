/* Built against the bitcode, and again with the functions from the headers. */
#include "device_test.h"
#include "kernels/intrinsics.h"
#include <nccl_device_wrapper.h>

KERNEL(pointer_arithmetic, struct arithmetic_arguments, args)
{
    args->answers[0] = ncclGetLocalPointer(args->window, args->offset);
    args->answers[1] = ncclGetLsaPointer(args->window, args->offset, args->peer);
    args->answers[2] = ncclGetPeerPointer(args->window, args->offset, args->peer);
    args->answers[3] = ncclGetPeerPointerTeam(args->window, args->offset, args->team, args->peer);
}

KERNEL(greet_peers, struct greet_arguments, args)
{
    const ncclDevComm *comm = &args->comm;
    int peer = thread_index(), rank = ncclDevComm_Rank(comm), last = ncclDevComm_NRanks(comm) - 1;
    size_t at = 16 * rank;
    *(uint32_t *)ncclGetLsaPointer(args->window, at, peer) = rank + 1;
    *(uint32_t *)ncclGetPeerPointer(args->window, at + 4, peer) = rank + 1;
    *(uint32_t *)ncclGetPeerPointerTeam(args->window, at + 8, ncclTeamWorld(comm), peer) = rank + 1;
    *(uint32_t *)ncclGetLocalPointer(args->window, 16 * peer + 12) = peer + 1;
    if (peer == ncclDevComm_LsaRank(comm))
        *args->answers =
            (struct greet_answers){ncclTeamWorld(comm),
                                   ncclTeamLsa(comm),
                                   ncclTeamRail(comm),
                                   ncclTeamRankToWorld(comm, ncclTeamLsa(comm), ncclDevComm_LsaSize(comm) - 1),
                                   ncclTeamRankToLsa(comm, ncclTeamWorld(comm), last),
                                   ncclLsaBarrierSession_C_size()};
}

/* Gives the group's first thread. */
DEVICE unsigned join(enum coop_kind kind, ncclCoopAny *coop)
{
    unsigned warp = thread_index() / wave_lanes(), warp_start = warp * wave_lanes();
    uint64_t lanes = LANE_PATTERN >> lane_index() & 1 ? LANE_PATTERN : ~LANE_PATTERN;
    switch (kind) {
    case COOP_THREAD:
        ncclCoopAnyInitThread(coop);
        return thread_index();
    case COOP_WARP:
        ncclCoopAnyInitWarp(coop);
        return warp_start;
    case COOP_LANES:
        ncclCoopAnyInitLanes(coop, lanes);
        return warp_start + !(lanes & 1);
    case COOP_SPAN:
        ncclCoopAnyInitWarpSpan(coop, warp & ~1, 2, warp < 2 ? 0 : 14);
        return (warp & ~1) * wave_lanes();
    default:
        ncclCoopAnyInitCta(coop);
        return 0;
    }
}

/* The two spans make different numbers of rounds, so a barrier of the whole block would not do for theirs. */
KERNEL(use_coop, struct coop_arguments, args)
{
    ncclCoopAny coop, full;
    unsigned first = join(args->kind, &coop);
    ncclCoopAnyInitLanes(&full, ~(tuttiLaneMask)0);
    struct coop_answers answers = {ncclCoopSize(&coop), ncclCoopNumThreads(&coop), ncclCoopThreadRank(&coop),
                                   ncclCoopSize(&full), 0};
    uint32_t *words = args->scratch + first * MOST_THREADS;
    for (uint32_t round = 1; round < (first ? 140 : 10); round++) {
        words[answers.rank] = round;
        ncclCoopSync(&coop);
        answers.stale += words[answers.size - 1 - answers.rank] != round;
        ncclCoopSync(&coop);
    }
    args->answers[thread_index()] = answers;
}

DEVICE uint32_t letter(uint32_t round, int from, int thread)
{
    return round << 16 | from << 12 | block_index() << 8 | thread;
}

KERNEL(use_barrier, struct barrier_arguments, args)
{
    ncclCoopAny coop;
    if (join(args->kind, &coop) != 0)
        return;
    const ncclDevComm *comm = &args->comm;
    ncclTeam team = args->team;
    ncclLsaBarrierHandle handle = args->barrier.nBarriers ? args->barrier : ncclDevComm_LsaBarrier(comm);
    ncclLsaBarrierSession_C session;
    ncclLsaBarrierSessionInit(&session, coop, comm, team, handle, block_index(), false, (ncclMultimemHandle){0});
    int own = ncclCoopThreadRank(&coop), opposite = ncclCoopSize(&coop) - 1 - own;
    mailboxes *received = ncclGetResourceBufferLocalPointer(comm, args->mail);
    for (uint32_t round = args->first_round; round < args->first_round + args->rounds; round++) {
        for (int peer = 0; peer < team.nRanks; peer++) {
            mailboxes *sent = ncclGetResourceBufferPeerPointer(comm, args->mail, team, peer);
            (*sent)[block_index()][team.rank][own] = letter(round, team.rank, own);
        }
        ncclLsaBarrierSessionSync(&session, coop, __ATOMIC_ACQ_REL);
        for (int peer = 0; peer < team.nRanks; peer++)
            args->good[block_index() * MOST_THREADS + own] +=
                (*received)[block_index()][peer][opposite] == letter(round, peer, opposite);
        ncclLsaBarrierSessionArrive(&session, coop, __ATOMIC_RELEASE);
        ncclLsaBarrierSessionWait(&session, coop, __ATOMIC_ACQUIRE);
    }
    if (args->first_round % 2)
        ncclLsaBarrierSessionDestroy(&session);
}
