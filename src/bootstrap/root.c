/* A meeting collects a check-in from every rank, and then hands out the table of members.
 * It keeps only the first few callers on the line. Later ones are sent to wait behind an earlier rank, so the ranks
 * form a tree in the order that they came. The table and failures go along that tree, and every death breaks it. */
#include "bootstrap/control.h"
#include "topo/identity.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FAN_OUT = 8, RANGES_LISTED = 32, AGREED_BYTES = SETTINGS_AGREED_BYTES + TEAM_NAME_BYTES };
/* A meeting that has failed stays this long, to tell latecomers why. */
#define WAKE_TIME (5 * SECOND)

struct meeting {
    struct door door;
    enum id_kind kind;
    struct listener *listener;
    struct connections callers, held;
    char holder[RANK_TEXT_BYTES];

    int nranks, count;
    struct peer_info *records; /* by rank */
    int *arrivals;
    char agreed[AGREED_BYTES]; /* as the first rank has them */
    char difference[1024];

    struct task timer;
    uint64_t start, warn_at, fail_at;
    int warner;
    bool warned;

    ncclResult_t failure;
    char failure_text[ERROR_TEXT_BYTES];
    int untold;
};

static void close_meeting(struct meeting *meeting)
{
    connections_close(&meeting->callers);
    connections_close(&meeting->held);
    if (meeting->listener)
        listener_close(meeting->listener);
    task_cancel(&meeting->timer);
    door_close(&meeting->door);
    free(meeting->records);
    free(meeting->arrivals);
    free(meeting);
}

static void tell_held(struct meeting *meeting, struct frame frame)
{
    struct connection *connection;
    LIST_FOREACH(connection, &meeting->held, sibling)
    frame_send(connection, &frame);
}

__attribute__((format(printf, 3, 4))) static void fail_meeting(struct meeting *meeting, ncclResult_t code,
                                                               const char *format, ...)
{
    if (meeting->failure)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(meeting->failure_text, sizeof meeting->failure_text, format, arguments);
    va_end(arguments);
    meeting->failure = code;
    meeting->untold = MAX(meeting->untold, meeting->nranks) - meeting->count;
    tell_held(meeting, frame_with_text(FRAME_FAILURE, code, meeting->failure_text));
    connections_close(&meeting->held);
    bool all_told = meeting->nranks && meeting->untold <= 0 && meeting->count <= FAN_OUT;
    task_schedule(&meeting->timer, all_told ? 0 : now_ns() + WAKE_TIME);
}

static void describe_absent(const struct meeting *meeting, char text[ERROR_TEXT_BYTES])
{
    int absent = meeting->nranks - meeting->count, ranges = 0;
    char *end = text + sprintf(text, "%s", absent == 1 ? "rank" : "ranks");
    for (int first = 0, last; first < meeting->nranks && ranges <= RANGES_LISTED; first = last + 1) {
        last = first;
        if (meeting->records[first].ticket)
            continue;
        while (last + 1 < meeting->nranks && !meeting->records[last + 1].ticket)
            last++;
        const char *format = ranges == RANGES_LISTED ? "%s..." : last > first + 1 ? "%s%d-%d" : "%s%d";
        if (last == first + 1)
            last = first;
        end += sprintf(end, format, ranges++ ? ", " : " ", first, last);
    }
    sprintf(end, " %s not reached ncclCommInitRank after %.1f s; %d of %d ranks are waiting there",
            absent == 1 ? "has" : "have", (double)(now_ns() - meeting->start) / SECOND, meeting->count,
            meeting->nranks);
}

static void set_timer(struct meeting *meeting)
{
    uint64_t due = MIN(meeting->warned ? NEVER : meeting->warn_at, meeting->fail_at);
    if (due != NEVER)
        task_schedule(&meeting->timer, due);
}

static void on_timer(struct task *task)
{
    struct meeting *meeting = CONTAINER_OF(task, struct meeting, timer);
    if (meeting->failure) {
        close_meeting(meeting);
        return;
    }
    char text[ERROR_TEXT_BYTES];
    describe_absent(meeting, text);
    if (now_ns() >= meeting->fail_at) {
        fail_meeting(meeting, ncclTimeout, "%s", text);
        return;
    }
    tell_held(meeting, frame_with_text(FRAME_LATE, meeting->warner, text));
    meeting->warned = true;
    set_timer(meeting);
}

/* Notes the first line in which a rank's settings differ from the first rank's. */
static void compare_settings(struct meeting *meeting, const struct peer_info *record, const char *theirs)
{
    const char *ours = meeting->agreed;
    if (meeting->difference[0] || strcmp(ours, theirs) == 0)
        return;
    size_t length;
    while (length = strcspn(ours, "\n"), ours[length] && strncmp(ours, theirs, length + 1) == 0) {
        ours += length + 1;
        theirs += length + 1;
    }
    char first[RANK_TEXT_BYTES], second[RANK_TEXT_BYTES];
    snprintf(meeting->difference, sizeof meeting->difference,
             "ranks differ in what must be the same on all of them\n  %s: %.*s\n  %s: %.*s",
             record_describe(&meeting->records[meeting->arrivals[0]], first), (int)MIN(length, 300), ours,
             record_describe(record, second), (int)MIN(strcspn(theirs, "\n"), 300), theirs);
}

