/* A rank checks in at the root, waits there or behind another rank for the table, and learns from it who is where.
 */
#include "base/log.h"
#include "bootstrap/control.h"
#include "mem/shared.h"
#include "topo/identity.h"
#include <inttypes.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* The root knows who is late, so a rank leaves it this long to say so first. */
#define MEETING_GRACE SECOND
#define CAUSE_GRACE (300 * MILLISECOND)

static const struct connection_events upstream_events;

static int compare_hosts(const void *left, const void *right, void *table)
{
    const struct peer_info *peer_infos = table;
    int a = *(const int *)left, b = *(const int *)right;
    return peer_infos[a].host != peer_infos[b].host ? (peer_infos[a].host < peer_infos[b].host ? -1 : 1) : a - b;
}

/* Sorting puts each host's ranks together, in `order`. */
static void place_members(struct team *team, struct peer_info *peer_infos, struct member *members, int *order)
{
    for (int rank = 0; rank < team->nranks; rank++)
        order[rank] = rank;
    qsort_r(order, team->nranks, sizeof *order, compare_hosts, peer_infos);
    for (int i = 0, first = 0; i < team->nranks; i++) {
        const struct peer_info *peer_info = &peer_infos[order[i]];
        if (peer_info->host != peer_infos[order[first]].host)
            first = i;
        struct member *member = &members[order[i]];
        *member =
            (struct member){peer_info->machine, peer_info->process, order[first], i - first, peer_info->pid, peer_info->device};
        memcpy(member->hostname, peer_info->hostname, sizeof member->hostname);
    }
    /* So far `host` is the host's first rank. */
    for (int rank = 0; rank < team->nranks; rank++) {
        members[rank].host = members[rank].local_rank == 0 ? team->nhosts++ : members[members[rank].host].host;
        if (peer_infos[rank].host == peer_infos[team->rank].host)
            order[team->nlocal++] = rank;
    }
    team->local_rank = members[team->rank].local_rank;
}

static bool is_oversubscribed(const struct team *team, const struct peer_info *peer_infos)
{
    uint64_t processors[PROCESSOR_WORDS] = {0};
    int spare = 0;
    for (int rank = 0; rank < team->nranks; rank++) {
        if (peer_infos[rank].machine != peer_infos[team->rank].machine)
            continue;
        spare--;
        for (int i = 0; i < PROCESSOR_WORDS; i++)
            processors[i] |= peer_infos[rank].processors[i];
    }
    for (int i = 0; i < PROCESSOR_WORDS; i++)
        spare += __builtin_popcountll(processors[i]);
    return spare < 0;
}

static struct frame table_frame(const struct team_control *control)
{
    const struct team *team = control->team;
    return (struct frame){FRAME_TABLE, .job = team->job, .body = control->peer_infos,
                          .size = team->nranks * sizeof *control->peer_infos};
}

static void take_table(struct team_control *control, uint64_t job, const struct peer_info *table)
{
    struct team *team = control->team;
    struct peer_info *peer_infos = calloc(team->nranks, sizeof *peer_infos);
    struct member *members = calloc(team->nranks, sizeof *members);
    int *local_ranks = calloc(team->nranks, sizeof *local_ranks);
    if (!peer_infos || !members || !local_ranks) {
        free(peer_infos);
        free(members);
        free(local_ranks);
        control_fail(control, ncclSystemError, "out of host memory for a table of %d ranks", team->nranks);
        return;
    }
    memcpy(peer_infos, table, team->nranks * sizeof *peer_infos);
    place_members(team, peer_infos, members, local_ranks);
    team->job = job;
    team->members = members;
    team->local_ranks = local_ranks;
    team->oversubscribed = is_oversubscribed(team, peer_infos);
    control->peer_infos = peer_infos;

    struct frame frame = table_frame(control);
    if (!connections_make_room(&control->waiters, sizeof frame.job + frame.size))
        control_fail(control, ncclSystemError, "out of host memory for a table of %d ranks", team->nranks);
    struct connection *waiter;
    LIST_FOREACH(waiter, &control->waiters, sibling)
    frame_send(waiter, &frame);
    join_close(control);
    /* Loading takes a descriptor, and one has just come free. */
    if (team->nhosts > 1 && digest_load() != ncclSuccess)
        control_fail(control, ncclSystemError, "%s", error_text());
    gossip_start(control);
    pthread_cond_broadcast(&control->changed);
}

