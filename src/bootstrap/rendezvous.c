/* A rank asks the bootstrap root to join, waits there or behind another rank for the table, and learns from it who is
 * where. */
#include "base/log.h"
#include "bootstrap/control.h"
#include "topo/identity.h"

struct rendezvous {
    struct team_control *control;
    struct timer blaming;
    struct id id;
    enum rendezvous_stage stage; /* STAGE_AT_ROOT only once the root has answered */
    struct connection *upstream; /* to the root, or to the rank that this one waits behind */
    char upstream_name[RANK_TEXT_BYTES];
    struct connections waiters;
    bool warned;
};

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
        *member = (struct member){.machine = peer_info->machine,
                                  .process = peer_info->process,
                                  .host = order[first],
                                  .local_rank = i - first,
                                  .pid = peer_info->pid,
                                  .device = peer_info->device};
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

static void take_table(struct rendezvous *rendezvous, uint64_t job, const struct peer_info *table)
{
    struct team_control *control = rendezvous->control;
    rendezvous->stage = STAGE_IN_TREE;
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
    if (!frame_send_all(&rendezvous->waiters, &frame))
        control_fail(control, ncclSystemError, "out of host memory for a table of %d ranks", team->nranks);
    rendezvous_close(rendezvous);
    /* Loading takes a descriptor, and one has just come free. */
    if (team->nhosts > 1 && digest_load() != ncclSuccess)
        control_fail(control, ncclSystemError, "%s", error_text());
    gossip_start(control->gossip);
    pthread_cond_broadcast(&control->changed);
}

static void set_upstream(struct rendezvous *rendezvous, struct connection *connection)
{
    connection_close(rendezvous->upstream);
    rendezvous->upstream = connection;
    if (connection)
        connection_adopt(connection, &upstream_events, rendezvous, -1, NULL);
}

static void send_request(struct rendezvous *rendezvous)
{
    const struct team *team = rendezvous->control->team;
    const struct settings *settings = &team->settings;
    char agreed[TEAM_NAME_BYTES + SETTINGS_AGREED_BYTES];
    /* Ranks on one host use no TLS, so nothing else would compare their keys. */
    settings_agreed(settings, agreed + sprintf(agreed, "Tutti version %s\nncclSetEncryption key %08x\n", TUTTI_VERSION,
                                               team->control->listener.credentials.key.fingerprint));
    struct frame frame = frame_with_text(FRAME_JOIN, 0, agreed);
    frame.request = (struct join_request){team->control->own, team->nranks, settings->warn_after, settings->timeout};
    if (rendezvous->upstream && !team->failure)
        frame_send(rendezvous->upstream, &frame);
    control_pass_failure(team->control, rendezvous->upstream);
}

static bool connect_to_root(struct rendezvous *rendezvous, bool again)
{
    static const enum retry retries[ID_KINDS] = {RETRY_NONE, RETRY_UNTIL_LISTENER, RETRY_UNTIL_PROCESS};
    const struct team_control *control = rendezvous->control;
    const struct id *id = &rendezvous->id;
    struct hello hello = {.ticket = id->ticket, .purpose = PURPOSE_RENDEZVOUS, control->team->rank, again};
    set_upstream(rendezvous, connect_to(&id->endpoint, id->endpoint.place != identity_of_place(),
                                        again ? RETRY_NONE : retries[id->kind], hello, &control->listener.credentials));
    return rendezvous->upstream;
}

static bool on_upstream_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct rendezvous *rendezvous = connection->owner;
    struct team_control *control = rendezvous->control;
    struct frame frame;
    if (!frame_parse(type, bytes, size, control->team->nranks, &frame))
        return false;
    switch (frame.type) {
    case FRAME_WAIT_HERE:
        rendezvous->stage = STAGE_AT_ROOT;
        memcpy(rendezvous->upstream_name, frame.body, frame.size);
        return true;
    case FRAME_WAIT_THERE:
        rendezvous->stage = STAGE_IN_TREE;
        peer_info_describe(&frame.peer_info, rendezvous->upstream_name);
        set_upstream(rendezvous, control_connect(control, &frame.peer_info, PURPOSE_WAIT, 0));
        send_request(rendezvous);
        return true;
    case FRAME_LATE:
        rendezvous->warned = true;
        if (frame.rank == control->team->rank)
            log_notice("%s", (const char *)frame.body);
        frame_send_all(&rendezvous->waiters, &frame);
        return true;
    case FRAME_TABLE:
        take_table(rendezvous, frame.job, frame.body);
        return true;
    case FRAME_FAILURE:
        if (connection->hello.purpose == PURPOSE_RENDEZVOUS)
            rendezvous->stage = STAGE_NO_TABLE;
        control_take_failure(control, &frame);
        return true;
    default:
        return false;
    }
}

static void blame_upstream(struct timer *timer)
{
    struct rendezvous *rendezvous = CONTAINER_OF(timer, struct rendezvous, blaming);
    control_fail_for(rendezvous->control, rendezvous->upstream_name, ENDED_ABSENT,
                     "it was to pass on the table of ranks");
}

