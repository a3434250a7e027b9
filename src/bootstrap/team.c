/* A team's life, its failure, and the callbacks that report on it. */
#include "base/log.h"
#include "bootstrap/control.h"
#include "topo/identity.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A forked child may be handed its parent's team, but has none of its sockets. */
static bool is_served(const struct team_control *control)
{
    return control->listener_is_open && control->generation == loop_generation();
}

static bool observer_is_due(const struct team_control *control)
{
    return control->team->failure && control->observer.failed && !control->observer_told;
}

static void run_callbacks(struct timer *timer)
{
    struct team_control *control = CONTAINER_OF(timer, struct team_control, calling);
    control->in_callback = true;
    for (;;) {
        __auto_type on_note = control->on_note;
        struct team_observer observer = control->observer;
        bool tell_observer = observer_is_due(control);
        struct kept *note = on_note && !tell_observer ? gossip_next_note(control) : NULL;
        if (!tell_observer && !note)
            break;
        control->observer_told |= tell_observer;
        loop_unlock();
        if (note)
            on_note(control->team, note->news.origin, note->body, note->size);
        else
            observer.failed(observer.context);
        free(note);
        loop_lock();
    }
    control->in_callback = false;
    pthread_cond_broadcast(&control->changed);
}

static void await_callbacks(struct team_control *control)
{
    while (is_served(control) && !loop_is_caller() &&
           (control->in_callback || control->ticking || observer_is_due(control)))
        loop_wait(&control->changed, NEVER);
}

void team_observe(struct team *team, const struct team_observer *observer)
{
    struct team_control *control = team->control;
    loop_lock();
    await_callbacks(control);
    control->observer = observer ? *observer : (struct team_observer){0};
    control->observer_told = false;
    if (is_served(control) && observer_is_due(control))
        timer_schedule(&control->calling, 0);
    loop_unlock();
}

static void run_tick(struct team_control *control)
{
    struct team_observer observer = control->observer;
    if (!observer.tick)
        return;
    control->ticking++;
    control->ticker = pthread_self();
    loop_unlock();
    observer.tick(observer.context);
    loop_lock();
    control->ticking--;
    pthread_cond_broadcast(&control->changed);
}

void team_tick(struct team *team)
{
    struct team_control *control = team->control;
    loop_lock();
    /* A thread must not wait for itself, as it would if a signal handler called exit() during its tick. */
    while (control->ticking && !pthread_equal(control->ticker, pthread_self()) && is_served(control))
        loop_wait(&control->changed, NEVER);
    run_tick(control);
    loop_unlock();
}

void team_tick_unless_ticking(struct team *team)
{
    loop_lock();
    if (!team->control->ticking)
        run_tick(team->control);
    loop_unlock();
}

void team_on_note(struct team *team, void (*on_note)(struct team *team, int from, const void *note, size_t size))
{
    struct team_control *control = team->control;
    loop_lock();
    control->on_note = on_note;
    if (!on_note)
        await_callbacks(control);
    else if (is_served(control))
        timer_schedule(&control->calling, 0);
    loop_unlock();
}

void team_send_note(struct team *team, int peer, const void *note, size_t size)
{
    loop_lock();
    if (is_served(team->control) && size && size <= TEAM_NOTE_BYTES)
        gossip_spread(team->control, NEWS_NOTE, peer, note, size);
    loop_unlock();
}

void team_send_hint(struct team *team, int peer, const void *note, size_t size)
{
    loop_lock();
    if (is_served(team->control) && size && size <= TEAM_NOTE_BYTES)
        gossip_send_hint(team->control, peer, note, size);
    loop_unlock();
}

void control_pass_failure(const struct team_control *control, struct connection *connection)
{
    struct frame frame = frame_with_text(FRAME_FAILURE, control->remote_code, control->remote_text);
    if (control->team->failure && connection)
        frame_send(connection, &frame);
}

static void set_failure(struct team_control *control, ncclResult_t code, const char *text, ncclResult_t remote_code,
                        const char *remote_text)
{
    struct team *team = control->team;
    if (team->failure)
        return;
    snprintf(control->failure_text, sizeof control->failure_text, "%s", text);
    snprintf(control->remote_text, sizeof control->remote_text, "%s", remote_text);
    control->remote_code = remote_code;
    /* The store publishes the texts, which readers take without the lock. */
    team->failure = code;
    if (!is_served(control))
        return;
    struct connection *connection;
    control_pass_failure(control, control->upstream);
    control->calling_is_futile |= control->upstream && control->upstream->state == STATE_OPEN && !control->redirected;
    LIST_FOREACH(connection, &control->waiters, sibling)
    control_pass_failure(control, connection);
    LIST_FOREACH(connection, &control->graph, sibling)
    control_pass_failure(control, connection);
    if (team->doorbell.name)
        doorbell_ring(&team->doorbell, team->doorbell.name);
    pthread_cond_broadcast(&control->changed);
    timer_schedule(&control->calling, 0);
}

