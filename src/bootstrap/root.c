/* The bootstrap root collects a request from every rank, and then hands out the table of members.
 * It keeps only the first few callers on the line. Later ones are sent to wait behind an earlier rank, so the ranks
 * form a tree in the order that they came. The table and failures go along that tree, and every death breaks it. */
#include "base/process.h"
#include "bootstrap/control.h"
#include "topo/identity.h"
#include <stdarg.h>

enum { FAN_OUT = 8, RANGES_LISTED = 32, AGREED_BYTES = SETTINGS_AGREED_BYTES + TEAM_NAME_BYTES };

struct bootstrap_root {
    struct listener listener;
    enum id_kind kind;
    struct acceptor *acceptor;
    struct connections callers, held;
    char holder[RANK_TEXT_BYTES];

    int nranks, count;
    struct peer_info *peer_infos; /* by rank */
    int *arrivals;
    char agreed[AGREED_BYTES]; /* as the first rank has them */
    char difference[1024];

    struct timer timer;
    struct stopwatch clock;
    uint64_t warn_at, fail_at; /* by that clock */
    int warner;
    bool warned;

    ncclResult_t failure;
    char failure_text[ERROR_TEXT_BYTES];
    int untold;

    const char *call;
    int nparent_ranks, parent_ranks[];
};

static int known_as(const struct bootstrap_root *root, int rank)
{
    return rank < root->nparent_ranks ? root->parent_ranks[rank] : rank;
}

static void watch_limits(struct bootstrap_root *root)
{
    uint64_t due = MIN(root->warn_at, root->fail_at), waited = stopwatch_read(&root->clock);
    timer_schedule(&root->timer, now_ns() + MIN(due - MIN(due, waited), WATCHDOG_TICK));
}

static void close_root(struct bootstrap_root *root)
{
    connections_close(&root->callers);
    connections_close(&root->held);
    if (root->acceptor)
        acceptor_close(root->acceptor);
    timer_cancel(&root->timer);
    listener_close(&root->listener);
    free(root->peer_infos);
    free(root->arrivals);
    free(root);
}

static void tell_held(struct bootstrap_root *root, enum frame_type type, int32_t number, const char *text)
{
    struct frame frame = frame_with_text(type, number, text);
    frame_send_all(&root->held, &frame);
}

/* A root that has failed lingers, to tell latecomers why. */
__attribute__((format(printf, 3, 4))) static void fail_root(struct bootstrap_root *root, ncclResult_t code,
                                                            const char *format, ...)
{
    if (root->failure)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(root->failure_text, sizeof root->failure_text, format, arguments);
    va_end(arguments);
    root->failure = code;
    root->untold = MAX(root->untold, root->nranks) - root->count;
    tell_held(root, FRAME_FAILURE, code, root->failure_text);
    connections_close(&root->held);
    bool all_told = root->nranks && root->untold <= 0 && root->count <= FAN_OUT;
    timer_schedule(&root->timer, all_told ? 0 : now_ns() + LINGER_TIME);
}

static void describe_absent(const struct bootstrap_root *root, char text[ERROR_TEXT_BYTES])
{
    int absent = root->nranks - root->count, ranges = 0;
    char *end = text + sprintf(text, "%s", absent == 1 ? "rank" : "ranks");
    for (int first = 0, last; first < root->nranks && ranges <= RANGES_LISTED; first = last + 1) {
        last = first;
        if (root->peer_infos[first].ticket)
            continue;
        while (last + 1 < root->nranks && !root->peer_infos[last + 1].ticket &&
               known_as(root, last + 1) == known_as(root, last) + 1)
            last++;
        const char *format = ranges == RANGES_LISTED ? "%s..." : last > first + 1 ? "%s%d-%d" : "%s%d";
        if (last == first + 1)
            last = first;
        end += sprintf(end, format, ranges++ ? ", " : " ", known_as(root, first), known_as(root, last));
    }
    sprintf(end, " %s not reached %s after %.1f s; %d of %d ranks are waiting there", absent == 1 ? "has" : "have",
            root->call, (double)root->clock.elapsed / SECOND, root->count, root->nranks);
}

static void on_timer(struct timer *timer)
{
    struct bootstrap_root *root = CONTAINER_OF(timer, struct bootstrap_root, timer);
    if (root->failure) {
        close_root(root);
        return;
    }
    uint64_t waited = stopwatch_read(&root->clock);
    if (waited < MIN(root->warn_at, root->fail_at)) {
        watch_limits(root);
        return;
    }
    char text[ERROR_TEXT_BYTES];
    describe_absent(root, text);
    if (waited >= root->fail_at) {
        fail_root(root, ncclTimeout, "%s", text);
        return;
    }
    tell_held(root, FRAME_LATE, root->warner, text);
    root->warn_at = NEVER;
    root->warned = true;
    watch_limits(root);
}