/* Fails the meeting if the rank does not fit in. */
static void seat(struct meeting *meeting, const struct frame *frame)
{
    const struct check_in *check_in = &frame->check_in;
    const struct peer_info *record = &check_in->record;
    char who[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES];
    record_describe(record, who);
    uint64_t now = now_ns();
    if (meeting->count == 0) {
        meeting->start = now;
        meeting->nranks = check_in->nranks;
        meeting->records = calloc(meeting->nranks, sizeof *meeting->records);
        meeting->arrivals = calloc(meeting->nranks, sizeof *meeting->arrivals);
        memcpy(meeting->agreed, frame->body, frame->size);
    }
    if (!meeting->records || !meeting->arrivals) {
        fail_meeting(meeting, ncclRemoteError, "%s is out of host memory", meeting->holder);
    } else if (check_in->nranks != meeting->nranks) {
        meeting->untold = check_in->nranks;
        fail_meeting(meeting, ncclInvalidUsage, "ranks disagree on nranks: %s has %d, and %s has %d",
                     record_describe(&meeting->records[meeting->arrivals[0]], other), meeting->nranks, who,
                     (int)check_in->nranks);
    } else if (meeting->records[record->rank].ticket) {
        fail_meeting(meeting, ncclInvalidUsage, "two callers both claim to be rank %d: %s and %s", record->rank,
                     record_describe(&meeting->records[record->rank], other), who);
    } else {
        meeting->records[record->rank] = *record;
        meeting->arrivals[meeting->count++] = record->rank;
        compare_settings(meeting, record, frame->body);
        if (check_in->timeout)
            meeting->fail_at = MIN(meeting->fail_at, now + check_in->timeout);
        if (check_in->warn_after && now + check_in->warn_after < meeting->warn_at) {
            meeting->warn_at = now + check_in->warn_after;
            meeting->warner = record->rank;
        }
        set_timer(meeting);
    }
}

static void conclude(struct meeting *meeting)
{
    struct frame table = {FRAME_TABLE, .body = meeting->records, .size = meeting->nranks * sizeof(struct peer_info)};
    if (meeting->difference[0]) {
        fail_meeting(meeting, ncclInvalidUsage, "%s", meeting->difference);
    } else if (random_bytes(&table.job, sizeof table.job) != ncclSuccess) {
        fail_meeting(meeting, ncclRemoteError, "%s", error_text());
    } else if (!connections_make_room(&meeting->held, sizeof table.job + table.size)) {
        /* Ranks that got the table would take those that did not for dead. */
        fail_meeting(meeting, ncclRemoteError, "%s is out of host memory", meeting->holder);
    } else {
        tell_held(meeting, table);
        close_meeting(meeting);
    }
}

static void turn_away(struct meeting *meeting, struct connection *connection)
{
    struct frame frame = frame_with_text(FRAME_FAILURE, meeting->failure, meeting->failure_text);
    frame_send(connection, &frame);
    connection_close(connection);
}

static void check_in(struct meeting *meeting, struct connection *connection, const struct frame *frame)
{
    if (!meeting->failure)
        seat(meeting, frame);
    if (meeting->failure) {
        turn_away(meeting, connection);
        if (--meeting->untold == 0 && meeting->count <= FAN_OUT)
            task_schedule(&meeting->timer, 0);
        return;
    }
    /* The last rank need not wait anywhere. */
    int arrival = meeting->count - 1;
    if (arrival < FAN_OUT || meeting->count == meeting->nranks) {
        connection_adopt(connection, connection->events, meeting, frame->record.rank, &meeting->held);
        if (frame->record.process == identity_of_process())
            record_describe(&frame->record, meeting->holder);
        tell_held(meeting, frame_with_text(FRAME_WAIT_HERE, 0, meeting->holder));
    } else {
        frame_send(connection, &(struct frame){FRAME_WAIT_THERE,
                                               .record = meeting->records[meeting->arrivals[arrival / FAN_OUT - 1]]});
        connection_close(connection);
    }
    if (meeting->count == meeting->nranks)
        conclude(meeting);
}

static bool on_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct meeting *meeting = connection->owner;
    struct frame frame;
    if (!frame_parse(type, bytes, size, MAX_RANKS, &frame))
        return false;
    if (frame.type == FRAME_CHECK_IN && connection->peer < 0) {
        check_in(meeting, connection, &frame);
        return true;
    }
    if (frame.type != FRAME_FAILURE)
        return false;
    fail_meeting(meeting, frame.code, "%s", (const char *)frame.body);
    if (connection->events)
        turn_away(meeting, connection);
    return true;
}