void control_take_failure(struct team_control *control, const struct frame *frame)
{
    set_failure(control, frame->code, frame->body, frame->code, frame->body);
}

static void fail_with_text(struct team_control *control, ncclResult_t code, const char *text)
{
    if (code == ncclInvalidUsage || code == ncclRemoteError || code == ncclTimeout) {
        set_failure(control, code, text, code, text);
        return;
    }
    char who[RANK_TEXT_BYTES], remote_text[RANK_TEXT_BYTES + ERROR_TEXT_BYTES + 16];
    snprintf(remote_text, sizeof remote_text, "%s failed: %s", team_describe(control->team, control->team->rank, who),
             text);
    set_failure(control, code, text, ncclRemoteError, remote_text);
}

ncclResult_t control_fail(struct team_control *control, ncclResult_t code, const char *format, ...)
{
    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fail_with_text(control, code, text);
    return control->team->failure;
}

ncclResult_t team_fail(struct team *team, ncclResult_t code, const char *format, ...)
{
    char text[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    loop_lock();
    fail_with_text(team->control, code, text);
    loop_unlock();
    return fail(team->failure, "%s", team->control->failure_text);
}

void team_abandon(struct team *team, const char *own_text, const char *remote_text)
{
    loop_lock();
    set_failure(team->control, ncclRemoteError, own_text, ncclRemoteError, remote_text);
    team->control->abandoned = true;
    pthread_cond_broadcast(&team->control->changed);
    loop_unlock();
}

ncclResult_t team_check(struct team *team)
{
    ncclResult_t code = team->failure;
    if (code == ncclSuccess)
        return ncclSuccess;
    team->failure_reported = true;
    return fail(code, "%s", team->control->failure_text);
}

const char *team_failure_text(const struct team *team)
{
    return team->control->failure_text;
}

void control_fail_for(struct team_control *control, const char *who, enum ending ending, const char *why)
{
    char self[RANK_TEXT_BYTES];
    team_describe(control->team, control->team->rank, self);
    switch (ending) {
    case ENDED_CLOSED:
        control_fail(control, ncclRemoteError, "%s has died: its process ended without leaving the communicator", who);
        break;
    case ENDED_ABSENT:
    case ENDED_NOT_WANTED:
        control_fail(control, ncclRemoteError, "%s has died or left: %s", who, why);
        break;
    case ENDED_UNREACHABLE:
        control->calling_is_futile = true;
        control_fail(control, ncclSystemError,
                     "cannot reach %s: %s. Set NCCL_SOCKET_IFNAME on each host to an interface that the others can "
                     "reach; behind a firewall, set TUTTI_PORT_RANGE",
                     who, why);
        break;
    case ENDED_SILENT:
        control_fail(control, ncclRemoteError, "the host of %s is silent, or its link to %s is cut: %s", who, self,
                     why);
        break;
    case ENDED_REJECTED:
        control_fail(control, ncclInvalidUsage, "%s cannot work with %s: %s", self, who, why);
        break;
    case ENDED_GARBLED:
        control_fail(control, ncclRemoteError, "%s sent what makes no sense: %s", who, why);
        break;
    case ENDED_LOCALLY:
        control_fail(control, ncclSystemError, "%s", why);
        break;
    case ENDED_STARVED:
        control_fail(control, ncclRemoteError, "%s failed: %s", who, why);
        break;
    }
}

enum vigil_outcome control_wait(struct team_control *control, struct vigil *vigil)
{
    const struct settings *settings = &control->team->settings;
    uint64_t warn_at = settings->warn_after && !vigil->warned ? vigil->start + settings->warn_after : NEVER;
    uint64_t fail_at = settings->timeout ? vigil->start + settings->timeout : NEVER;
    if (loop_wait(&control->changed, MIN(warn_at, fail_at)))
        return VIGIL_WOKEN;
    vigil->warned = true;
    return fail_at <= warn_at ? VIGIL_TIME_OUT : VIGIL_WARN;
}

void control_report_late(struct team_control *control, enum vigil_outcome outcome, const char *text)
{
    if (outcome == VIGIL_WARN)
        log_notice("%s", text);
    else if (outcome == VIGIL_TIME_OUT)
        control_fail(control, ncclTimeout, "%s", text);
}

struct connection *control_connect(struct team_control *control, const struct peer_info *peer, enum purpose purpose,
                                uint64_t argument)
{
    struct hello hello = {.raw = purpose == PURPOSE_LINK || purpose == PURPOSE_DESCRIPTOR,
                          .ticket = peer->ticket,
                          .purpose = purpose,
                          .rank = control->team->rank,
                          .argument = argument};
    /* Pretended hosts use TCP, so that they test it, but not for frames within one process. */
    bool over_tcp = peer->host != control->own.host && (hello.raw || peer->endpoint.name != control->own.endpoint.name);
    struct connection *connection =
        connect_to(&peer->endpoint, over_tcp, PATIENCE_NONE, hello, &control->listener.credentials);
    if (!connection)
        control_fail(control, ncclSystemError, "%s", error_text());
    return connection;
}

struct kept *control_keep(struct team_control *control, const struct frame *frame, struct kept_list *list)
{
    struct kept *kept = malloc(sizeof *kept + frame->size);
    if (!kept) {
        control_fail(control, ncclSystemError, "out of host memory for a message of %zu bytes", frame->size);
        return NULL;
    }
    kept->news = frame->news;
    kept->size = frame->size;
    if (frame->size)
        memcpy(kept->body, frame->body, frame->size);
    if (list)
        TAILQ_INSERT_TAIL(list, kept, entry);
    return kept;
}

void kept_free_all(struct kept_list *list)
{
    for (struct kept *kept = TAILQ_FIRST(list), *next; kept; kept = next) {
        next = TAILQ_NEXT(kept, entry);
        free(kept);
    }
    TAILQ_INIT(list);
}

static enum reply_status admit(struct listener *listener, struct connection *connection)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    const struct hello *hello = &connection->hello;
    if (hello->rank < 0 || hello->rank >= control->team->nranks || control->has_left)
        return REPLY_NO_LISTENER;
    if (hello->raw)
        return handout_admit(control, connection);
    return hello->purpose == PURPOSE_WAIT ? join_admit(control, connection) : gossip_admit(control, connection);
}

