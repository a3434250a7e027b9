/* The status for programs: JSON, and Prometheus's text format, whose values are taken from that JSON. */
#include "common/tool.h"
#include "status.h"
#include <inttypes.h>
#include <jansson.h>

/* Fields may be added within a version. */
enum { STATUS_VERSION = 1 };

/* A text, since many readers would round a number of 64 bits. */
static json_t *id_of(const struct seen_comm *comm)
{
    return json_sprintf("%016" PRIx64, comm->label.job);
}

static double seconds(uint64_t ns)
{
    return (double)ns / SECOND;
}

static json_t *describe_link(const struct seen_rank *rank, const struct link_summary *link)
{
    double period = seconds(MAX(rank->report.summary.recent[PERIOD_SHORT][1].ns, 1));
    const struct findings *findings = &rank->comm->findings;
    bool slow = false;
    for (size_t i = 0; i < findings->nslow_links; i++)
        slow |= findings->slow_links[i].from == link->peer && findings->slow_links[i].to == rank->report.label.rank;
    return json_pack("{sI sI sI sf sf sf sI sb}", "peer", (json_int_t)link->peer, "sent_bytes",
                     (json_int_t)link->total.sent_bytes, "received_bytes", (json_int_t)link->total.received_bytes,
                     "sent_per_second", (double)link->recent[1].sent_bytes / period, "received_per_second",
                     (double)link->recent[1].received_bytes / period, "starved_seconds",
                     seconds(link->total.starved_ns), "repairs", (json_int_t)link->repairs, "slow", slow);
}

static json_t *describe_who(const struct seen_rank *rank)
{
    const struct rank_report *report = &rank->report;
    bool known = report->attendance != CENSUS_UNKNOWN;
    return json_pack("{si so? ss? so? ss sb}", "rank", report->label.rank, "global_rank",
                     rank->global_rank < 0 ? NULL : json_integer(rank->global_rank), "host",
                     known ? report->summary.hostname : NULL, "pid", known ? json_integer(report->label.pid) : NULL,
                     "state", rank_state(rank), "answered", rank->snapshot != NULL);
}

static json_t *describe_rank(const struct seen_rank *rank)
{
    const struct rank_report *report = &rank->report;
    json_t *object = describe_who(rank);
    if (!rank->snapshot)
        return object;
    const struct findings *findings = &rank->comm->findings;
    struct straggler late = {0};
    for (size_t i = 0; i < findings->nstragglers; i++)
        late = findings->stragglers[i].rank == report->label.rank ? findings->stragglers[i] : late;
    json_t *links = json_array();
    for (size_t i = 0; i < report->summary.nlinks; i++)
        json_array_append_new(links, describe_link(rank, &report->summary.links[i]));
    json_object_update_new(object, json_pack("{sI sI sf sI sf sf so}", "calls", (json_int_t)report->calls, "bytes",
                                             (json_int_t)report->bytes, "waited_seconds", seconds(report->waited_ns),
                                             "errors", (json_int_t)report->errors, "late_share", late.share,
                                             "late_seconds_per_call", late.seconds_per_call, "links", links));
    return object;
}

static json_t *describe_comm(const struct seen_comm *comm)
{
    json_t *ranks = json_array(), *stragglers = json_array(), *links = json_array();
    FOR_RANKS(rank, comm)
        json_array_append_new(ranks, describe_rank(rank));
    for (size_t i = 0; i < comm->findings.nstragglers; i++)
        json_array_append_new(stragglers, json_integer(comm->findings.stragglers[i].rank));
    for (size_t i = 0; i < comm->findings.nslow_links; i++) {
        const struct slow_link *link = &comm->findings.slow_links[i];
        json_array_append_new(links, json_pack("{si si sf}", "from", link->from, "to", link->to, "bytes_per_second",
                                               link->bytes_per_second));
    }
    return json_pack("{so ss so si so so so}", "id", id_of(comm), "name", comm->label.name, "job", id_of(comm->world),
                     "size", comm->label.nranks, "stragglers", stragglers, "slow_links", links, "ranks", ranks);
}

static json_t *describe_job(const struct seen_comm *world)
{
    return json_pack("{so ss si ss sb sb ss so?}", "id", id_of(world), "name", world->label.name, "size",
                     world->label.nranks, "state", job_state_names[world->state], "stalled",
                     world->state == JOB_STALLED, "failed", world->state == JOB_FAILED, "verdict", world->verdict,
                     "culprit", world->culprit ? describe_who(world->culprit) : NULL);
}

static json_t *describe(const struct status *status)
{
    json_t *jobs = json_array(), *comms = json_array();
    FOR_COMMS(comm, status) {
        if (json_array_append_new(comms, describe_comm(comm)) != 0 ||
            (comm->world == comm && json_array_append_new(jobs, describe_job(comm)) != 0))
            die("out of memory");
    }
    return json_pack("{si so so}", "version", STATUS_VERSION, "jobs", jobs, "communicators", comms);
}

