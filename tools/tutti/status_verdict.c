/* Communicators that share a process belong to one job. A job's verdict follows waits from one to the next. */
#include "common/tool.h"
#include "diag/wording.h"
#include "status.h"
#include <inttypes.h>

const char *const job_state_names[] = {"running", "slow", "stalled", "failed"};

static int compare_comms(const void *left, const void *right)
{
    const struct recorder_label *a = &(*(struct seen_comm *const *)left)->label;
    const struct recorder_label *b = &(*(struct seen_comm *const *)right)->label;
    return compare_integers(b->nranks, a->nranks) ?: (a->job > b->job) - (a->job < b->job);
}

/* A process's ranks come together, with those of larger communicators first. */
static int compare_processes(const void *left, const void *right)
{
    const struct seen_rank *a = *(struct seen_rank *const *)left, *b = *(struct seen_rank *const *)right;
    return compare_integers((int64_t)a->report.summary.process, (int64_t)b->report.summary.process)
               ?: compare_comms(&a->comm, &b->comm);
}

static struct seen_comm *world_of(struct seen_comm *comm)
{
    while (comm->world != comm)
        comm = comm->world;
    return comm;
}

static void join_process(struct seen_rank **ranks, size_t count)
{
    bool is_one_rank = true;
    for (size_t i = 1; i < count; i++) {
        struct seen_comm *a = world_of(ranks[0]->comm), *b = world_of(ranks[i]->comm);
        a->world = b->world = compare_comms(&a, &b) < 0 ? a : b;
        is_one_rank &= ranks[i]->comm != ranks[i - 1]->comm;
    }
    for (size_t i = 0; i < count && is_one_rank; i++)
        ranks[i]->sibling = ranks[(i + 1) % count];
}

static size_t count_ranks(const struct status *status)
{
    size_t count = 0;
    FOR_COMMS(comm, status)
        count += comm->label.nranks;
    return count;
}

static void form_jobs(struct status *status)
{
    struct seen_rank **ranks = allocate(count_ranks(status), sizeof(struct seen_rank *));
    size_t count = 0;
    FOR_COMMS(comm, status) {
        comm->world = comm;
        FOR_RANKS(rank, comm) {
            rank->sibling = rank;
            if (rank->report.attendance != CENSUS_UNKNOWN)
                ranks[count++] = rank;
        }
    }
    qsort(ranks, count, sizeof(struct seen_rank *), compare_processes);
    for (size_t first = 0, end = 0; first < count; first = end) {
        while (end < count && ranks[end]->report.summary.process == ranks[first]->report.summary.process)
            end++;
        join_process(ranks + first, end - first);
    }
    free(ranks);
    FOR_COMMS(comm, status) {
        comm->world = world_of(comm);
        FOR_RANKS(rank, comm) {
            const struct seen_rank *global = rank;
            while (global->comm != comm->world && global->sibling != rank)
                global = global->sibling;
            rank->global_rank = global->comm == comm->world ? global->report.label.rank : -1;
            if (rank->report.summary.has_global_rank)
                rank->global_rank = rank->report.summary.global_rank;
        }
    }
}

static void say_comm(char *text, const struct seen_comm *comm)
{
    if (comm->label.name[0])
        say(text, "\"%s\"", comm->label.name);
    else
        say(text, "%016" PRIx64, comm->label.job);
}

static void say_who(char *text, const struct seen_rank *rank)
{
    say(text, "rank %d", rank->global_rank < 0 ? rank->report.label.rank : rank->global_rank);
    if (rank->global_rank < 0) {
        say(text, " of ");
        say_comm(text, rank->comm);
    }
    if (rank->report.attendance != CENSUS_UNKNOWN)
        say(text, " (%s, pid %d)", rank->report.summary.hostname, rank->report.label.pid);
}

static bool is_in_state(const struct seen_rank *rank, const char *state)
{
    return strcmp(rank_state(rank), state) == 0;
}

