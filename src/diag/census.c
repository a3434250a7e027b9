#include "diag/census.h"
#include "base/process.h"
#include "diag/monitor.h"
#include <sys/mman.h>

/* Apart from the types of inquiry.c. */
enum { NOTE_OWN_REPORT_WANTED = 100, NOTE_ALL_REPORTS_WANTED, NOTE_REPORT };
enum { REPORT_PEERS = 1024 };

_Static_assert(sizeof(struct rank_report) + sizeof(struct snapshot) + RECORDER_ENTRIES * sizeof(struct recorder_entry) +
                       REPORT_PEERS * sizeof(struct snapshot_counts) <=
                   TEAM_NOTE_BYTES,
               "a report fits a note");

struct rank_report *report_take(const struct recorder *recorder)
{
    const struct counters *counters = &recorder->counters;
    struct snapshot *snapshot = snapshot_take(recorder, recorder->label.nranks, 1, REPORT_PEERS, STALL_TIME);
    struct rank_report *report = snapshot ? malloc(sizeof *report + snapshot_bytes(snapshot)) : NULL;
    if (report) {
        *report = (struct rank_report){.note_type = NOTE_REPORT,
                                       .attendance = CENSUS_ANSWERED,
                                       .size = sizeof *report + snapshot_bytes(snapshot),
                                       .label = recorder->label,
                                       .calls = recorder->issued,
                                       .bytes = counters->bytes,
                                       .waited_ns = counters->waited_ns,
                                       .errors = counters->refused_calls + (snapshot->state == RANK_FAILED),
                                       .summary = counters->summary};
        memcpy(report + 1, snapshot, snapshot_bytes(snapshot));
    }
    free(snapshot);
    return report;
}

static void send_report(struct team *team, int to, const struct recorder *recorder)
{
    struct rank_report *report = report_take(recorder);
    if (report)
        team_send_hint(team, to, report, report->size);
    free(report);
}

/* The report that was asked for comes last, so it marks the end of the answer. */
static void answer(struct team *team, int to, bool all_wanted)
{
    for (const struct monitor *other = monitors; other && all_wanted; other = other->next)
        if (other->team != team)
            send_report(team, to, other->team->recorder);
    /* Each rank speaks for the stopped ranks that follow it on its host. */
    for (int i = 1; i < team->nlocal; i++) {
        const struct recorder *next = recorder_at(team->recorders, team->nranks, (team->local_rank + i) % team->nlocal);
        if (next->heartbeat + STALL_TIME > now_ns())
            break;
        send_report(team, to, next);
    }
    send_report(team, to, team->recorder);
}

/* A file that cannot grow is dropped, since all after a part of a report would be misread. */
static void append(struct monitor *monitor, const void *report, size_t size)
{
    sigset_t before = write_signals_hold();
    if (monitor->census_fd >= 0 && write(monitor->census_fd, report, size) != (ssize_t)size) {
        close(monitor->census_fd);
        monitor->census_fd = -1;
    }
    write_signals_drop(&before);
}

bool census_hear(struct team *team, int from, const void *note, size_t size)
{
    uint32_t type = 0;
    if (size >= sizeof type)
        memcpy(&type, note, sizeof type);
    if (type < NOTE_OWN_REPORT_WANTED || type > NOTE_REPORT)
        return false;
    LOCK_GUARD(&monitors_lock);
    if (team->monitor && type == NOTE_REPORT)
        append(team->monitor, note, size);
    else if (team->monitor)
        answer(team, from, type == NOTE_ALL_REPORTS_WANTED);
    return true;
}

/* Says who the ranks are, in case they do not answer. */
static void append_members(struct team *team)
{
    for (int rank = 0; rank < team->nranks; rank++) {
        const struct member *member = &team->members[rank];
        struct rank_report report = {.attendance = team_find_gone(team, &rank, 1) < 0 ? CENSUS_SILENT : CENSUS_GONE,
                                     .size = sizeof report,
                                     .label = team->recorder->label,
                                     .summary = {member->process, team->has_global_ranks, member->global_rank}};
        report.label.rank = rank;
        report.label.pid = member->pid;
        report.label.device = member->device;
        memcpy(report.summary.hostname, member->hostname, sizeof member->hostname);
        append(team->monitor, &report, sizeof report);
    }
}

/* Only through one team do ranks report on their others, or the answers would grow with the square of their number. */
static bool is_largest(const struct team *team)
{
    for (const struct monitor *other = monitors; other; other = other->next)
        if (other->team->nranks > team->nranks || (other->team->nranks == team->nranks && other->team->job < team->job))
            return false;
    return true;
}

void census_tick(struct team *team)
{
    struct monitor *monitor = team->monitor;
    struct counters *counters = &team->recorder->counters;
    uint64_t wanted = counters->census_wanted;
    bool begins = wanted != counters->census_begun;
    if (!begins && monitor->census_fd < 0)
        return;
    LOCK_GUARD(&monitors_lock);
    if (monitor->census_fd >= 0 && (begins || now_ns() - monitor->census_at > LINGER_TIME)) {
        close(monitor->census_fd);
        monitor->census_fd = -1;
    }
    if (!begins)
        return;
    reserve_standard_descriptors();
    counters->census_fd = monitor->census_fd = memfd_create(CENSUS_FILE, MFD_CLOEXEC);
    monitor->census_at = now_ns();
    append_members(team);
    counters->census_begun = wanted;
    uint32_t question = is_largest(team) ? NOTE_ALL_REPORTS_WANTED : NOTE_OWN_REPORT_WANTED;
    team_send_hint(team, EVERYONE, &question, sizeof question);
}
