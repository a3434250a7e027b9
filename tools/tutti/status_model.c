/* Checks the ranks' reports, and files them by communicator and rank. */
#include "common/tool.h"
#include "status.h"
#include "utf8.h"

static bool is_sound(const struct rank_report *report)
{
    int nranks = report->label.nranks;
    bool sound = nranks <= MAX_RANKS && report->label.rank >= 0 && report->label.rank < nranks &&
                 report->attendance <= CENSUS_ANSWERED && report->summary.nlinks <= SUMMARY_LINKS;
    for (size_t i = 0; sound && i < report->summary.nlinks; i++)
        sound = report->summary.links[i].peer >= 0 && report->summary.links[i].peer < nranks;
    return sound;
}

static struct seen_comm *find_comm(struct status *status, const struct recorder_label *label)
{
    FOR_COMMS(comm, status) {
        if (comm->label.job == label->job && comm->label.nranks == label->nranks)
            return comm;
    }
    struct seen_comm *comm = allocate(1, sizeof *comm);
    comm->label = *label;
    comm->ranks = allocate(label->nranks, sizeof *comm->ranks);
    FOR_RANKS(rank, comm) {
        rank->comm = comm;
        rank->report.label.rank = (int)(rank - comm->ranks);
    }
    status->comms = reallocarray(status->comms, status->ncomms + 1, sizeof(struct seen_comm *));
    if (!status->comms)
        die("out of memory");
    return status->comms[status->ncomms++] = comm;
}

struct seen_rank *status_add(struct status *status, const void *bytes, size_t size)
{
    struct rank_report report;
    if (size < sizeof report)
        return NULL;
    memcpy(&report, bytes, sizeof report);
    if (!is_sound(&report))
        return NULL;
    make_utf8(report.label.name, sizeof report.label.name);
    make_utf8(report.summary.hostname, sizeof report.summary.hostname);
    make_utf8(report.summary.failure, sizeof report.summary.failure);
    struct seen_rank *rank = &find_comm(status, &report.label)->ranks[report.label.rank];
    if (report.attendance <= rank->report.attendance)
        return NULL;
    if (report.attendance == CENSUS_ANSWERED) {
        rank->snapshot = snapshot_copy((const char *)bytes + sizeof report, size - sizeof report, report.label.nranks);
        if (!rank->snapshot)
            return NULL;
        rank->comm->nanswered++;
    }
    rank->report = report;
    return rank;
}

void status_free(struct status *status)
{
    FOR_COMMS(comm, status) {
        FOR_RANKS(rank, comm)
            free(rank->snapshot);
        findings_free(&comm->findings);
        free(comm->ranks);
        free(comm);
    }
    free(status->comms);
}

const char *rank_state(const struct seen_rank *rank)
{
    const struct snapshot *snapshot = rank->snapshot;
    if (!snapshot)
        return rank->report.attendance == CENSUS_GONE ? "gone" : "silent";
    if (snapshot->state == RANK_LEFT)
        return "left";
    if (rank->is_dead)
        return "dead";
    if (snapshot->state == RANK_FAILED)
        return "failed";
    if (snapshot->stopped)
        return "stopped";
    if (snapshot->completed == snapshot->issued && !snapshot->waiting)
        return "idle";
    return snapshot->stalled_ns == 0 ? "running" : snapshot->waiting ? "waiting" : "busy";
}

bool rank_waits_for(const struct seen_rank *rank, const struct seen_rank *other)
{
    if (rank == other || !rank->snapshot)
        return false;
    for (uint64_t index = rank->snapshot->completed + 1; index <= rank->snapshot->group_end; index++) {
        const struct recorder_entry *call = snapshot_entry(rank->snapshot, index);
        if (call && (kind_is_transfer(call->kind) ? call->peer == other->report.label.rank : entry_can_wait(call)) &&
            !(other->snapshot && snapshot_has_reached(other->snapshot, rank->report.label.rank, call)))
            return true;
    }
    return false;
}
