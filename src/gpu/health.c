#include "base/log.h"
#include "base/timing.h"
#include "diag/diagnose.h"
#include "diag/monitor.h"
#include "gpu/proxy/net.h"
#include "gpu/rank.h"

static void stop_everyone(void *context)
{
    struct gpu_rank *rank = context;
    /* Sequentially consistent: the stop is there to be found before any stream gets through. */
    __atomic_store_n(&rank->page->stopped, 1, __ATOMIC_SEQ_CST);
    for (struct rank_status *status = rank->page->ranks; status < rank->page->ranks + rank->blank.nranks; status++) {
        __atomic_store_n(&status->turn.broken, 1, __ATOMIC_SEQ_CST);
        __atomic_store_n(&status->doorbell.broken, 1, __ATOMIC_SEQ_CST);
    }
}

static bool diagnose_any_mismatch(const struct gpu_rank *rank)
{
    struct team *team = rank->team;
    for (int i = 0; i < rank->blank.nranks; i++) {
        int finder = (rank->blank.rank + i) % rank->blank.nranks;
        uint64_t mismatch = __atomic_load_n(&rank->page->ranks[finder].mismatch, __ATOMIC_RELAXED);
        if (!mismatch)
            continue;
        if (i == 0)
            diagnose_mismatch(team, peer_in(mismatch), mismatch >> PEER_BITS);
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
    if (rank->proxy || !__atomic_load_n(&rank->page->stopped, __ATOMIC_ACQUIRE) || team->failure ||
        diagnose_any_mismatch(rank))
        return;
    if (!team_adopt_local_failure(team))
        team_fail(team, ncclRemoteError, "another rank has stopped the communicator's GPU work");
}

/* Kernels that spin count their calls in GPU memory only. False if the last fetch has yet to end. */
static bool fetch_progress(const struct gpu_rank *rank)
{
    int self = rank->blank.rank;
    return rank->path == GPU_PATH_SPIN && runtime_stream_query(&rank->gpu, rank->stream) == ncclSuccess &&
           runtime_copy(&rank->gpu, &device_status(rank, self)->fetched, &rank_arena(rank, self)->completed,
                        sizeof(uint64_t), rank->stream) == ncclSuccess;
}

/* The watchdog makes no driver call itself, since that may block for as long as the job is stuck. */
static void *fetch_on_request(void *argument)
{
    struct gpu_rank *rank = argument;
    for (uint64_t last_began = 0; sem_wait(&rank->health.fetch_wanted), rank->health.has_fetcher;) {
        uint64_t now = now_ns();
        GPU_VISIT(&rank->gpu);
        if (visit.result == ncclSuccess && fetch_progress(rank)) {
            rank->health.fetched_as_of = last_began;
            last_began = now;
        }
    }
    return NULL;
}

static uint64_t fresh_completed(struct gpu_rank *rank, uint64_t launched)
{
    uint64_t known = rank_completed(rank);
    if (known >= launched || !rank->health.has_fetcher)
        return known;
    sem_post(&rank->health.fetch_wanted);
    for (uint64_t since = now_ns(); rank_completed(rank) == known && now_ns() - since < MILLISECOND;)
        back_off(since);
    return rank_completed(rank);
}

static void follow_gpu(void *context)
{
    struct gpu_rank *rank = context;
    struct recorder *recorder = rank->team->recorder;
    gpu_poll(rank);
    uint64_t now = now_ns(), as_of = rank->health.fetched_as_of;
    uint64_t submitted = rank->submitted, launched = rank->launched, completed = fresh_completed(rank, launched);
    recorder_complete(recorder, MAX(completed >= launched ? submitted : completed, recorder->completed));
    bool is_exact = completed >= launched || !rank->health.has_fetcher;
    rank->health.known_at = is_exact ? now : MAX(as_of, rank->health.known_at);
    recorder->completed_as_of = is_exact ? 0 : rank->health.known_at;

    const struct rank_status *status = &rank->page->ranks[rank->blank.rank];
    uint64_t waiting = __atomic_load_n(&status->waiting, __ATOMIC_RELAXED);
    if (__atomic_load_n(&status->turn.open, __ATOMIC_RELAXED) & (OPEN_TO_LEADER | BEING_SERVED))
        waiting = with_peer(__atomic_load_n(&rank->page->last_round, __ATOMIC_RELAXED), SOME_PEER);
    int peer = peer_in(waiting) == SOME_PEER ? WAITING_FOR_SOMEONE : peer_in(waiting);
    recorder_wait(recorder, waiting && waiting == rank->health.last_waiting ? peer : WAITING_FOR_NOBODY);
    rank->health.last_waiting = waiting;
}

static bool gpu_is_waiting(const void *context)
{
    const struct gpu_rank *rank = context;
    const struct rank_status *status = &rank->page->ranks[rank->blank.rank];
    return __atomic_load_n(&status->waiting, __ATOMIC_RELAXED) ||
           __atomic_load_n(&status->turn.open, __ATOMIC_RELAXED) & OPEN_TO_LEADER;
}

ncclResult_t health_start(struct gpu_rank *rank)
{
    if (rank->path == GPU_PATH_SPIN) {
        rank->health.known_at = now_ns();
        sem_init(&rank->health.fetch_wanted, 0, 0);
        rank->health.has_fetcher = true;
        ncclResult_t result = thread_start(&rank->health.fetcher, "tutti-gpu", fetch_on_request, rank);
        rank->health.has_fetcher = result == ncclSuccess;
        TRY(result);
    }
    team_observe(rank->team, &(struct team_observer){stop_everyone, follow_gpu, rank});
    monitor_sample_with(rank->team, gpu_is_waiting, rank);
    return ncclSuccess;
}

void health_stop(struct gpu_rank *rank)
{
    team_observe(rank->team, NULL);
    monitor_sample_with(rank->team, NULL, NULL);
    /* A graph that is replayed from now on has no proxy. */
    if (rank->fifos.proxy && rank->blank.nranks == 1)
        stop_everyone(rank);
    if (atomic_exchange(&rank->health.has_fetcher, false)) {
        sem_post(&rank->health.fetch_wanted);
        pthread_join(rank->health.fetcher, NULL);
    }
}

bool rank_is_idle(const struct gpu_rank *rank)
{
    ncclResult_t state = rank->order.event ? runtime_event_query(&rank->gpu, rank->order.event) : ncclSuccess;
    if (state == ncclSuccess && rank->stream)
        state = runtime_stream_query(&rank->gpu, rank->stream);
    /* A context that has broken runs nothing more. */
    if (state != ncclSuccess || rank_completed(rank) >= rank->launched)
        return state != ncclInProgress;
    fetch_progress(rank);
    return false;
}

/* A send that ran ahead has ended for the recorder, so the watchdog cannot speak for it. */
static void flush_sends(const struct gpu_rank *rank)
{
    static const char text[] = "%s is still holding sends that no peer has received";
    struct team *team = rank->team;
    uint64_t timeout = team->settings.timeout ?: UINT64_MAX, warn_after = team->settings.warn_after ?: UINT64_MAX;
    char self[RANK_TEXT_BYTES];
    if (warn_after < timeout && !net_proxy_flush(rank->fifos.proxy, warn_after) && !team->failure)
        log_notice(text, team_describe(team, team->rank, self));
    if (!net_proxy_flush(rank->fifos.proxy, timeout) && !team->failure)
        team_fail(team, ncclTimeout, text, team_describe(team, team->rank, self));
}

/* After a failure the rank's own waits end at once, but its stream may be held up by other work. */
ncclResult_t gpu_drain(struct gpu_rank *rank)
{
    if (rank->proxy)
        proxy_drain(rank->proxy);
    struct visit visit;
    TRY(visit_begin(&rank->gpu, &visit));
    for (uint64_t since = now_ns(), healthy = since; !rank_is_idle(rank) && now_ns() - healthy < GRACE_TIME;
         back_off(since)) {
        gpu_poll(rank);
        if (!rank->team->failure)
            healthy = now_ns();
    }
    visit_end(&rank->gpu, visit);
    flush_sends(rank);
    team_tick(rank->team);
    return ncclSuccess;
}