static void blocked(struct listener *listener)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    control->turned_away = true;
    control_fail(control, ncclSystemError, "%s", error_text());
    pthread_cond_broadcast(&control->changed);
}

static void leave(struct listener *listener)
{
    struct team_control *control = CONTAINER_OF(listener, struct team_control, listener);
    join_close(control);
    gossip_leave(control);
    control->has_left = true;
}

ncclResult_t control_open_listener(struct team_control *control)
{
    struct listener *listener = &control->listener;
    *listener = (struct listener){.ticket = control->own.ticket,
                          .credentials = {.key = tls_current_key(), .silence = control->team->settings.link_timeout},
                          .admit = admit,
                          .blocked = blocked,
                          .exiting = leave};
    memcpy(listener->credentials.secret, control->id.secret, SECRET_BYTES);
    TRY(listener_open(listener));
    control->listener_is_open = true;
    control->generation = loop_generation();
    return ncclSuccess;
}

ncclResult_t team_create(struct team **team)
{
    struct team *made = calloc(1, sizeof *made);
    struct team_control *control = calloc(1, sizeof *control);
    if (!made || !control) {
        free(made);
        free(control);
        return fail(ncclSystemError, "out of host memory for a team");
    }
    if (settings_load(&made->settings) != ncclSuccess)
        snprintf(control->bad_setting, sizeof control->bad_setting, "%s", error_text());
    made->control = control;
    control->team = made;
    control->recorder_fd = -1;
    control->calling.run = run_callbacks;
    control->own.pid = getpid();
    gethostname(control->own.hostname, sizeof control->own.hostname - 1);
    pthread_cond_init(&control->changed, NULL);
    TAILQ_INIT(&control->history);
    TAILQ_INIT(&control->blocks);
    *team = made;
    return ncclSuccess;
}

void team_destroy(struct team *team)
{
    if (!team)
        return;
    struct team_control *control = team->control;
    loop_lock();
    control->on_note = NULL;
    control->observer = (struct team_observer){0};
    await_callbacks(control);
    bool served = is_served(control);
    if (served) {
        leave(&control->listener);
        handout_close(control);
        timer_cancel(&control->calling);
        listener_close(&control->listener);
        loop_settle();
    }
    loop_unlock();
    if (served)
        network_close(team);
    if (team->recorders)
        munmap(team->recorders, team->nlocal * recorder_bytes(team->nranks));
    if (control->recorder_fd >= 0)
        close(control->recorder_fd);
    doorbell_close(&team->doorbell);
    kept_free_all(&control->history);
    kept_free_all(&control->blocks);
    free(control->links);
    free(control->peers);
    free(control->peer_infos);
    explicit_bzero(control, sizeof *control);
    free(control);
    free(team->members);
    free(team->local_ranks);
    free(team);
}

const char *team_describe(const struct team *team, int rank, char text[RANK_TEXT_BYTES])
{
    /* A rank can describe itself from any thread, even while it joins. */
    const struct team_control *control = team->control;
    if (control && rank == team->rank)
        snprintf(text, RANK_TEXT_BYTES, "rank %d (%s, pid %d)", rank, control->own.hostname, control->own.pid);
    else if (team->members && rank >= 0 && rank < team->nranks)
        snprintf(text, RANK_TEXT_BYTES, "rank %d (%s, pid %d)", rank, team->members[rank].hostname,
                 team->members[rank].pid);
    else
        snprintf(text, RANK_TEXT_BYTES, "rank %d", rank);
    return text;
}
