/* How the cause of a failed init reaches the ranks that wait for this one. The rules are in docs/network.md. */
#include "bootstrap/control.h"
#include "bootstrap/oob/failure_report.h"

/* What is left of a rank whose init has failed. It answers in the rank's place, which would otherwise look dead. */
struct init_failure {
    struct listener listener;
    struct timer timer;
    struct connections callers;
    ncclResult_t code;
    char text[ERROR_TEXT_BYTES];
};

static void blame_self(int rank, const char *cause, char text[ERROR_TEXT_BYTES])
{
    struct peer_info own = {.rank = rank, .pid = getpid()};
    gethostname(own.hostname, sizeof own.hostname - 1);
    peer_info_describe(&own, text);
    snprintf(text + strlen(text), ERROR_TEXT_BYTES - strlen(text), " failed: %s", cause);
}

static bool tell_root(const struct id *id, int rank, int known_as, const char *cause)
{
    struct {
        _Alignas(FRAME_ALIGNMENT) struct frame_header header;
        int32_t code;
        char text[ERROR_TEXT_BYTES + FRAME_ALIGNMENT];
    } frame = {{FRAME_FAILURE}, ncclRemoteError};
    blame_self(known_as, cause, frame.text);
    frame.header.size = sizeof frame.code + strlen(frame.text) + 1;

    loop_lock();
    bool held_here = root_fail(id, frame.text);
    /* A connection to this process's own socket would find no descriptor, and fail its other communicators. */
    bool own_socket = listeners_name() && id->endpoint.name == listeners_name();
    struct credentials credentials = id_credentials(id, 0);
    loop_unlock();
    if (held_here || own_socket || (rank == 0 && id->kind != ID_LISTENING))
        return held_here;
    struct hello again = {.ticket = id->ticket, .purpose = PURPOSE_RENDEZVOUS, rank, true};
    return failure_report_send(&id->endpoint, again, &credentials, &frame.header);
}

void team_report_init_failure(const ncclUniqueId *bytes, int rank, const char *cause)
{
    struct id id;
    if (id_parse(bytes, &id) == ncclSuccess)
        tell_root(&id, rank, rank, cause);
}

static enum reply_status admit(struct listener *listener, struct connection *connection)
{
    static const struct connection_events events = {.opened = connection_close};
    struct init_failure *failure = CONTAINER_OF(listener, struct init_failure, listener);
    if (connection->hello.raw)
        return REPLY_NO_LISTENER;
    if (connection->hello.is_trunk)
        return trunk_admit(listener, connection);
    struct frame frame = frame_with_text(FRAME_FAILURE, failure->code, failure->text);
    connection_adopt(connection, &events, failure, -1, &failure->callers);
    frame_send(connection, &frame);
    return REPLY_WELCOME;
}

static void stop_lingering(struct listener *listener)
{
    struct init_failure *failure = CONTAINER_OF(listener, struct init_failure, listener);
    connections_close(&failure->callers);
    timer_cancel(&failure->timer);
    listener_close(listener);
    explicit_bzero(listener, sizeof *listener);
    free(failure);
}

static void on_timer(struct timer *timer)
{
    stop_lingering(&CONTAINER_OF(timer, struct init_failure, timer)->listener);
}

struct init_failure *init_failure_reserve(void)
{
    return calloc(1, sizeof(struct init_failure));
}

void init_failure_report(struct team_control *control, const struct id *id, struct init_failure *failure)
{
    const struct team *team = control->team;
    loop_lock();
    enum rendezvous_stage stage = control->is_listening ? rendezvous_stage(control->rendezvous) : STAGE_CONNECTING;
    bool has_table = control->peer_infos;
    loop_unlock();
    /* A rank that has run short may get no connection of its event loop open, and may exit as soon as it returns. */
    bool ran_short = team->failure == ncclSystemError && stage != STAGE_NO_TABLE;
    if (team->nranks == 1 || id->magic != ID_MAGIC ||
        (ran_short && stage != STAGE_AT_ROOT && !has_table &&
         tell_root(id, team->rank, team_known_as(team, team->rank), control->failure_text))) {
        free(failure);
        return;
    }
    loop_lock();
    uint64_t until = now_ns() + GRACE_TIME;
    while (ran_short && stage != STAGE_CONNECTING && !control->failure_is_shared && loop_wait(&control->changed, until))
        ;
    if (control->is_listening && rendezvous_stage(control->rendezvous) != STAGE_NO_TABLE) {
        *failure = (struct init_failure){
            {control->listener.ticket, control->listener.credentials, admit, NULL, stop_lingering},
            {on_timer},
            .code = control->remote_code};
        memcpy(failure->text, control->remote_text, sizeof failure->text);
        /* The team holds the event loop, so this cannot fail. */
        listener_open(&failure->listener);
        timer_schedule(&failure->timer, now_ns() + LINGER_TIME);
    } else {
        free(failure);
    }
    loop_unlock();
}

void team_report_child_failure(struct team *parent, uint64_t salt, const struct team *child)
{
    struct child_failure report = {salt};
    LOOP_GUARD();
    if (child && child->failure)
        memcpy(report.text, child->control->remote_text, sizeof report.text);
    else
        blame_self(parent->rank, error_text(), report.text);
    if (control_is_served(parent->control))
        gossip_spread(parent->control->gossip, NEWS_CHILD_FAILED, EVERYONE, &report, sizeof report);
}

void team_check_child_failure(const struct team *parent, uint64_t salt, struct team *child)
{
    LOOP_GUARD();
    const struct child_failure *report = gossip_find_child_failure(parent->control->gossip, salt);
    if (report)
        control_fail(child->control, ncclRemoteError, "%.*s", ERROR_TEXT_BYTES - 1, report->text);
}