static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct meeting *meeting = connection->owner;
    char who[RANK_TEXT_BYTES];
    if (ending == ENDED_LOCALLY)
        fail_meeting(meeting, ncclRemoteError, "%s failed: %s", meeting->holder, why);
    else if (connection->peer >= 0 && ending == ENDED_STARVED)
        fail_meeting(meeting, ncclRemoteError, "%s failed: %s",
                     record_describe(&meeting->records[connection->peer], who), why);
    else if (connection->peer >= 0)
        fail_meeting(meeting, ncclRemoteError, "%s %s during ncclCommInitRank: %s",
                     record_describe(&meeting->records[connection->peer], who),
                     ending == ENDED_SILENT ? "fell silent" : "died", why);
}

static enum verdict admit(struct door *door, struct connection *connection)
{
    static const struct connection_events events = {.frame = on_frame, .ended = on_ended};
    struct meeting *meeting = CONTAINER_OF(door, struct meeting, door);
    const struct hello *hello = &connection->hello;
    if (hello->purpose != PURPOSE_CHECK_IN || hello->raw)
        return VERDICT_NO_DOOR;
    /* Where an id can serve again, a rank that comes back after a failure is early for the next meeting. */
    if (meeting->failure && meeting->kind != ID_LISTENING && !hello->argument && meeting->records && hello->rank >= 0 &&
        hello->rank < meeting->nranks && meeting->records[hello->rank].ticket)
        return VERDICT_NO_DOOR;
    connection_adopt(connection, &events, meeting, -1, &meeting->callers);
    return VERDICT_WELCOME;
}

static void blocked(struct door *door)
{
    struct meeting *meeting = CONTAINER_OF(door, struct meeting, door);
    fail_meeting(meeting, ncclRemoteError, "%s failed: %s", meeting->holder, error_text());
}

static void exiting(struct door *door)
{
    struct meeting *meeting = CONTAINER_OF(door, struct meeting, door);
    fail_meeting(meeting, ncclRemoteError, "%s exited before all ranks had reached ncclCommInitRank", meeting->holder);
    close_meeting(meeting);
}

static struct meeting *find_meeting(const struct id *id)
{
    struct door *door = door_find(id->ticket);
    return door && door->admit == admit ? CONTAINER_OF(door, struct meeting, door) : NULL;
}

/* A name may stand for several addresses, of which this host need not have all. */
static ncclResult_t listen_at_fixed_address(struct meeting *meeting, const struct endpoint *endpoint)
{
    ncclResult_t result = listener_open(&endpoint->addresses[0], &meeting->listener);
    for (int i = 1; result != ncclSuccess && i < ENDPOINT_ADDRESSES && endpoint->addresses[i].port; i++)
        result = listener_open(&endpoint->addresses[i], &meeting->listener);
    return result;
}

ncclResult_t meeting_open(struct id *id, const struct settings *settings)
{
    struct meeting *meeting = find_meeting(id);
    if (meeting && !meeting->failure)
        return ncclSuccess;
    if (meeting)
        close_meeting(meeting);
    if (!(meeting = malloc(sizeof *meeting)))
        return fail_errno("cannot allocate a meeting");
    *meeting = (struct meeting){
        .door = {id->ticket, {.key = tls_current_key(), .silence = settings->link_timeout}, admit, blocked, exiting},
        .kind = id->kind,
        .timer.run = on_timer,
        .warn_at = NEVER,
        .fail_at = NEVER};
    memcpy(meeting->door.credentials.secret, id->secret, SECRET_BYTES);
    char hostname[64] = "";
    gethostname(hostname, sizeof hostname - 1);
    snprintf(meeting->holder, sizeof meeting->holder, "the maker of the unique id (%s, pid %d)", hostname, getpid());
    ncclResult_t result = door_open(&meeting->door);
    if (result != ncclSuccess) {
        free(meeting);
        return result;
    }
    if (id->kind == ID_LISTENING)
        result = doors_listen(settings, &id->endpoint);
    else if (id->kind == ID_FIXED)
        result = listen_at_fixed_address(meeting, &id->endpoint);
    if (result != ncclSuccess)
        close_meeting(meeting);
    return result;
}

bool meeting_fail(const struct id *id, const char *text)
{
    struct meeting *meeting = find_meeting(id);
    if (meeting)
        fail_meeting(meeting, ncclRemoteError, "%s", text);
    return meeting;
}

void meeting_cancel(const struct id *id)
{
    struct meeting *meeting = find_meeting(id);
    if (meeting && meeting->kind == ID_LISTENING && meeting->count == 0)
        close_meeting(meeting);
}
