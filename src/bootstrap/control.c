#include "bootstrap/control.h"
#include "base/log.h"
#include <stdarg.h>

static struct {
    uint64_t at;
    char text[ERROR_TEXT_BYTES / 2];
} latest_failure;

bool control_is_served(const struct team_control *control)
{
    return control->is_listening && control->generation == loop_generation();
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
    snprintf(control->failure_text, sizeof control->failure_text, "%.*s", ERROR_TEXT_BYTES - 1, text);
    snprintf(control->remote_text, sizeof control->remote_text, "%.*s", ERROR_TEXT_BYTES - 1, remote_text);
    control->remote_code = remote_code;
    if (!control->is_abandoned) {
        latest_failure.at = now_ns();
        snprintf(latest_failure.text, sizeof latest_failure.text, "%.*s", (int)sizeof latest_failure.text - 1,
                 remote_text);
    }
    if (team->recorder && control_is_served(control)) {
        memcpy(team->recorder->failure_text, control->remote_text, sizeof control->remote_text);
        team->recorder->failure = remote_code;
    }
    /* The store publishes the texts, which readers take without the lock. */
    team->failure = code;
    if (!control_is_served(control))
        return;
    struct frame frame = frame_with_text(FRAME_FAILURE, remote_code, control->remote_text);
    control->on_failure(control, &frame);
    if (team->doorbell.name)
        doorbell_ring(&team->doorbell, team->doorbell.name);
    pthread_cond_broadcast(&control->changed);
}

void control_take_failure(struct team_control *control, const struct frame *frame)
{
    set_failure(control, frame->code, frame->body, frame->code, frame->body);
    control->failure_is_shared = true;
    pthread_cond_broadcast(&control->changed);
}