/* The job's rank in that state which has been still for longest. */
static struct seen_rank *find_in_state(const struct status *status, const struct seen_comm *world, const char *state)
{
    struct seen_rank *found = NULL;
    FOR_COMMS(comm, status) {
        FOR_RANKS(rank, comm) {
            if (comm->world == world && is_in_state(rank, state) &&
                (!found || (rank->snapshot && rank->snapshot->stalled_ns > found->snapshot->stalled_ns)))
                found = rank;
        }
    }
    return found;
}

static bool judge_failure(const struct status *status, struct seen_comm *world)
{
    const struct seen_rank *failed = find_in_state(status, world, "failed");
    world->culprit = find_in_state(status, world, "dead");
    if (failed) {
        say(world->verdict, "communicator ");
        say_comm(world->verdict, failed->comm);
        const char *cause = failed->report.summary.failure;
        say(world->verdict, " has failed%s%s", *cause ? ": " : "", cause);
    } else if (world->culprit) {
        say_who(world->verdict, world->culprit);
        say(world->verdict, " has died");
    }
    return failed || world->culprit;
}

/* Where the rank's process waits: in this communicator or another. NULL if it does not. */
static struct seen_rank *where_it_waits(struct seen_rank *rank)
{
    struct seen_rank *place = rank;
    while (!is_in_state(place, "waiting") && place->sibling != rank)
        place = place->sibling;
    return is_in_state(place, "waiting") ? place : NULL;
}

/* When all have reached the call, or it is a graph's, a rank that does not wait in it is holding it up. */
static bool holds_up(const struct seen_rank *rank, const struct seen_rank *other, bool all_have_reached)
{
    if (!all_have_reached)
        return rank_waits_for(rank, other);
    bool in_graph = rank->snapshot->completed == rank->snapshot->issued;
    return !is_in_state(other, "waiting") && !is_in_state(other, "left") && (in_graph || !is_in_state(other, "idle"));
}

static bool has_suspect_sibling(const struct seen_rank *rank)
{
    const struct seen_rank *other = rank->sibling;
    while (other != rank && !other->is_suspect)
        other = other->sibling;
    return other != rank;
}

/* Breadth first. A rank that is known to be behind is a better culprit than one that merely does not answer. */
static size_t follow_waits(const struct status *status, struct seen_comm *world, struct seen_rank *start)
{
    struct seen_rank **queue = allocate(count_ranks(status), sizeof(struct seen_rank *));
    size_t count = 0, suspects = 0;
    (queue[count++] = start)->visited = true;
    for (size_t i = 0; i < count; i++) {
        bool all_have_reached = true;
        FOR_RANKS(other, queue[i]->comm)
            all_have_reached = all_have_reached && !rank_waits_for(queue[i], other);
        FOR_RANKS(other, queue[i]->comm) {
            if (other->visited || other->is_suspect || !holds_up(queue[i], other, all_have_reached))
                continue;
            struct seen_rank *next = where_it_waits(other);
            if (next && !next->visited)
                (queue[count++] = next)->visited = true;
            if (next)
                continue;
            suspects += !has_suspect_sibling(other);
            other->is_suspect = true;
            if (!world->culprit || (other->snapshot && !world->culprit->snapshot))
                world->culprit = other;
        }
    }
    free(queue);
    return suspects;
}

static bool judge_stall(const struct status *status, struct seen_comm *world, uint64_t stalled_after)
{
    char *text = world->verdict;
    struct seen_rank *waiter = find_in_state(status, world, "waiting");
    if (!waiter || waiter->snapshot->stalled_ns < stalled_after) {
        if ((world->culprit = find_in_state(status, world, "stopped"))) {
            say_who(text, world->culprit);
            say(text, " is stopped");
        }
        return world->culprit;
    }
    size_t suspects = follow_waits(status, world, waiter);
    say(text, "communicator ");
    say_comm(text, waiter->comm);
    say(text, " has waited %.1f s", (double)waiter->snapshot->stalled_ns / SECOND);
    const struct seen_rank *culprit = world->culprit;
    if (!culprit) {
        say(text, ", and no rank is behind: its ranks wait for each other, or for the network");
        return true;
    }
    if (culprit->comm != waiter->comm) {
        say(text, ", by way of ");
        say_comm(text, culprit->comm);
        say(text, ",");
    }
    say(text, " for ");
    say_who(text, culprit);
    if (is_in_state(culprit, "silent"))
        say(text, ", which does not answer");
    else
        say(text, ", which %s %s", is_in_state(culprit, "left") ? "has" : "is", rank_state(culprit));
    if (suspects > 1)
        say(text, ", and for %zu more", suspects - 1);
    return true;
}

