/* The watchdog: a thread that looks at every team a few times a second, and inquires into those that do not move. */
#include "base/log.h"
#include "diag/audit.h"
#include "diag/census.h"
#include "diag/diagnose.h"
#include "diag/inquiry.h"
#include "diag/monitor.h"
#include "diag/trace.h"

#define LONGEST_BETWEEN_LOOKS (8 * SECOND)

struct watchdog {
    struct watchdog *next;
    struct team *team;
    pid_t pid;
    struct stopwatch clock;
    uint64_t inquiries, quiet_ticks; /* how many the host had seen at the last tick, and for how long no more */
    struct audit audit;
    struct stall {
        bool pending;
        bool warned;       /* of the ranks that it waits for, by this rank or another */
        uint64_t warnings; /* how many the host had seen when it began */
        uint64_t looked;   /* how long it had lasted at the last inquiry */
        int turns_missed;
        unsigned departures;
        uint64_t round, asked_at; /* of the inquiry under way, or 0 */
    } stall;
};

static struct {
    pthread_mutex_t thread_lock; /* held to start or end the thread, and taken before `lock` */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    struct watchdog *watchdogs, *current; /* the thread runs while there are watchdogs */
} shared_thread = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static bool has_passed(uint64_t limit, uint64_t stalled_ns)
{
    return limit > 0 && stalled_ns >= limit;
}

static bool warning_is_due(const struct watchdog *watchdog, uint64_t stalled_ns)
{
    return has_passed(watchdog->team->settings.warn_after, stalled_ns) && !watchdog->stall.warned;
}

/* Hosts whose inquiries cross would all warn before they heard of each other's warnings, so the lowest rank does. */
static bool must_give_way(const struct watchdog *watchdog)
{
    return inquiry_lower_rank_asked_at(watchdog->team) + WATCHDOG_TICK / 2 > watchdog->stall.asked_at;
}

/* A warning that came during this stall speaks for it only if it named the same ranks. */
static void warn_once(struct watchdog *watchdog, const struct survey *survey, const char *text)
{
    struct stall *stall = &watchdog->stall;
    bool is_news = inquiry_is_news(survey, stall->warnings);
    stall->warned = !is_news || !must_give_way(watchdog);
    if (is_news && stall->warned && inquiry_claim_warning(watchdog->team, survey, stall->warnings))
        log_notice("%s", text);
}

/* Without `everyone_asked`, a missing snapshot says nothing of its rank. */
static void judge(struct watchdog *watchdog, uint64_t round, bool everyone_asked)
{
    struct team *team = watchdog->team;
    struct survey survey;
    if (!inquiry_survey(team, round, &survey))
        return;
    uint64_t stalled_ns = survey.of[team->rank]->stalled_ns;
    bool timed_out = has_passed(team->settings.timeout, stalled_ns);
    char text[ERROR_TEXT_BYTES];
    if (verdict_mismatch(&survey, text) || (everyone_asked && verdict_deadlock(&survey, text))) {
        team_fail(team, ncclInvalidUsage, "%s", text);
    } else if (verdict_rank_left(&survey, text)) {
        team_fail(team, ncclRemoteError, "%s", text);
    } else if (everyone_asked && (timed_out || warning_is_due(watchdog, stalled_ns)) && verdict_late(&survey, text)) {
        if (timed_out)
            team_fail(team, ncclTimeout, "Timed out because %s", text);
        else
            warn_once(watchdog, &survey, text);
    }
    survey_free(&survey);
}

/* An inquiry costs a note from every rank, so ranks take turns: a host must have had a tick or two without one, from
 * any host. In a large team, each tick that passes with no inquiry doubles the share of ranks that may try. */
static bool take_turn(struct watchdog *watchdog, uint64_t now, bool urgent)
{
    struct team *team = watchdog->team;
    uint64_t last = watchdog->inquiries;
    if (watchdog->quiet_ticks < (urgent ? 1 : 2)) {
        watchdog->stall.turns_missed = 0;
        return false;
    }
    if (hash_mix(team->job + team->rank, now) % team->nranks >= UINT64_C(32) << watchdog->stall.turns_missed) {
        watchdog->stall.turns_missed++;
        return false;
    }
    return atomic_compare_exchange_strong(&team->recorders->host_inquiries, &last, last + 1);
}

