/* What passes between kernels and the team without a driver call: faults, progress, and the order to stop. */
#include "comm/diagnose.h"
#include "gpu/rank.h"

static const uint64_t NEWS_TIME = 500 * MILLISECOND, ABORT_TIME = 500 * MILLISECOND;

static void nap(uint64_t since)
{
    nanosleep(&(struct timespec){.tv_nsec = (long)MIN((now_ns() - since) / 8 + MICROSECOND, MILLISECOND)}, NULL);
}

static void stop_everyone(void *context)
{
    struct gpu_rank *rank = context;
    /* Sequentially consistent: the stop is there to be found before any stream gets through. */
    __atomic_store_n(&rank->board->stopped, 1, __ATOMIC_SEQ_CST);
    for (struct seat *seat = rank->board->seats; seat < rank->board->seats + rank->blank.nranks; seat++) {
        __atomic_store_n(&seat->arrived.broken, 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(&seat->released.broken, 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(&seat->bell.broken, 1, __ATOMIC_SEQ_CST);
    }
}

static bool diagnose_any_mismatch(const struct gpu_rank *rank)
{
    struct team *team = rank->team;
    for (int i = 0; i < team->nranks; i++) {
        int finder = (team->rank + i) % team->nranks;
        uint64_t mismatch = __atomic_load_n(&rank->board->seats[finder].mismatch, __ATOMIC_RELAXED);
        if (!mismatch)
            continue;
        if (finder == team->rank)
            diagnose_mismatch(team, peer_in(mismatch), mismatch >> 8);
        else
            diagnose_mismatch(team, peer_in(mismatch) == team->rank ? finder : -1, 0);
        return true;
    }
    return false;
}

void gpu_poll(struct gpu_rank *rank)
{
    struct team *team = rank->team;
    /* Acquire: a kernel's report, before its stop. */
    if (rank->relay || !__atomic_load_n(&rank->board->stopped, __ATOMIC_ACQUIRE) || team->failure ||
        diagnose_any_mismatch(rank))
        return;
    /* Another rank has failed, and its reason is on the way. */
    for (uint64_t since = now_ns(); !team->failure && now_ns() - since < NEWS_TIME;)
        nap(since);
    team_fail(team, ncclRemoteError, "another rank has stopped the communicator's GPU work");
}

static void follow_gpu(void *context)
{
    struct gpu_rank *rank = context;
    struct journal *journal = rank->team->journal;
    gpu_poll(rank);
    uint64_t submitted = rank->submitted, launched = rank->launched, completed = rank_completed(rank);
    journal_complete(journal, MAX(completed >= launched ? submitted : completed, journal->completed));

    const struct seat *seat = &rank->board->seats[rank->blank.rank];
    uint64_t waiting = __atomic_load_n(&seat->waiting, __ATOMIC_RELAXED);
    if (__atomic_load_n(&seat->arrived.open, __ATOMIC_RELAXED))
        waiting = with_peer(__atomic_load_n(&rank->board->last_round, __ATOMIC_RELAXED), SOME_PEER);
    int peer = peer_in(waiting) == SOME_PEER ? WAITING_FOR_SOMEONE : peer_in(waiting);
    journal_wait(journal, waiting && waiting == rank->last_waiting ? peer : WAITING_FOR_NOBODY);
    rank->last_waiting = waiting;
}

void health_observe(struct gpu_rank *rank)
{
    rank->observer = (struct team_observer){stop_everyone, follow_gpu, rank};
    team_observe(rank->team, &rank->observer);
    if (rank->team->failure)
        stop_everyone(rank);
}

/* A context that has broken runs nothing more. */
bool rank_is_idle(const struct gpu_rank *rank)
{
    ncclResult_t replays = rank->order.event ? runtime_event_query(&rank->gpu, rank->order.event) : ncclSuccess;
    return replays != ncclInProgress && (replays != ncclSuccess || rank_completed(rank) >= rank->launched);
}

/* After a failure the rank's own waits end at once, but its stream may be held up by other work. */
ncclResult_t gpu_drain(struct gpu_rank *rank)
{
    if (rank->relay)
        relay_drain(rank->relay);
    struct visit visit;
    TRY(visit_begin(&rank->gpu, &visit));
    for (uint64_t since = now_ns(), healthy = since; !rank_is_idle(rank) && now_ns() - healthy < ABORT_TIME;
         nap(since)) {
        gpu_poll(rank);
        if (!rank->team->failure)
            healthy = now_ns();
    }
    visit_end(&rank->gpu, visit);
    team_tick(rank->team);
    return ncclSuccess;
}
