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

DEVICE uint64_t long_letter(uint32_t round, int from)
{
    return UINT64_C(0xfedc) << 48 | (uint64_t)letter(round, from, 0) << 20 | 0xabcde;
}

/* A few of these wrap in 64 bits, but not in their low 16. */
#define AMOUNT UINT64_C(0xfedcba9876540321)
#define MAIL_AT(field) (block_index() * sizeof(struct gin_mail) + __builtin_offsetof(struct gin_mail, field))

DEVICE void send_by_gin(const struct gin_arguments *args, ncclGin_C *net, ncclCoopAny coop, uint32_t round)
{
    ncclTeam world = ncclTeamWorld(&args->comm);
    struct gin_mail *mail = ncclGetLocalPointer(args->window, MAIL_AT(outbox));
    for (int peer = 0; peer < world.nRanks; peer++) {
        for (int i = ncclCoopThreadRank(&coop); i < LETTER_WORDS; i += ncclCoopSize(&coop))
            mail->outbox[peer][i] = letter(round, world.rank, i + peer);
        ncclGinPut(net, world, peer, args->window, MAIL_AT(inbox[world.rank]), args->window, MAIL_AT(outbox[peer]),
                   sizeof *mail->outbox, true, 0, ncclGinSignalInc, 0, true, 0, coop, false, NULL, 0, 0);
        ncclGinPutValue(net, world, peer, args->window, MAIL_AT(values[world.rank]), long_letter(round, world.rank), 8,
                        false, 0, ncclGinSignalInc, 0, coop, false, NULL, 0, 0);
        ncclGinSignal(net, world, peer, true, 1, ncclGinSignalAdd, AMOUNT, coop, false, NULL, 0, 0);
    }
}

DEVICE uint32_t count_letters(const uint32_t (*letters)[LETTER_WORDS], ncclTeam world, uint32_t round)
{
    uint32_t good = 0;
    for (int peer = 0; peer < world.nRanks; peer++)
        for (int i = 0; i < LETTER_WORDS; i++)
            good += letters[peer][i] == letter(round, peer, i + world.rank);
    return good;
}

KERNEL(use_gin, struct gin_arguments, args)
{
    ncclCoopAny coop;
    if (join(args->kind, &coop) != 0)
        return;
    const ncclDevComm *comm = &args->comm;
    ncclTeam world = ncclTeamWorld(comm);
    const struct gin_mail *mail = ncclGetLocalPointer(args->window, MAIL_AT(outbox));
    bool checks = ncclCoopThreadRank(&coop) == ncclCoopSize(&coop) - 1;
    ncclGin_C net;
    ncclGinBarrierSession_C barrier;
    ncclBarrierSession_C hybrid;
    ncclGin_C_init(&net, 0, comm, block_index() + 1);
    ncclGinBarrierSessionInit(&barrier, coop, net, world, ncclDevComm_WorldGinBarrier(comm), block_index());
    ncclBarrierSessionInit(&hybrid, coop, ncclTeamLsa(comm), ncclTeamRail(comm), net,
                           ncclDevComm_HybridLsaBarrier(comm), ncclDevComm_HybridRailGinBarrier(comm), block_index(),
                           false, (ncclMultimemHandle){0});
    for (uint32_t round = args->first_round, good = 0; round < args->first_round + args->rounds; round++, good = 0) {
        send_by_gin(args, &net, coop, round);
        ncclGinWaitSignal(&net, coop, 0, world.nRanks, 64, __ATOMIC_ACQUIRE);
        good += checks ? count_letters(mail->inbox, world, round) : 0;
        ncclGinWaitSignal(&net, coop, 1, world.nRanks * AMOUNT, 16, __ATOMIC_RELAXED);
        ncclGinWaitCounter(&net, coop, 0, world.nRanks, 56, __ATOMIC_ACQUIRE);
        ncclGinBarrierSessionSync(&barrier, coop, __ATOMIC_ACQ_REL, ncclGinFencePut);
        for (int peer = 0; checks && peer < world.nRanks; peer++)
            good += mail->values[peer] == long_letter(round, peer);
        if (checks) {
            good += ncclGinReadSignal(&net, 1, 64, __ATOMIC_RELAXED) == world.nRanks * AMOUNT;
            good += ncclGinReadCounter(&net, 0, 56, __ATOMIC_RELAXED) == (uint64_t)world.nRanks;
            ncclGinResetSignal(&net, 0);
            ncclGinResetSignal(&net, 1);
            ncclGinResetCounter(&net, 0);
        }

        for (int peer = 0; peer < world.nRanks; peer++)
            ncclGinGet(&net, world, peer, args->window, MAIL_AT(outbox[world.rank]), args->window,
                       MAIL_AT(fetched[peer]), sizeof *mail->outbox, coop, false, NULL, 0);
        ncclGinFlush(&net, coop, __ATOMIC_ACQUIRE);
        good += checks ? count_letters(mail->fetched, world, round) : 0;

        /* More than a queue holds, of which only the last value stays. */
        for (int i = BURST * world.nRanks - 1; i >= 0; i--)
            ncclGinPutValue(&net, world, i % world.nRanks, args->window, MAIL_AT(fenced[world.rank]),
                            round + i / world.nRanks, 4, false, 0, ncclGinSignalInc, 0, coop, false, NULL, 0, 0);
        ncclBarrierSessionSync(&hybrid, coop, __ATOMIC_ACQ_REL, ncclGinFencePut);
        for (int peer = 0; checks && peer < world.nRanks; peer++)
            good += mail->fenced[peer] == round;
        if (checks)
            args->good[block_index()] += good;
    }
}

/* It posts as NVIDIA's headers do, which the bitcode has no call for. */
KERNEL(post_descriptor, struct post_arguments, args)
{
    const tuttiGinContext *context = args->comm.ginHandles[0];
    size_t words = TUTTI_GIN_WORDS >> args->is_short;
    for (int posted = 0; posted < args->count; posted++) {
        uint32_t number = fetch_add(&context->produced[args->peer], 1, system);
        while (number - load_relaxed(&context->consumed[args->peer], system) >= context->depth)
            spin_pause();
        uint64_t *place = (uint64_t *)context->queues + (args->peer * context->depth + number % context->depth) * words;
        for (size_t i = 0; i < words; i++)
            store_relaxed(place + i, args->descriptor.words[i] | 1, system);
    }
    if (args->awaited < 0)
        return;
    ncclGin_C net;
    ncclCoopAny thread;
    ncclCoopAnyInitThread(&thread);
    ncclGin_C_init(&net, 0, &args->comm, 0);
    ncclGinFlush(&net, thread, __ATOMIC_ACQUIRE);
    ncclGinWaitSignal(&net, thread, 0, args->awaited, 64, __ATOMIC_ACQUIRE);
}