static void set_upstream(struct team_control *control, struct connection *connection)
{
    connection_close(control->upstream);
    control->upstream = connection;
    if (connection)
        connection_adopt(connection, &upstream_events, control, -1, NULL);
}

static void send_check_in(struct team_control *control)
{
    const struct team *team = control->team;
    char agreed[TEAM_NAME_BYTES + SETTINGS_AGREED_BYTES];
    settings_agreed(&team->settings, agreed + sprintf(agreed, "Tutti version %s\n", TUTTI_VERSION));
    struct frame frame = frame_with_text(FRAME_JOIN, 0, agreed);
    frame.request = (struct join_request){control->own, team->nranks, team->settings.warn_after, team->settings.timeout};
    if (control->upstream && !team->failure)
        frame_send(control->upstream, &frame);
    control_pass_failure(control, control->upstream);
}

static ncclResult_t call_root(struct team_control *control, bool again)
{
    static const enum patience patience[ID_KINDS] = {PATIENCE_NONE, PATIENCE_FOR_DOOR, PATIENCE_FOR_PROCESS};
    const struct id *id = &control->id;
    struct hello hello = {.ticket = id->ticket, .purpose = PURPOSE_RENDEZVOUS, control->team->rank, again};
    set_upstream(control,
                 connect_to(&id->endpoint, id->endpoint.place != identity_of_place(),
                                 again ? PATIENCE_NONE : patience[id->kind], hello, &control->listener.credentials));
    return control->upstream ? ncclSuccess : ncclSystemError;
}

static bool on_upstream_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct team_control *control = connection->owner;
    struct connection *waiter;
    struct frame frame;
    if (!frame_parse(type, bytes, size, control->team->nranks, &frame))
        return false;
    control->checked_in = true;
    switch (frame.type) {
    case FRAME_WAIT_HERE:
        memcpy(control->upstream_name, frame.body, frame.size);
        return true;
    case FRAME_WAIT_THERE:
        control->redirected = true;
        peer_info_describe(&frame.peer_info, control->upstream_name);
        set_upstream(control, control_connect(control, &frame.peer_info, PURPOSE_WAIT, 0));
        send_check_in(control);
        return true;
    case FRAME_LATE:
        control->warned = true;
        if (frame.rank == control->team->rank)
            log_notice("%s", (const char *)frame.body);
        LIST_FOREACH(waiter, &control->waiters, sibling)
        frame_send(waiter, &frame);
        return true;
    case FRAME_TABLE:
        take_table(control, frame.job, frame.body);
        return true;
    case FRAME_FAILURE:
        control_take_failure(control, &frame);
        return true;
    default:
        return false;
    }
}

static void on_upstream_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct team_control *control = connection->owner;
    control->upstream = NULL;
    if (control->team->failure)
        return;
    if (control->redirected && ending == ENDED_ABSENT && call_root(control, true) == ncclSuccess) {
        /* That rank may have gone because the root failed. If so, the root answers with the true cause. */
        char text[2 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s died during ncclCommInitRank", control->upstream_name);
        struct frame frame = frame_with_text(FRAME_FAILURE, ncclRemoteError, text);
        frame_send(control->upstream, &frame);
        control->redirected = false;
    } else if (!control->checked_in && control->id.kind == ID_LISTENING &&
               (ending == ENDED_ABSENT || ending == ENDED_CLOSED)) {
        control_fail(control, ncclRemoteError,
                     "nobody is waiting for this unique id: %s. An id serves one communicator, and the process that "
                     "made it must live until all ranks have joined",
                     why);
    } else if (control->checked_in && ending == ENDED_ABSENT) {
        control->stranded = true;
        pthread_cond_broadcast(&control->changed);
    } else {
        control_fail_for(control, control->upstream_name, ending, why);
        if (control->redirected && call_root(control, true) == ncclSuccess)
            control_pass_failure(control, control->upstream);
    }
}