bool team_adopt_local_failure(struct team *team)
{
    LOOP_GUARD();
    for (int local = 0; local < team->nlocal && !team->failure; local++) {
        const struct recorder *recorder = recorder_at(team->recorders, team->nranks, local);
        ncclResult_t code = recorder->failure;
        if (code)
            set_failure(team->control, code, recorder->failure_text, code, recorder->failure_text);
    }
    return team->failure;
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

/* Not inlined, so that the text has left a small stack before the failure is logged. */
__attribute__((noinline, format(printf, 3, 0))) static void
fail_with_format(struct team_control *control, ncclResult_t code, const char *format, va_list arguments)
{
    char text[ERROR_TEXT_BYTES];
    vsnprintf(text, sizeof text, format, arguments);
    fail_with_text(control, code, text);
}

ncclResult_t control_fail(struct team_control *control, ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    fail_with_format(control, code, format, arguments);
    va_end(arguments);
    return control->team->failure;
}

ncclResult_t team_fail(struct team *team, ncclResult_t code, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    loop_lock();
    fail_with_format(team->control, code, format, arguments);
    loop_unlock();
    va_end(arguments);
    return fail(team->failure, "%s", team->control->failure_text);
}

void team_abandon(struct team *team, const char *own_text, const char *remote_text)
{
    LOOP_GUARD();
    team->control->is_abandoned = true;
    set_failure(team->control, ncclRemoteError, own_text, ncclRemoteError, remote_text);
}

void append_recent_failure(char text[ERROR_TEXT_BYTES])
{
    LOOP_GUARD();
    if (latest_failure.at && now_ns() - latest_failure.at < LINGER_TIME)
        APPEND(text, ERROR_TEXT_BYTES, ". Shortly before, another of its communicators had failed: %s",
               latest_failure.text);
}

void team_fail_with(struct team *team, const struct team *failed, const char *preface)
{
    char text[ERROR_TEXT_BYTES + 128], remote_text[ERROR_TEXT_BYTES + 128];
    snprintf(text, sizeof text, "%.100s: %s", preface, failed->control->failure_text);
    snprintf(remote_text, sizeof remote_text, "%.100s: %s", preface, failed->control->remote_text);
    LOOP_GUARD();
    set_failure(team->control, failed->failure, text, failed->control->remote_code, remote_text);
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

ncclResult_t control_fail_for(struct team_control *control, const char *who, enum ending ending, const char *why)
{
    char self[RANK_TEXT_BYTES];
    team_describe(control->team, control->team->rank, self);
    switch (ending) {
    case ENDED_CLOSED:
        return control_fail(control, ncclRemoteError, "%s has died: its process ended without leaving the communicator",
                            who);
    case ENDED_RESET:
        return control_fail(control, ncclRemoteError, "%s " RESET_TEXT, who);
    case ENDED_ABSENT:
    case ENDED_NOT_WANTED:
        return control_fail(control, ncclRemoteError, "%s has died or left: %s", who, why);
    case ENDED_UNREACHABLE:
        return control_fail(
            control, ncclSystemError,
            "cannot reach %s: %s. Set NCCL_SOCKET_IFNAME on each host to an interface that the others can "
            "reach; behind a firewall, set TUTTI_PORT_RANGE",
            who, why);
    case ENDED_SILENT:
        return control_fail(control, ncclRemoteError, "the host of %s is silent, or its link to %s is cut: %s", who,
                            self, why);
    case ENDED_REJECTED:
        return control_fail(control, ncclInvalidUsage, "%s cannot work with %s: %s", self, who, why);
    case ENDED_GARBLED:
        return control_fail(control, ncclRemoteError, "%s sent what makes no sense: %s", who, why);
    case ENDED_LOCALLY:
        return control_fail(control, ncclSystemError, "%s", why);
    default:
        return control_fail(control, ncclRemoteError, "%s failed: %s", who, why);
    }
}

enum lateness control_wait(struct team_control *control, struct deadline *deadline)
{
    const struct settings *settings = &control->team->settings;
    uint64_t warn_at = settings->warn_after && !deadline->warned ? deadline->extension + settings->warn_after : NEVER;
    uint64_t fail_at = settings->timeout ? deadline->extension + settings->timeout : NEVER;
    uint64_t waited = stopwatch_read(&deadline->clock), due = MIN(warn_at, fail_at);
    if (loop_wait(&control->changed, now_ns() + MIN(due - MIN(due, waited), WATCHDOG_TICK)) ||
        stopwatch_read(&deadline->clock) < due)
        return LATE_NOT_YET;
    deadline->warned = true;
    return fail_at <= warn_at ? LATE_TIME_OUT : LATE_WARN;
}

void control_report_late(struct team_control *control, enum lateness lateness, const char *text)
{
    if (lateness == LATE_WARN)
        log_notice("%s", text);
    else if (lateness == LATE_TIME_OUT)
        control_fail(control, ncclTimeout, "%s", text);
}

struct connection *control_connect(struct team_control *control, const struct peer_info *peer, enum purpose purpose,
                                   uint64_t argument)
{
    struct hello hello = {.raw = purpose >= PURPOSE_LINK,
                          .ticket = peer->ticket,
                          .purpose = purpose,
                          .rank = control->team->rank,
                          .argument = argument};
    /* Pretended hosts use TCP, so that they test it, but not for frames within one process. */
    bool is_far = peer->endpoint.name != control->own.endpoint.name;
    bool over_tcp = peer->host != control->own.host && (hello.raw || is_far);
    const struct credentials *credentials = &control->listener.credentials;
    struct connection *connection = is_far && (purpose == PURPOSE_GRAPH || purpose == PURPOSE_REPAIR)
                                        ? channel_open(&peer->endpoint, over_tcp, hello, credentials)
                                        : connect_to(&peer->endpoint, over_tcp, RETRY_NONE, hello, credentials);
    if (!connection)
        control_fail(control, ncclSystemError, "%s", error_text());
    return connection;
}

void control_report_repair(const struct team_control *control, const struct connection *connection)
{
    const struct team *team = control->team;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    if (connection->replaces)
        log_notice("%s has repaired a %s connection to %s, which %s", team_describe(team, team->rank, self),
                   connection->hello.raw ? "data" : "control", team_describe(team, connection->peer, who),
                   connection->silent_since ? "had fallen silent" : "was reset");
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

void team_label(struct team *team, const char *name, const int *global_ranks)
{
    LOOP_GUARD();
    if (name)
        snprintf(team->name, sizeof team->name, "%s", name);
    for (int rank = 0; global_ranks && rank < team->nranks; rank++)
        team->members[rank].global_rank = global_ranks[rank];
    team->has_global_ranks |= global_ranks != NULL;
}

const char *team_describe(const struct team *team, int rank, char text[RANK_TEXT_BYTES])
{
    /* A rank can describe itself from any thread, even while it joins. */
    const struct team_control *control = team->control;
    int number = team_known_as(team, rank);
    if (team->has_global_ranks && rank >= 0 && rank < team->nranks)
        snprintf(text, RANK_TEXT_BYTES, "global rank %d (%s, pid %d, rank %d here)", team->members[rank].global_rank,
                 team->members[rank].hostname, team->members[rank].pid, rank);
    else if (control && rank == team->rank)
        snprintf(text, RANK_TEXT_BYTES, "rank %d (%s, pid %d)", number, control->own.hostname, control->own.pid);
    else if (team->members && rank >= 0 && rank < team->nranks)
        snprintf(text, RANK_TEXT_BYTES, "rank %d (%s, pid %d)", number, team->members[rank].hostname,
                 team->members[rank].pid);
    else
        snprintf(text, RANK_TEXT_BYTES, "rank %d", number);
    return text;
}