static void on_upstream_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct rendezvous *rendezvous = connection->owner;
    struct team_control *control = rendezvous->control;
    enum rendezvous_stage stage = rendezvous->stage;
    bool is_root = connection->hello.purpose == PURPOSE_RENDEZVOUS;
    rendezvous->upstream = NULL;
    if (stage == STAGE_CONNECTING && ending != ENDED_LOCALLY)
        rendezvous->stage = STAGE_NO_TABLE;
    if (control->team->failure)
        return;
    if (!is_root && ending == ENDED_ABSENT && connect_to_root(rendezvous, true)) {
        /* That rank may have gone because the root failed. If so, the root answers with the true cause. */
        char text[2 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s died during %s", rendezvous->upstream_name, control->team->call);
        struct frame frame = frame_with_text(FRAME_FAILURE, ncclRemoteError, text);
        frame_send(rendezvous->upstream, &frame);
    } else if (is_root && peer_is_gone(ending) &&
               (stage == STAGE_IN_TREE || (stage == STAGE_CONNECTING && rendezvous->id.kind == ID_DERIVED))) {
        /* The root may have gone because another rank failed. Ranks with the table, or the parent, then bring the true
         * cause. */
        timer_schedule(&rendezvous->blaming, now_ns() + GRACE_TIME);
    } else if (peer_is_gone(ending) && stage == STAGE_CONNECTING && rendezvous->id.kind == ID_LISTENING) {
        control_fail(control, ncclRemoteError,
                     "nobody is waiting for this unique id: %s. An id serves one communicator, and the process that "
                     "made it must live until all ranks have joined",
                     why);
    } else {
        control_fail_for(control, rendezvous->upstream_name, ending, why);
        if (!is_root && connect_to_root(rendezvous, true))
            control_pass_failure(control, rendezvous->upstream);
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
        peer_info_describe(&frame.peer_info, connection->peer_name);
    }
    return true;
}

static void on_waiter_ended(struct connection *connection, enum ending ending, const char *why)
{
    control_fail_for(connection->owner, connection->peer_name, ending, why);
}

enum reply_status rendezvous_admit(struct rendezvous *rendezvous, struct connection *connection)
{
    static const struct connection_events events = {.frame = on_waiter_frame, .ended = on_waiter_ended};
    connection_adopt(connection, &events, rendezvous->control, connection->hello.rank, &rendezvous->waiters);
    team_describe(rendezvous->control->team, connection->peer, connection->peer_name);
    control_pass_failure(rendezvous->control, connection);
    return REPLY_WELCOME;
}

void rendezvous_send_all(struct rendezvous *rendezvous, const struct frame *frame)
{
    if (rendezvous->upstream)
        frame_send(rendezvous->upstream, frame);
    frame_send_all(&rendezvous->waiters, frame);
}

enum rendezvous_stage rendezvous_stage(const struct rendezvous *rendezvous)
{
    if (rendezvous->stage > STAGE_AT_ROOT)
        return rendezvous->stage;
    return rendezvous->upstream && rendezvous->upstream->state == STATE_OPEN ? STAGE_AT_ROOT : STAGE_CONNECTING;
}

struct rendezvous *rendezvous_create(struct team_control *control)
{
    struct rendezvous *rendezvous = malloc(sizeof *rendezvous);
    if (rendezvous)
        *rendezvous = (struct rendezvous){control, {blame_upstream}};
    return rendezvous;
}

void rendezvous_close(struct rendezvous *rendezvous)
{
    set_upstream(rendezvous, NULL);
    connections_close(&rendezvous->waiters);
    timer_cancel(&rendezvous->blaming);
    explicit_bzero(rendezvous->id.secret, SECRET_BYTES);
}

/* A root that is there knows who is late, so it gets REPLY_TIME to say so first. */
static bool root_is_there(const struct rendezvous *rendezvous)
{
    return rendezvous->stage != STAGE_CONNECTING || rendezvous->id.kind == ID_LISTENING ||
           rendezvous->control->team->rank == 0;
}

static void await_table(struct rendezvous *rendezvous)
{
    struct team_control *control = rendezvous->control;
    for (struct deadline deadline = {0}; !control->peer_infos && !control->team->failure;) {
        bool was_there = root_is_there(rendezvous), had_warned = deadline.warned;
        deadline.extension = was_there * REPLY_TIME;
        enum lateness lateness = control_wait(control, &deadline);
        if (lateness == LATE_NOT_YET || control->peer_infos || root_is_there(rendezvous) != was_there) {
            deadline.warned = had_warned;
            continue;
        }
        char text[2 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s has not %s %s after %.1f s", rendezvous->upstream_name,
                 was_there ? "answered in" : "reached", control->team->call, (double)deadline.clock.elapsed / SECOND);
        if (lateness == LATE_TIME_OUT || !rendezvous->warned)
            control_report_late(control, lateness, text);
    }
}

/* A rank that has failed connects to the root all the same, so that the others do not wait for it. */
ncclResult_t rendezvous_run(struct rendezvous *rendezvous, struct id *id)
{
    struct team_control *control = rendezvous->control;
    const struct team *team = control->team;
    if (team->nranks == 1) {
        if (!team->failure)
            take_table(rendezvous, hash_mix(control->own.ticket, now_ns()), &control->own);
        return ncclSuccess;
    }
    if (team->rank == 0 && id->kind != ID_LISTENING) {
        TRY(root_open(id, &team->settings, team));
        if (listeners_name())
            id->endpoint = (struct endpoint){identity_of_place(), listeners_name()};
    }
    rendezvous->id = *id;
    snprintf(rendezvous->upstream_name, RANK_TEXT_BYTES,
             id->kind == ID_LISTENING ? "the maker of the unique id" : "rank %d", team_known_as(team, 0));
    if (!connect_to_root(rendezvous, false))
        return ncclSystemError;
    send_request(rendezvous);
    await_table(rendezvous);
    return ncclSuccess;
}
