/* The status for people. A large job shows only what stands out. */
#include "diag/wording.h"
#include "status.h"
#include <inttypes.h>

enum { RANKS_SHOWN = 16, LISTED = 8 };

/* No control character reaches the terminal, whether of ASCII or from U+0080 to U+009F. */
static void print_inert(const char *text, FILE *out)
{
    for (const unsigned char *at = (const unsigned char *)text; *at; at++) {
        bool is_wide_control = at[0] == 0xc2 && at[1] >= 0x80 && at[1] < 0xa0;
        at += is_wide_control;
        fputc(*at == '\n' ? ' ' : is_wide_control || *at < ' ' || *at == 0x7f ? '?' : *at, out);
    }
}

static void print_name(const struct seen_comm *comm, FILE *out)
{
    if (comm->label.name[0]) {
        fputc('"', out);
        print_inert(comm->label.name, out);
        fputs("\" ", out);
    }
    fprintf(out, "%016" PRIx64, comm->label.job);
}

static void print_calls(const struct seen_rank *rank, FILE *out)
{
    const struct snapshot *snapshot = rank->snapshot;
    char text[ERROR_TEXT_BYTES] = "";
    const struct recorder_entry *last = snapshot_entry(snapshot, snapshot->completed);
    const struct recorder_entry *current = snapshot_entry(snapshot, snapshot->completed + 1);
    if (last)
        say_call(text, "\n    last:      ", last);
    if (current)
        say_call(text, "\n    current:   ", current);
    fputs(text, out);
    if (snapshot->issued > snapshot->completed + 1)
        fprintf(out, "\n    pending:   %" PRIu64 " calls", snapshot->issued - snapshot->completed);
    int awaited = 0;
    FOR_RANKS(other, rank->comm) {
        if (other->snapshot && rank_waits_for(rank, other) && awaited++ < LISTED)
            fprintf(out, "%s rank %d", awaited == 1 ? "\n    waits for:" : ",", other->report.label.rank);
    }
    if (awaited > LISTED)
        fprintf(out, " and %d more", awaited - LISTED);
    const struct rank_report *report = &rank->report;
    fprintf(out, "\n    so far:    %" PRIu64 " calls, %.4g MB, waited %.1f s, %" PRIu64 " errors", report->calls,
            (double)report->bytes / 1e6, (double)report->waited_ns / SECOND, report->errors);
}

static void print_rank(const struct seen_rank *rank, FILE *out)
{
    static const char *const devices[] = {"?", "host", "cuda", "hip"};
    const struct recorder_label *label = &rank->report.label;
    fprintf(out, "  rank %d", label->rank);
    if (rank->report.attendance != CENSUS_UNKNOWN) {
        fputs(" (", out);
        print_inert(rank->report.summary.hostname, out);
        fprintf(out, ", pid %d, %s)", label->pid,
                devices[(unsigned)label->device < COUNT_OF(devices) ? label->device : 0]);
    }
    const char *state = rank_state(rank);
    fprintf(out, ": %s", state);
    if (strcmp(state, "waiting") == 0 || strcmp(state, "busy") == 0)
        fprintf(out, " for %.1f s", (double)rank->snapshot->stalled_ns / SECOND);
    if (rank->snapshot)
        print_calls(rank, out);
    fputc('\n', out);
}

static bool stands_out(const struct seen_rank *rank)
{
    return rank->is_suspect || rank == rank->comm->world->culprit || strcmp(rank_state(rank), "silent") == 0 ||
           (rank->snapshot && rank->snapshot->stopped);
}

static void print_many_ranks(const struct seen_comm *comm, FILE *out)
{
    static const char *const states[] = {"running", "idle", "waiting", "busy", "stopped",
                                         "silent",  "dead", "failed",  "left", "gone"};
    const char *before = "  ranks: ";
    for (size_t i = 0; i < COUNT_OF(states); i++) {
        int count = 0;
        FOR_RANKS(rank, comm)
            count += strcmp(rank_state(rank), states[i]) == 0;
        if (count)
            fprintf(out, "%s%d %s", before, count, states[i]);
        before = count ? ", " : before;
    }
    fputc('\n', out);
    int shown = 0;
    FOR_RANKS(rank, comm) {
        if (stands_out(rank) && (shown++ < LISTED || rank == comm->world->culprit))
            print_rank(rank, out);
    }
}

static void print_comm(const struct seen_comm *comm, bool all, FILE *out)
{
    fputs("\ncommunicator ", out);
    print_name(comm, out);
    fprintf(out, ": %d of %d ranks seen\n", comm->nanswered, comm->label.nranks);
    const struct findings *findings = &comm->findings;
    for (size_t i = 0; i < findings->nstragglers && (all || i < LISTED); i++)
        fprintf(out, "  straggler: rank %d, waited for %.0f%% of the time\n", findings->stragglers[i].rank,
                100 * findings->stragglers[i].share);
    for (size_t i = 0; i < findings->nslow_links && (all || i < LISTED); i++)
        fprintf(out, "  slow link: rank %d to rank %d, %.3g MB/s\n", findings->slow_links[i].from,
                findings->slow_links[i].to, findings->slow_links[i].bytes_per_second / 1e6);
    if (!all && MAX(findings->nstragglers, findings->nslow_links) > LISTED)
        fprintf(out, "  in all: %zu stragglers, %zu slow links\n", findings->nstragglers, findings->nslow_links);
    if (!all && comm->world->label.nranks > RANKS_SHOWN) {
        print_many_ranks(comm, out);
        return;
    }
    FOR_RANKS(rank, comm)
        print_rank(rank, out);
}

static bool comm_stands_out(const struct seen_comm *comm)
{
    bool found = comm == comm->world || comm->findings.nstragglers || comm->findings.nslow_links;
    FOR_RANKS(rank, comm)
        found = found || stands_out(rank);
    return found;
}

static void print_job(const struct status *status, const struct seen_comm *world, bool all, FILE *out)
{
    int shown = 0, omitted = 0;
    FOR_COMMS(comm, status) {
        if (comm->world != world)
            continue;
        bool has_culprit = world->culprit && world->culprit->comm == comm;
        if (all || has_culprit || (shown < LISTED && (world->label.nranks <= RANKS_SHOWN || comm_stands_out(comm)))) {
            print_comm(comm, all, out);
            shown++;
        } else {
            omitted++;
        }
    }
    if (omitted)
        fprintf(out, "\n%d more communicators of this job are shown by --all.\n", omitted);
}

void status_print_verdicts(const struct status *status, FILE *out)
{
    if (!status->ncomms)
        fputs("No communicators.\n", out);
    FOR_COMMS(comm, status) {
        if (comm->world != comm)
            continue;
        fputs("job ", out);
        print_name(comm, out);
        fprintf(out, ", %d ranks, %s: ", comm->label.nranks, job_state_names[comm->state]);
        print_inert(comm->verdict, out);
        fputc('\n', out);
    }
}

void status_print_ranks(const struct status *status, bool all, FILE *out)
{
    FOR_COMMS(comm, status) {
        if (comm->world == comm)
            print_job(status, comm, all, out);
    }
}