/* Looks come at doubling intervals, and at once when the warning or the timeout falls due. */
static void inquire(struct watchdog *watchdog, uint64_t now, uint64_t stalled_ns)
{
    struct team *team = watchdog->team;
    struct stall *stall = &watchdog->stall;
    bool timeout_is_new = has_passed(team->settings.timeout, stalled_ns) && stall->looked < team->settings.timeout;
    bool urgent = timeout_is_new || (warning_is_due(watchdog, stalled_ns) && stall->looked < team->settings.warn_after);
    uint64_t first_look = WATCHDOG_TICK + (team->nhosts > 1 ? team->nranks * MILLISECOND : 0);
    uint64_t next_look = stall->looked + MAX(first_look, MIN(stall->looked / 2, LONGEST_BETWEEN_LOOKS));
    if (!stall->round && (urgent || stalled_ns >= next_look) && take_turn(watchdog, now, urgent)) {
        stall->round = inquiry_ask(team, EVERYONE);
        stall->asked_at = now;
    }
    if (stall->round && (inquiry_answered(team, EVERYONE, stall->round) || now > stall->asked_at + REPLY_TIME)) {
        judge(watchdog, stall->round, true);
        stall->round = 0;
        /* One that gave way looks again, in case the other had no warning to give. */
        if (!warning_is_due(watchdog, stalled_ns) || !must_give_way(watchdog))
            stall->looked = stalled_ns;
    }
}

static void tick(struct watchdog *watchdog)
{
    struct team *team = watchdog->team;
    struct recorder *recorder = team->recorder;
    recorder->heartbeat = now_ns();
    team_tick_unless_ticking(team);
    if (recorder->trace)
        trace_flush(recorder->trace);
    uint64_t before = watchdog->clock.elapsed, elapsed = stopwatch_read(&watchdog->clock) - before;
    uint64_t now = watchdog->clock.read_at, inquiries = team->recorders->host_inquiries;
    watchdog->quiet_ticks = inquiries == watchdog->inquiries ? watchdog->quiet_ticks + 1 : 0;
    watchdog->inquiries = inquiries;
    audit_tick(&watchdog->audit, team);
    monitor_tick(team);
    census_tick(team);

    uint32_t active = RANK_ACTIVE;
    if (team->failure)
        atomic_compare_exchange_strong(&recorder->state, &active, RANK_FAILED);
    uint64_t position = recorder_position(recorder);
    bool pending = recorder->state == RANK_ACTIVE &&
                   (recorder->completed < recorder->issued || recorder->waiting_for != WAITING_FOR_NOBODY);
    if (pending != watchdog->stall.pending || position != recorder->stalled_at) {
        watchdog->stall = (struct stall){pending, .warnings = team->recorders->host_warnings};
        recorder->stalled_ns = 0;
        recorder->stalled_at = position;
    } else {
        recorder->stalled_ns += elapsed;
    }
    /* Only a rank that may inquire, or answer for its host, needs to know who is stopped. */
    if (pending || team->nhosts > 1)
        inquiry_tick(team, elapsed);
    if (!pending)
        return;
    unsigned departures = inquiry_departures(team);
    bool in_graph = recorder->completed == recorder->issued;
    if (departures != watchdog->stall.departures || (departures > 0 && in_graph))
        judge(watchdog, UINT64_MAX, false);
    watchdog->stall.departures = departures;
    if (!team->failure)
        inquire(watchdog, now, recorder->stalled_ns);
}

static void *run_watchdogs(void *unused)
{
    pthread_mutex_lock(&shared_thread.lock);
    while (shared_thread.watchdogs) {
        /* The lock is let go for each tick, which may take a while; `current` keeps that watchdog in the list. */
        for (shared_thread.current = shared_thread.watchdogs; shared_thread.current;
             shared_thread.current = shared_thread.current->next) {
            pthread_mutex_unlock(&shared_thread.lock);
            tick(shared_thread.current);
            pthread_mutex_lock(&shared_thread.lock);
        }
        pthread_cond_broadcast(&shared_thread.changed);
        for (uint64_t now = now_ns(), due = now + WATCHDOG_TICK; shared_thread.watchdogs && now < due; now = now_ns()) {
            uint64_t until_sample = monitors_sample();
            condition_wait_for(&shared_thread.changed, &shared_thread.lock, MIN(until_sample, due - now));
        }
    }
    pthread_mutex_unlock(&shared_thread.lock);
    return unused;
}

