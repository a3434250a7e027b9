/* One thread looks at every team of the process a few times a second, and inquires into those that do not move. */
#include "base/log.h"
#include "diag/diagnose.h"
#include "diag/inquiry.h"
#include "diag/trace.h"
#include <stdlib.h>
#include <unistd.h>

/* Time in which the whole process stood still, as after Ctrl-Z, makes no rank late. */
#define LONGEST_TICK (5 * WATCH_TICK)
#define LONGEST_BETWEEN_LOOKS (8 * SECOND)

static struct {
    pthread_mutex_t thread_lock; /* held to start or end the thread, and taken before `lock` */
    pthread_mutex_t lock;
    pthread_cond_t changed;
    pthread_t thread;
    struct team_watch *watches, *current; /* the thread runs while there are watches */
} watcher = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static bool has_passed(uint64_t limit, uint64_t stalled_ns)
{
    return limit > 0 && stalled_ns >= limit;
}

/* Some rank has warned since this stall began. */
static bool warning_was_given(const struct team_watch *watch)
{
    return watch->team->journals->host_warned_at > watch->stall.began;
}

static bool warning_is_due(const struct team_watch *watch, uint64_t stalled_ns)
{
    return has_passed(watch->team->settings.warn_after, stalled_ns) && !warning_was_given(watch);
}

/* Hosts whose inquiries cross would all warn before they heard of each other's warnings, so the lowest rank does. */
static bool must_give_way(const struct team_watch *watch)
{
    return watch->lower_rank_asked_at + WATCH_TICK / 2 > watch->stall.asked_at;
}

static void warn_once(struct team_watch *watch, const char *text)
{
    if (atomic_exchange(&watch->team->journals->host_warned_at, now_ns()) > watch->stall.began)
        return;
    inquiry_tell_warned(watch->team);
    log_notice("%s", text);
}

/* Without `everyone_asked`, a missing snapshot says nothing of its rank. */
static void judge(struct team_watch *watch, uint64_t round, bool everyone_asked)
{
    struct team *team = watch->team;
    struct survey survey;
    if (!inquiry_survey(team, round, &survey))
        return;
    uint64_t stalled_ns = survey.of[team->rank]->stalled_ns;
    bool timed_out = has_passed(team->settings.timeout, stalled_ns);
    char text[ERROR_TEXT_BYTES];
    if (verdict_mismatch(&survey, text) || (everyone_asked && verdict_deadlock(&survey, text))) {
        team_fail(team, ncclInvalidUsage, "%s", text);
    } else if (verdict_deserted(&survey, text)) {
        team_fail(team, ncclRemoteError, "%s", text);
    } else if (everyone_asked && (timed_out || warning_is_due(watch, stalled_ns)) && verdict_late(&survey, text)) {
        if (timed_out)
            team_fail(team, ncclTimeout, "%s", text);
        else if (!must_give_way(watch))
            warn_once(watch, text);
    }
    survey_free(&survey);
}

/* An inquiry costs a note from every rank, so ranks take turns: one a tick on a host, and a question from another host
 * uses up the turn. In a large team, each tick that passes with no inquiry doubles the share of ranks that may try. */
static bool take_turn(struct team_watch *watch, uint64_t now, bool urgent)
{
    struct team *team = watch->team;
    uint64_t last = team->journals->host_inquired_at;
    if (now < last + (urgent ? WATCH_TICK / 2 : WATCH_TICK)) {
        watch->stall.turns_missed = 0;
        return false;
    }
    if (hash_mix(team->job + team->rank, now) % team->nranks >= UINT64_C(32) << watch->stall.turns_missed) {
        watch->stall.turns_missed++;
        return false;
    }
    return atomic_compare_exchange_strong(&team->journals->host_inquired_at, &last, now);
}

/* Looks come at doubling intervals, and at once when the warning or the timeout falls due. */
static void inquire(struct team_watch *watch, uint64_t now, uint64_t stalled_ns)
{
    struct team *team = watch->team;
    struct stall *stall = &watch->stall;
    bool timeout_is_new = has_passed(team->settings.timeout, stalled_ns) && stall->looked < team->settings.timeout;
    bool urgent = timeout_is_new || (warning_is_due(watch, stalled_ns) && stall->looked < team->settings.warn_after);
    uint64_t first_look = WATCH_TICK + (team->nhosts > 1 ? team->nranks * MILLISECOND : 0);
    uint64_t next_look = stall->looked + MAX(first_look, MIN(stall->looked / 2, LONGEST_BETWEEN_LOOKS));
    if (!stall->round && (urgent || stalled_ns >= next_look) && take_turn(watch, now, urgent)) {
        stall->round = inquiry_ask(team, EVERYONE);
        stall->asked_at = now;
    }
    if (stall->round && (inquiry_answered(team, EVERYONE, stall->round) || now > stall->asked_at + INQUIRY_PATIENCE)) {
        judge(watch, stall->round, true);
        stall->round = 0;
        /* One that gave way looks again, in case the other had no warning to give. */
        if (!warning_is_due(watch, stalled_ns) || !must_give_way(watch))
            stall->looked = stalled_ns;
    }
}