/* Notes the first line in which a rank's settings differ from the first rank's. */
static void compare_settings(struct bootstrap_root *root, const struct peer_info *peer_info, const char *theirs)
{
    const char *ours = root->agreed;
    if (root->difference[0] || strcmp(ours, theirs) == 0)
        return;
    size_t length;
    while (length = strcspn(ours, "\n"), ours[length] && strncmp(ours, theirs, length + 1) == 0) {
        ours += length + 1;
        theirs += length + 1;
    }
    char first[RANK_TEXT_BYTES], second[RANK_TEXT_BYTES];
    snprintf(root->difference, sizeof root->difference,
             "ranks differ in what must be the same on all of them\n  %s: %.*s\n  %s: %.*s",
             peer_info_describe(&root->peer_infos[root->arrivals[0]], first), (int)MIN(length, 300), ours,
             peer_info_describe(peer_info, second), (int)MIN(strcspn(theirs, "\n"), 300), theirs);
}

/* Fails the root if the rank does not fit in. */
static void add_rank(struct bootstrap_root *root, const struct frame *frame)
{
    const struct join_request *request = &frame->request;
    const struct peer_info *peer_info = &request->peer_info;
    char who[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES];
    peer_info_describe(peer_info, who);
    uint64_t now = stopwatch_read(&root->clock);
    if (root->count == 0) {
        root->nranks = request->nranks;
        root->peer_infos = calloc(root->nranks, sizeof *root->peer_infos);
        root->arrivals = calloc(root->nranks, sizeof *root->arrivals);
        memcpy(root->agreed, frame->body, frame->size);
    }
    if (!root->peer_infos || !root->arrivals) {
        fail_root(root, ncclRemoteError, "%s is out of host memory", root->holder);
    } else if (request->nranks != root->nranks) {
        root->untold = request->nranks;
        fail_root(root, ncclInvalidUsage, "ranks disagree on nranks: %s has %d, and %s has %d",
                  peer_info_describe(&root->peer_infos[root->arrivals[0]], other), root->nranks, who,
                  (int)request->nranks);
    } else if (root->peer_infos[peer_info->rank].ticket) {
        fail_root(root, ncclInvalidUsage, "two callers both claim to be rank %d: %s and %s", peer_info->rank,
                  peer_info_describe(&root->peer_infos[peer_info->rank], other), who);
    } else {
        root->peer_infos[peer_info->rank] = *peer_info;
        root->arrivals[root->count++] = peer_info->rank;
        compare_settings(root, peer_info, frame->body);
        if (request->timeout)
            root->fail_at = MIN(root->fail_at, now + request->timeout);
        if (request->warn_after && !root->warned && now + request->warn_after < root->warn_at) {
            root->warn_at = now + request->warn_after;
            root->warner = peer_info->rank;
        }
        watch_limits(root);
    }
}

static void conclude(struct bootstrap_root *root)
{
    struct frame table = {FRAME_TABLE, .body = root->peer_infos, .size = root->nranks * sizeof(struct peer_info)};
    if (root->difference[0]) {
        fail_root(root, ncclInvalidUsage, "%s", root->difference);
    } else if (random_bytes(&table.job, sizeof table.job) != ncclSuccess) {
        fail_root(root, ncclRemoteError, "%s", error_text());
    } else {
        frame_send_all(&root->held, &table);
        close_root(root);
    }
}

static void turn_away(struct bootstrap_root *root, struct connection *connection)
{
    struct frame frame = frame_with_text(FRAME_FAILURE, root->failure, root->failure_text);
    frame_send(connection, &frame);
    connection_close(connection);
}

static void take_request(struct bootstrap_root *root, struct connection *connection, const struct frame *frame)
{
    if (!root->failure)
        add_rank(root, frame);
    if (root->failure) {
        turn_away(root, connection);
        if (--root->untold == 0 && root->count <= FAN_OUT)
            timer_schedule(&root->timer, 0);
        return;
    }
    /* The last rank need not wait anywhere. */
    int arrival = root->count - 1;
    if (arrival < FAN_OUT || root->count == root->nranks) {
        connection_adopt(connection, connection->events, root, frame->peer_info.rank, &root->held);
        if (frame->peer_info.process == identity_of_process())
            peer_info_describe(&frame->peer_info, root->holder);
        tell_held(root, FRAME_WAIT_HERE, 0, root->holder);
    } else {
        frame_send(connection, &(struct frame){FRAME_WAIT_THERE,
                                               .peer_info = root->peer_infos[root->arrivals[arrival / FAN_OUT - 1]]});
        connection_close(connection);
    }
    if (root->count == root->nranks)
        conclude(root);
}

static bool on_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct bootstrap_root *root = connection->owner;
    struct frame frame;
    if (!frame_parse(type, bytes, size, MAX_RANKS, &frame))
        return false;
    if (frame.type == FRAME_JOIN && connection->peer < 0) {
        take_request(root, connection, &frame);
        return true;
    }
    if (frame.type != FRAME_FAILURE)
        return false;
    fail_root(root, frame.code, "%s", (const char *)frame.body);
    if (connection->events)
        turn_away(root, connection);
    return true;
}