static const struct connection_events upstream_events = {.frame = on_upstream_frame, .ended = on_upstream_ended};

static bool on_waiter_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct team_control *control = connection->owner;
    struct frame frame;
    if (!frame_parse(type, bytes, size, control->team->nranks, &frame))
        return false;
    if (frame.type == FRAME_FAILURE) {
        control_take_failure(control, &frame);
    } else if (frame.type != FRAME_JOIN) {
        return false;
    } else if (control->peer_infos) {
        frame = table_frame(control);
        frame_send(connection, &frame);
        connection_close(connection);
    } else {
        peer_info_describe(&frame.peer_info, connection->label);
    }
    return true;
}

static void on_waiter_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct team_control *control = connection->owner;
    char who[RANK_TEXT_BYTES];
    control_fail_for(control,
                     connection->label[0] ? connection->label : team_describe(control->team, connection->peer, who),
                     ending, why);
}

enum reply_status join_admit(struct team_control *control, struct connection *connection)
{
    static const struct connection_events events = {.frame = on_waiter_frame, .ended = on_waiter_ended};
    connection_adopt(connection, &events, control, connection->hello.rank, &control->waiters);
    control_pass_failure(control, connection);
    return REPLY_WELCOME;
}

void join_close(struct team_control *control)
{
    set_upstream(control, NULL);
    connections_close(&control->waiters);
}

static ncclResult_t describe_self(struct team *team)
{
    struct peer_info *own = &team->control->own;
    TRY(random_bytes(&own->ticket, sizeof own->ticket));
    own->ticket |= 1;
    own->machine = identity_of_machine();
    own->process = identity_of_process();
    own->host = hash_text(identity_of_place(), team->settings.host_id[0] ? team->settings.host_id : own->hostname);
    own->rank = team->rank;
    own->device = team->device;
    own->has_rdma = network_has_rdma(&team->settings);
    uint64_t words[16 * PROCESSOR_WORDS];
    if (sched_getaffinity(0, sizeof words, (cpu_set_t *)words) != 0)
        return fail_errno("cannot read the processor affinity");
    for (size_t i = 0; i < COUNT_OF(words); i++)
        own->processors[i % PROCESSOR_WORDS] |= words[i];
    return ncclSuccess;
}

static ncclResult_t equip(struct team_control *control)
{
    struct team *team = control->team;
    TRY(listeners_bind(&team->settings, &control->own.endpoint));
    TRY(doorbell_open(&team->doorbell));
    control->peers = calloc(team->nranks, sizeof *control->peers);
    control->links = calloc((size_t)team->nranks * LANES, sizeof *control->links);
    return control->peers && control->links ? ncclSuccess : fail_errno("cannot allocate a team of %d", team->nranks);
}

/* The root is over, so ranks with the table are calling. If they have failed, they bring the true cause. */
static void await_cause(struct team_control *control)
{
    uint64_t deadline = now_ns() + CAUSE_GRACE;
    while (!control->team->failure && loop_wait(&control->changed, deadline))
        ;
    control_fail_for(control, control->upstream_name, ENDED_ABSENT, "it was to pass on the table of ranks");
}

static void await_table(struct team_control *control)
{
    struct vigil vigil = {now_ns() + (control->id.kind == ID_LISTENING || control->team->rank == 0) * MEETING_GRACE};
    uint64_t start = now_ns();
    while (!control->peer_infos && !control->team->failure) {
        if (control->stranded) {
            await_cause(control);
            return;
        }
        enum vigil_outcome outcome = control_wait(control, &vigil);
        if (outcome == VIGIL_WOKEN || control->peer_infos || (outcome == VIGIL_WARN && control->warned))
            continue;
        if (control->checked_in && vigil.start < start + MEETING_GRACE / 2) {
            vigil = (struct vigil){start + MEETING_GRACE, control->warned};
            continue;
        }
        char text[2 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s has not %s ncclCommInitRank after %.1f s", control->upstream_name,
                 control->checked_in || control->id.kind == ID_LISTENING ? "answered in" : "reached",
                 (double)(now_ns() - start) / SECOND);
        control_report_late(control, outcome, text);
    }
}