static void tick(struct team_watch *watch)
{
    struct team *team = watch->team;
    struct journal *journal = team->journal;
    journal->heartbeat = now_ns();
    team_tick_unless_ticking(team);
    if (journal->trace)
        trace_flush(journal->trace);
    uint64_t now = now_ns(), elapsed = MIN(now - watch->ticked_at, LONGEST_TICK);
    watch->ticked_at = now;

    inquiry_publish(watch);
    diagnose_audit(team);

    uint32_t member = STANDING_MEMBER;
    if (team->failure)
        atomic_compare_exchange_strong(&journal->standing, &member, STANDING_FAILED);
    uint64_t position = journal_position(journal);
    bool pending = journal->standing == STANDING_MEMBER &&
                   (journal->completed < journal->issued || journal->waiting_for != WAITING_FOR_NOBODY);
    if (pending != (watch->stall.began != 0) || position != journal->stalled_at) {
        watch->stall = (struct stall){.began = pending ? now : 0};
        journal->stalled_ns = 0;
        journal->stalled_at = position;
    } else {
        journal->stalled_ns += elapsed;
    }
    if (!pending)
        return;
    unsigned departures = watch->departures;
    bool in_graph = journal->completed == journal->issued;
    if (departures != watch->stall.departures || (departures > 0 && in_graph))
        judge(watch, UINT64_MAX, false);
    watch->stall.departures = departures;
    if (!team->failure)
        inquire(watch, now, journal->stalled_ns);
}

static void *run_watcher(void *unused)
{
    pthread_mutex_lock(&watcher.lock);
    while (watcher.watches) {
        /* The lock is let go for each tick, which may take a while; `current` keeps that watch in the list. */
        for (watcher.current = watcher.watches; watcher.current; watcher.current = watcher.current->next) {
            pthread_mutex_unlock(&watcher.lock);
            tick(watcher.current);
            pthread_mutex_lock(&watcher.lock);
        }
        pthread_cond_broadcast(&watcher.changed);
        uint64_t due = now_ns() + WATCH_TICK;
        struct timespec until = {(time_t)(due / SECOND), (long)(due % SECOND)};
        while (watcher.watches && now_ns() < due)
            pthread_cond_clockwait(&watcher.changed, &watcher.lock, CLOCK_MONOTONIC, &until);
    }
    pthread_mutex_unlock(&watcher.lock);
    return unused;
}

static void leave(struct team *team)
{
    team->journal->heartbeat = now_ns();
    team->journal->standing = team->failure ? STANDING_FAILED : STANDING_LEFT;
    inquiry_farewell(team);
}

/* A process may exit without destroying its communicators, and its peers must still learn how far it got. */
static void leave_at_exit(void)
{
    pthread_mutex_lock(&watcher.lock);
    for (struct team_watch *watch = watcher.watches; watch; watch = watch->next) {
        team_tick(watch->team);
        leave(watch->team);
        if (watch->team->journal->trace)
            trace_flush(watch->team->journal->trace);
    }
    pthread_mutex_unlock(&watcher.lock);
}

/* A forked child has no watch thread, and is no member of its parent's teams. */
static void forget_in_child(void)
{
    watcher = (typeof(watcher)){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
    trace_forget();
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(leave_at_exit);
}

static ncclResult_t enlist(struct team_watch *watch)
{
    pthread_mutex_lock(&watcher.thread_lock);
    pthread_mutex_lock(&watcher.lock);
    ncclResult_t result =
        watcher.watches ? ncclSuccess : thread_start(&watcher.thread, "tutti-watch", run_watcher, NULL);
    if (result == ncclSuccess) {
        watch->next = watcher.watches;
        watcher.watches = watch;
    }
    pthread_mutex_unlock(&watcher.lock);
    pthread_mutex_unlock(&watcher.thread_lock);
    return result;
}

static void delist(struct team_watch *watch)
{
    pthread_mutex_lock(&watcher.thread_lock);
    pthread_mutex_lock(&watcher.lock);
    while (watcher.current == watch)
        pthread_cond_wait(&watcher.changed, &watcher.lock);
    struct team_watch **place = &watcher.watches;
    while (*place && *place != watch)
        place = &(*place)->next;
    bool was_last = *place && watcher.watches == watch && !watch->next;
    if (*place)
        *place = watch->next;
    pthread_cond_broadcast(&watcher.changed);
    pthread_mutex_unlock(&watcher.lock);
    if (was_last)
        pthread_join(watcher.thread, NULL);
    pthread_mutex_unlock(&watcher.thread_lock);
}

ncclResult_t watch_start(struct team *team)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    struct team_watch *watch = calloc(1, sizeof *watch);
    if (!watch)
        return fail_errno("cannot allocate a communicator's watch");
    *watch = (struct team_watch){.team = team, .pid = getpid(), .ticked_at = now_ns()};
    team->watch = watch;
    journal_open(team);
    inquiry_open(watch);
    TRY(trace_open(team));
    return enlist(watch);
}

void watch_stop(struct team *team)
{
    struct team_watch *watch = team->watch;
    if (!watch || watch->pid != getpid())
        return;
    delist(watch);
    if (!team->failure)
        journal_complete(team->journal, team->journal->issued); /* the engine has drained */
    leave(team);
    trace_close(team);
    inquiry_close(watch);
    team->watch = NULL;
    free(watch);
}
