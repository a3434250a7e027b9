#include "diag/monitor.h"
#include "base/timing.h"

#define MEAN_BETWEEN_SAMPLES (4 * MILLISECOND)

static const uint64_t period_ticks[PERIOD_LENGTHS] = {8, 160};

struct monitor *monitors;
pthread_mutex_t monitors_lock = PTHREAD_MUTEX_INITIALIZER;

static void forget_monitors(void)
{
    monitors = NULL;
    monitors_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
}

__attribute__((constructor)) static void forget_monitors_in_children(void)
{
    pthread_atfork(NULL, NULL, forget_monitors);
}

ncclResult_t monitor_open(struct team *team)
{
    int nlinks = team->nhosts > 1 || team->settings.shm_disable ? team->nranks : 0;
    struct monitor *monitor =
        TRY_ALLOC(calloc(1, sizeof *monitor + nlinks * sizeof *monitor->links), "a communicator's counters");
    uint64_t now = now_ns();
    LOCK_GUARD(&monitors_lock);
    team->recorder->counters.summary.process = team->members[team->rank].process;
    memcpy(team->recorder->counters.summary.hostname, team->members[team->rank].hostname,
           sizeof team->members->hostname);
    *monitor = (struct monitor){monitors, team, {{now}, {now}}, .census_fd = -1, .nlinks = nlinks};
    team->monitor = monitors = monitor;
    return ncclSuccess;
}

void monitor_close(struct team *team)
{
    struct monitor *monitor = team->monitor, **place = &monitors;
    if (!monitor)
        return;
    LOCK_GUARD(&monitors_lock);
    while (*place != monitor)
        place = &(*place)->next;
    *place = monitor->next;
    if (monitor->census_fd >= 0)
        close(monitor->census_fd);
    team->monitor = NULL;
    free(monitor);
}

void monitor_relabel(struct team *team)
{
    LOCK_GUARD(&monitors_lock);
    memcpy(team->recorder->label.name, team->name, TEAM_NAME_BYTES);
    team->recorder->counters.summary.global_rank = team->members[team->rank].global_rank;
    team->recorder->counters.summary.has_global_rank = team->has_global_ranks;
}

static bool matters_more(const struct link_summary *a, const struct link_summary *b)
{
    if (a->recent[1].starved_ns != b->recent[1].starved_ns)
        return a->recent[1].starved_ns > b->recent[1].starved_ns;
    return a->total.sent_bytes + a->total.received_bytes > b->total.sent_bytes + b->total.received_bytes;
}

static void list_link(struct summary *summary, const struct link_summary *link)
{
    size_t place = summary->nlinks;
    for (; place > 0 && matters_more(link, &summary->links[place - 1]); place--)
        if (place < SUMMARY_LINKS)
            summary->links[place] = summary->links[place - 1];
    if (place < SUMMARY_LINKS)
        summary->links[place] = *link;
    summary->nlinks = MIN(summary->nlinks + 1, SUMMARY_LINKS);
}

static void end_link_periods(struct monitor *monitor)
{
    struct recorder *recorder = monitor->team->recorder;
    recorder->counters.summary.nlinks = 0;
    for (int peer = 0; peer < monitor->nlinks; peer++) {
        const struct link_counters *counters = &recorder->counts[peer].link;
        struct link_period total = {counters->sent_bytes, counters->received_bytes, counters->starved_ns};
        if (!total.sent_bytes && !total.received_bytes)
            continue;
        struct link_summary *link = &monitor->links[peer];
        struct link_period last = {total.sent_bytes - link->total.sent_bytes,
                                   total.received_bytes - link->total.received_bytes,
                                   total.starved_ns - link->total.starved_ns};
        *link = (struct link_summary){peer, counters->repairs, total, {link->recent[1], last}};
        list_link(&recorder->counters.summary, link);
    }
}

void monitor_tick(struct team *team)
{
    struct monitor *monitor = team->monitor;
    struct counters *counters = &team->recorder->counters;
    struct period_start now = {now_ns(), team->recorder->issued, counters->waited_ns};
    LOCK_GUARD(&monitors_lock);
    if (team->failure && !counters->summary.failure[0])
        snprintf(counters->summary.failure, sizeof counters->summary.failure, "%s", team_failure_text(team));
    if (now.calls != monitor->calls_seen || team->recorder->completed < now.calls)
        monitor->active_at = now.at;
    monitor->calls_seen = now.calls;
    monitor->ticks++;
    for (int length = 0; length < PERIOD_LENGTHS && monitor->ticks % period_ticks[length] == 0; length++) {
        struct period *recent = counters->summary.recent[length];
        struct period_start *start = &monitor->starts[length];
        recent[0] = recent[1];
        recent[1] = (struct period){now.at - start->at, now.calls - start->calls, now.waited_ns - start->waited_ns};
        *start = now;
        if (length == PERIOD_SHORT)
            end_link_periods(monitor);
    }
}

void monitor_sample_with(struct team *team, bool (*is_waiting)(const void *context), const void *context)
{
    LOCK_GUARD(&monitors_lock);
    if (!team->monitor)
        return;
    team->monitor->is_waiting = is_waiting;
    team->monitor->context = context;
    team->monitor->sampled_at = now_ns();
}

uint64_t monitors_sample(void)
{
    bool any_active = false;
    LOCK_GUARD(&monitors_lock);
    uint64_t now = now_ns();
    for (struct monitor *monitor = monitors; monitor; monitor = monitor->next) {
        if (!monitor->is_waiting || monitor->team->failure)
            continue;
        struct recorder *recorder = monitor->team->recorder;
        /* A wait is all that shows of a graph. */
        if (monitor->is_waiting(monitor->context)) {
            counter_add(&recorder->counters.waited_ns, MIN(now - monitor->sampled_at, 2 * WATCHDOG_TICK));
            monitor->active_at = now;
        }
        monitor->sampled_at = now;
        bool stalled = recorder->waiting_for != WAITING_FOR_NOBODY && recorder->stalled_ns >= STALL_TIME;
        any_active |= now - monitor->active_at < STALL_TIME && !stalled;
    }
    /* Uneven, so that the samples do not fall in step with the job. */
    return any_active ? MEAN_BETWEEN_SAMPLES / 2 + hash_mix(1, now) % MEAN_BETWEEN_SAMPLES : UINT64_MAX;
}