/* A rank that has failed calls the root all the same, so that the others do not wait for it. */
static ncclResult_t meet(struct team_control *control)
{
    struct team *team = control->team;
    struct id *id = &control->id;
    if (team->nranks == 1)
        TRY(random_bytes(id->secret, sizeof id->secret));
    TRY(control_open_listener(control));
    /* One descriptor is held back for the call. */
    int spare = eventfd(0, EFD_CLOEXEC);
    ncclResult_t result = equip(control);
    if (spare >= 0)
        close(spare);
    if (result != ncclSuccess)
        control_fail(control, result, "%s", error_text());
    if (team->nranks == 1) {
        root_cancel(id);
        if (!team->failure)
            take_table(control, hash_mix(control->own.ticket, now_ns()), &control->own);
        return ncclSuccess;
    }
    if (team->rank == 0 && id->kind != ID_LISTENING) {
        TRY(root_open(id, &team->settings));
        if (listeners_name())
            id->endpoint = (struct endpoint){identity_of_place(), listeners_name()};
    }
    snprintf(control->upstream_name, RANK_TEXT_BYTES, "%s",
             id->kind == ID_LISTENING ? "the maker of the unique id" : "rank 0");
    TRY(call_root(control, false));
    send_check_in(control);
    await_table(control);
    return ncclSuccess;
}

static ncclResult_t read_id(struct team *team, const ncclUniqueId *bytes)
{
    struct id *id = &team->control->id;
    memcpy(id, bytes, sizeof *id);
    if (team->nranks == 1)
        return ncclSuccess;
    return id->magic != ID_MAGIC && team->settings.comm_id[0] ? id_from_settings(&team->settings, id)
                                                              : id_parse(bytes, id);
}

static ncclResult_t join(struct team *team, const ncclUniqueId *id)
{
    if (team->nranks < 1 || team->nranks > MAX_RANKS || team->rank < 0 || team->rank >= team->nranks)
        return fail(ncclInvalidArgument, "there is no rank %d of %d: a communicator has 1 to %d ranks", team->rank,
                    team->nranks, MAX_RANKS);
    if (team->control->bad_setting[0])
        team_fail(team, ncclInvalidArgument, "%s", team->control->bad_setting);
    TRY(read_id(team, id));
    TRY(describe_self(team));
    loop_lock();
    ncclResult_t result = meet(team->control);
    loop_unlock();
    TRY(result);
    TRY(team_check(team));
    TRY(network_open(team));
    void *recorders;
    TRY(shared_memory_map(team, "tutti-journal", team->nlocal * recorder_bytes(team->nranks), &recorders,
                          &team->control->recorder_fd));
    team->recorders = recorders;
    team->recorder = recorder_at(team->recorders, team->nranks, team->local_rank);
    return ncclSuccess;
}

ncclResult_t team_join(struct team *team, const ncclUniqueId *id)
{
    uint64_t start = now_ns();
    ncclResult_t result = join(team, id);
    if (result != ncclSuccess) {
        team_fail(team, result, "%s", error_text());
        excuse_failed_join(team->control);
        return team_check(team);
    }
    log_info(LOG_BOOTSTRAP, "rank %d of %d joined job %016" PRIx64 " in %.1f ms: %d ranks on this host, %d hosts, %s",
             team->rank, team->nranks, team->job, (double)(now_ns() - start) / MILLISECOND, team->nlocal, team->nhosts,
             team->nhosts > 1 ? team->network : "no network");
    return ncclSuccess;
}