void status_print_json(const struct status *status, FILE *out)
{
    json_t *document = describe(status);
    json_dumpf(document, out, JSON_ENSURE_ASCII | JSON_REAL_PRECISION(12));
    fputc('\n', out);
    json_decref(document);
}

static const struct metric {
    enum { OF_JOB, OF_RANK, OF_LINK } level;
    const char *key, *name, *help;
} metrics[] = {
    {OF_JOB, "size", "job_ranks", "Ranks in the job's largest communicator."},
    {OF_JOB, "stalled", "job_stalled", "1 if the job is stalled."},
    {OF_JOB, "failed", "job_failed", "1 if a communicator of the job has failed."},
    {OF_RANK, "answered", "rank_up", "1 if the rank's counters could be read."},
    {OF_RANK, "calls", "calls_total", "Collectives, sends and receives issued."},
    {OF_RANK, "bytes", "call_bytes_total", "The counts of those calls times their element sizes."},
    {OF_RANK, "waited_seconds", "wait_seconds_total", "Time spent waiting for peers."},
    {OF_RANK, "errors", "errors_total", "Calls refused, plus 1 if the communicator has failed."},
    {OF_RANK, "late_share", "straggler_ratio", "Share of the time that the others wait for a straggler, or else 0."},
    {OF_LINK, "sent_bytes", "link_sent_bytes_total", "Bytes sent to the peer over the network."},
    {OF_LINK, "received_bytes", "link_received_bytes_total", "Bytes received from the peer over the network."},
    {OF_LINK, "starved_seconds", "link_starved_seconds_total", "Time spent waiting for the rest of a message."},
    {OF_LINK, "repairs", "link_repairs_total", "Times that the link was restored after a break."},
    {OF_LINK, "slow", "link_slow", "1 if the link from the peer is much slower than the others."},
};

static void print_label(const char *before, const char *label, const json_t *object, const char *key, FILE *out)
{
    const json_t *value = json_object_get(object, key);
    fprintf(out, "%s%s=\"", before, label);
    if (json_is_integer(value))
        fprintf(out, "%" JSON_INTEGER_FORMAT, json_integer_value(value));
    for (const char *at = json_string_value(value) ?: ""; *at; at++) {
        if (strchr("\\\"\n", *at))
            fputc('\\', out);
        fputc(*at == '\n' ? 'n' : *at, out);
    }
    fputc('"', out);
}

/* `path` is a job alone, or a communicator, a rank and perhaps a link. Prometheus has its own label called `job`. */
static void print_sample(const struct metric *metric, json_t *const *path, FILE *out)
{
    const json_t *value = json_object_get(path[metric->level], metric->key);
    if (!value)
        return;
    fprintf(out, "tutti_%s", metric->name);
    print_label("{", "tutti_job", path[0], metric->level == OF_JOB ? "id" : "job", out);
    print_label(",", "name", path[0], "name", out);
    if (metric->level >= OF_RANK) {
        print_label(",", "communicator", path[0], "id", out);
        print_label(",", "rank", path[OF_RANK], "rank", out);
        print_label(",", "global_rank", path[OF_RANK], "global_rank", out);
        print_label(",", "host", path[OF_RANK], "host", out);
    }
    if (metric->level == OF_LINK)
        print_label(",", "peer", path[OF_LINK], "peer", out);
    fprintf(out, "} %.15g\n", json_is_boolean(value) ? json_is_true(value) : json_number_value(value));
}

static void print_samples(const struct metric *metric, const json_t *document, FILE *out)
{
    json_t *path[OF_LINK + 1];
    size_t i, j, k;
    json_array_foreach(json_object_get(document, metric->level == OF_JOB ? "jobs" : "communicators"), i, path[0]) {
        if (metric->level == OF_JOB)
            print_sample(metric, path, out);
        json_array_foreach(json_object_get(path[0], "ranks"), j, path[OF_RANK]) {
            if (metric->level == OF_RANK) {
                print_sample(metric, path, out);
                continue;
            }
            json_array_foreach(json_object_get(path[OF_RANK], "links"), k, path[OF_LINK])
                print_sample(metric, path, out);
        }
    }
}

void status_print_prometheus(const struct status *status, FILE *out)
{
    json_t *document = describe(status);
    for (const struct metric *metric = metrics; metric < metrics + COUNT_OF(metrics); metric++) {
        fprintf(out, "# HELP tutti_%s %s\n# TYPE tutti_%s %s\n", metric->name, metric->help, metric->name,
                strstr(metric->name, "_total") ? "counter" : "gauge");
        print_samples(metric, document, out);
    }
    json_decref(document);
}