static void leave(struct team *team)
{
    team_tell_cause_of_leaving(team);
    team->recorder->heartbeat = now_ns();
    team->recorder->state = team->failure ? RANK_FAILED : RANK_LEFT;
    inquiry_send_final(team);
}

/* A call that had ended, but was left on record as pending, would fail the peers that have yet to end it. */
static void await_fresh_count(struct team *team)
{
    uint64_t since = now_ns();
    for (team_tick(team);
         team->recorder->completed_as_of && team->recorder->completed_as_of < since && now_ns() - since < REPLY_TIME;
         team_tick(team))
        usleep(1000);
}

/* A process may exit without destroying its communicators, and its peers must still learn how far it got. */
static void leave_at_exit(void)
{
    LOCK_GUARD(&shared_thread.lock);
    for (struct watchdog *watchdog = shared_thread.watchdogs; watchdog; watchdog = watchdog->next) {
        await_fresh_count(watchdog->team);
        leave(watchdog->team);
        if (watchdog->team->recorder->trace)
            trace_flush(watchdog->team->recorder->trace);
    }
}

/* A forked child has no watchdog thread, and is no member of its parent's teams. */
static void forget_in_child(void)
{
    shared_thread =
        (typeof(shared_thread)){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    trace_forget();
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(leave_at_exit);
}

static ncclResult_t enlist(struct watchdog *watchdog)
{
    pthread_mutex_lock(&shared_thread.thread_lock);
    pthread_mutex_lock(&shared_thread.lock);
    ncclResult_t result =
        shared_thread.watchdogs ? ncclSuccess : thread_start(&shared_thread.thread, "tutti-watch", run_watchdogs, NULL);
    if (result == ncclSuccess) {
        watchdog->next = shared_thread.watchdogs;
        shared_thread.watchdogs = watchdog;
    }
    pthread_mutex_unlock(&shared_thread.lock);
    pthread_mutex_unlock(&shared_thread.thread_lock);
    return result;
}

static void delist(struct watchdog *watchdog)
{
    pthread_mutex_lock(&shared_thread.thread_lock);
    pthread_mutex_lock(&shared_thread.lock);
    while (shared_thread.current == watchdog)
        pthread_cond_wait(&shared_thread.changed, &shared_thread.lock);
    struct watchdog **place = &shared_thread.watchdogs;
    while (*place && *place != watchdog)
        place = &(*place)->next;
    bool was_last = *place && shared_thread.watchdogs == watchdog && !watchdog->next;
    if (*place)
        *place = watchdog->next;
    pthread_cond_broadcast(&shared_thread.changed);
    pthread_mutex_unlock(&shared_thread.lock);
    if (was_last)
        pthread_join(shared_thread.thread, NULL);
    pthread_mutex_unlock(&shared_thread.thread_lock);
}

ncclResult_t watchdog_start(struct team *team)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    struct watchdog *watchdog = malloc(sizeof *watchdog);
    recorder_open(team);
    ncclResult_t result = watchdog ? inquiry_open(team) : fail_errno("cannot allocate a communicator's watchdog");
    if (result != ncclSuccess) {
        free(watchdog);
        return result;
    }
    *watchdog = (struct watchdog){.team = team, .pid = getpid(), .clock = {now_ns()}};
    team->watchdog = watchdog;
    TRY(monitor_open(team));
    TRY(trace_open(team));
    return enlist(watchdog);
}

ncclResult_t diagnose_last_audit(struct team *team)
{
    return team->watchdog && team->recorder->collectives ? audit_finish(&team->watchdog->audit, team) : ncclSuccess;
}

void watchdog_stop(struct team *team)
{
    struct watchdog *watchdog = team->watchdog;
    if (!watchdog || watchdog->pid != getpid())
        return;
    delist(watchdog);
    if (!team->failure)
        recorder_complete(team->recorder, team->recorder->issued); /* the engine has drained */
    leave(team);
    trace_close(team);
    inquiry_close(team);
    monitor_close(team);
    team->watchdog = NULL;
    free(watchdog);
}