/* A rank that is late because it waits in another communicator only passes the delay on. */
static bool passes_delay_on(const struct seen_rank *rank, const struct straggler *straggler)
{
    double elsewhere = 0;
    for (const struct seen_rank *other = rank->sibling; other != rank; other = other->sibling) {
        const struct findings *findings = &other->comm->findings;
        if (findings->nstragglers || findings->nslow_links)
            elsewhere += waited_share(&other->report.summary, findings->length);
        for (size_t i = 0; i < findings->nstragglers; i++)
            if (findings->stragglers[i].rank == other->report.label.rank)
                elsewhere -= waited_share(&other->report.summary, findings->length);
    }
    return elsewhere > straggler->share / 2;
}

static bool judge_speed(const struct status *status, struct seen_comm *world)
{
    char *text = world->verdict;
    double worst = 0;
    FOR_COMMS(comm, status) {
        const struct findings *findings = &comm->findings;
        for (size_t i = 0; comm->world == world && i < findings->nstragglers; i++) {
            const struct straggler *straggler = &findings->stragglers[i];
            if (straggler->share <= worst || passes_delay_on(&comm->ranks[straggler->rank], straggler))
                continue;
            worst = straggler->share;
            world->culprit = &comm->ranks[straggler->rank];
            text[0] = 0;
            say_who(text, world->culprit);
            say(text, " is a straggler: the others wait for it %.0f%% of the time", 100 * worst);
            if (straggler->seconds_per_call > 0)
                say(text, ", %.3g ms a call", 1000 * straggler->seconds_per_call);
        }
        const struct slow_link *link = findings->slow_links;
        if (comm->world == world && findings->nslow_links && link->share > worst) {
            worst = link->share;
            world->culprit = NULL;
            text[0] = 0;
            say(text, "the link from ");
            say_who(text, &comm->ranks[link->from]);
            say(text, " to ");
            say_who(text, &comm->ranks[link->to]);
            say(text, " is slow: it delivers %.3g MB/s", link->bytes_per_second / 1e6);
        }
    }
    return worst > 0;
}

static void judge_job(const struct status *status, struct seen_comm *world, uint64_t stalled_after)
{
    world->state = judge_failure(status, world)                ? JOB_FAILED
                   : judge_stall(status, world, stalled_after) ? JOB_STALLED
                   : judge_speed(status, world)                ? JOB_SLOW
                                                               : JOB_RUNNING;
    if (world->state == JOB_RUNNING)
        say(world->verdict, "no rank or link is holding it up");
    const struct seen_rank *silent = find_in_state(status, world, "silent");
    if (silent && world->state < JOB_STALLED) {
        say(world->verdict, "; but ");
        say_who(world->verdict, silent);
        say(world->verdict, " does not answer");
    }
}

void status_judge(struct status *status, uint64_t stalled_after)
{
    if (!status->ncomms)
        return;
    qsort(status->comms, status->ncomms, sizeof(struct seen_comm *), compare_comms);
    form_jobs(status);
    FOR_COMMS(comm, status) {
        const struct summary **summaries = allocate(comm->label.nranks, sizeof(struct summary *));
        FOR_RANKS(rank, comm) {
            if (rank->snapshot && rank->snapshot->state == RANK_ACTIVE && !rank->snapshot->stopped)
                summaries[rank - comm->ranks] = &rank->report.summary;
        }
        comm->findings = findings_make(summaries, comm->label.nranks);
        free(summaries);
    }
    FOR_COMMS(comm, status) {
        if (comm->world == comm)
            judge_job(status, comm, stalled_after);
    }
}