static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct bootstrap_root *root = connection->owner;
    char who[RANK_TEXT_BYTES];
    const char *how = ending == ENDED_STARVED  ? "failed"
                      : ending == ENDED_SILENT ? "fell silent"
                      : ending == ENDED_RESET  ? RESET_TEXT ","
                                               : "died";
    if (ending == ENDED_LOCALLY)
        fail_root(root, ncclRemoteError, "%s failed: %s", root->holder, why);
    else if (connection->peer >= 0)
        fail_root(root, ncclRemoteError, "%s %s during %s: %s",
                  peer_info_describe(&root->peer_infos[connection->peer], who), how, root->call, why);
}

static enum reply_status admit(struct listener *listener, struct connection *connection)
{
    static const struct connection_events events = {.frame = on_frame, .ended = on_ended};
    struct bootstrap_root *root = CONTAINER_OF(listener, struct bootstrap_root, listener);
    const struct hello *hello = &connection->hello;
    if (hello->purpose != PURPOSE_RENDEZVOUS || hello->raw)
        return REPLY_NO_LISTENER;
    /* Where an id can serve again, a rank that comes back after a failure is early for the next root. */
    if (root->failure && root->kind != ID_LISTENING && !hello->argument && root->peer_infos && hello->rank >= 0 &&
        hello->rank < root->nranks && root->peer_infos[hello->rank].ticket)
        return REPLY_NO_LISTENER;
    connection_adopt(connection, &events, root, -1, &root->callers);
    return REPLY_WELCOME;
}

static void blocked(struct listener *listener)
{
    struct bootstrap_root *root = CONTAINER_OF(listener, struct bootstrap_root, listener);
    fail_root(root, ncclRemoteError, "%s failed: %s", root->holder, error_text());
}

static void exiting(struct listener *listener)
{
    struct bootstrap_root *root = CONTAINER_OF(listener, struct bootstrap_root, listener);
    fail_root(root, ncclRemoteError, "%s exited before all ranks had reached %s", root->holder, root->call);
    close_root(root);
}

static struct bootstrap_root *find_root(const struct id *id)
{
    struct listener *listener = listener_find(id->ticket);
    return listener && listener->admit == admit ? CONTAINER_OF(listener, struct bootstrap_root, listener) : NULL;
}

ncclResult_t root_open(struct id *id, const struct settings *settings, const struct team *leader)
{
    struct bootstrap_root *root = find_root(id);
    if (root && !root->failure)
        return ncclSuccess;
    if (root)
        close_root(root);
    int nparent_ranks = leader && leader->parent_ranks ? leader->nranks : 0;
    root = TRY_ALLOC(malloc(sizeof *root + nparent_ranks * sizeof(int)), "a bootstrap root");
    struct listener listener = {id->ticket, id_credentials(id, settings->link_timeout), admit, blocked, exiting};
    *root = (struct bootstrap_root){listener, id->kind, .timer.run = on_timer, .warn_at = NEVER, .fail_at = NEVER};
    root->call = leader ? leader->call : "ncclCommInitRank";
    for (; root->nparent_ranks < nparent_ranks; root->nparent_ranks++)
        root->parent_ranks[root->nparent_ranks] = leader->parent_ranks[root->nparent_ranks];
    char hostname[64] = "";
    gethostname(hostname, sizeof hostname - 1);
    snprintf(root->holder, sizeof root->holder, "the maker of the unique id (%s, pid %d)", hostname, getpid());
    ncclResult_t result = listener_open(&root->listener);
    if (result != ncclSuccess) {
        free(root);
        return result;
    }
    if (id->kind == ID_LISTENING)
        result = listeners_bind(settings, &id->endpoint);
    else if (id->kind == ID_FIXED)
        result = acceptor_open(endpoint_to_listen_at(settings->comm_id, id->endpoint), &root->acceptor);
    if (result != ncclSuccess)
        close_root(root);
    return result;
}

bool root_fail(const struct id *id, const char *text)
{
    struct bootstrap_root *root = find_root(id);
    if (root)
        fail_root(root, ncclRemoteError, "%s", text);
    return root;
}

ncclResult_t team_make_id(ncclUniqueId *bytes)
{
    struct settings settings;
    struct id id = {ID_MAGIC, PROTOCOL_VERSION, ID_LISTENING};
    reserve_standard_descriptors();
    TRY(settings_load(&settings));
    if (settings.comm_id[0]) {
        TRY(id_from_settings(&settings, &id));
    } else {
        TRY(random_bytes(&id.ticket, sizeof id.ticket));
        TRY(random_bytes(id.secret, sizeof id.secret));
        loop_lock();
        ncclResult_t result = root_open(&id, &settings, NULL);
        loop_settle();
        loop_unlock();
        TRY(result);
    }
    memcpy(bytes, &id, sizeof id);
    return ncclSuccess;
}

void team_discard_id(const ncclUniqueId *bytes)
{
    struct id id;
    memcpy(&id, bytes, sizeof id);
    LOOP_GUARD();
    struct bootstrap_root *root = find_root(&id);
    if (root && root->kind == ID_LISTENING && root->count == 0)
        close_root(root);
    loop_settle();
}
