#include "bootstrap/oob/connection.h"
#include <linux/sockios.h>
#include <linux/tcp.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>

enum { FRAME_HEARTBEAT = 0, FRAME_OUT_OF_MEMORY = INT32_MAX, RESERVE_BYTES = 4096, HEARTBEATS_PER_SILENCE = 8 };
#define LONGEST_KERNEL_TICKS (20 * MILLISECOND)
enum { KERNEL_STATE_CLOSE = 7, KERNEL_STATE_CLOSE_WAIT };
enum { MOST_KEEPALIVE_SECONDS = 32767, MOST_KEEPALIVE_PROBES = 127 };

static void buffer_append(struct byte_queue *buffer, const void *bytes, size_t size)
{
    if (size)
        memcpy(buffer->bytes + buffer->end, bytes, size);
    buffer->end += size;
}

/* Some room stays, so that a process that has run out of memory can still say so. */
static void buffer_empty(struct byte_queue *buffer)
{
    char *smaller = buffer->capacity > RESERVE_BYTES ? realloc(buffer->bytes, RESERVE_BYTES) : NULL;
    if (smaller)
        *buffer = (struct byte_queue){smaller, .capacity = RESERVE_BYTES};
    buffer->start = buffer->end = 0;
}

void connection_adopt(struct connection *connection, const struct connection_events *events, void *owner, int peer,
                      struct connections *list)
{
    connection->events = events;
    connection->owner = owner;
    connection->peer = peer;
    if (connection->sibling.le_prev)
        LIST_REMOVE(connection, sibling);
    connection->sibling.le_prev = NULL;
    if (list)
        LIST_INSERT_HEAD(list, connection, sibling);
}

/* The memory goes when `work` next runs, since the event loop may be about to look at it. */
static void discard(struct connection *connection)
{
    if (connection->closing)
        loop_linger(-1);
    connection_adopt(connection, NULL, connection->owner, connection->peer, NULL);
    connection->state = STATE_CLOSED;
    watcher_close(&connection->watcher);
    if (connection->received_fd >= 0)
        close(connection->received_fd);
    if (connection->twin) {
        connection->twin->twin = NULL;
        connection->twin->twin_closed = true;
        connection->twin->out_of_memory |= connection->out_of_memory;
        timer_schedule(&connection->twin->work, 0);
    }
    if (connection->carrier)
        connection->carrier->leave(connection);
    timer_cancel(&connection->timer);
    timer_schedule(&connection->work, 0);
}

static void reset_when_closed(const struct connection *connection)
{
    if (connection->over_tcp && connection->watcher.fd >= 0)
        setsockopt(connection->watcher.fd, SOL_SOCKET, SO_LINGER, &(struct linger){true}, sizeof(struct linger));
}

void connection_abort(struct connection *connection)
{
    if (!connection)
        return;
    reset_when_closed(connection);
    discard(connection);
}

void connection_disown(struct connection *connection)
{
    connection->events = NULL;
    watcher_want(&connection->watcher, 0);
    timer_cancel(&connection->timer);
}

static uint8_t kernel_state(const struct connection *connection)
{
    uint8_t state = 0;
    if (connection->over_tcp && connection->watcher.fd >= 0)
        getsockopt(connection->watcher.fd, IPPROTO_TCP, TCP_INFO, &state, &(socklen_t){sizeof state});
    return state;
}

bool connection_is_reset(const struct connection *connection)
{
    return kernel_state(connection) == KERNEL_STATE_CLOSE;
}

bool connection_is_half_closed(const struct connection *connection)
{
    return kernel_state(connection) == KERNEL_STATE_CLOSE_WAIT;
}

int connection_count_pending(const struct connection *connection, bool only_unsent)
{
    int bytes = 0;
    if (connection->over_tcp && !connection->carrier)
        ioctl(connection->watcher.fd, only_unsent ? SIOCOUTQNSD : SIOCOUTQ, &bytes);
    return bytes;
}

void connection_replaces(struct connection *connection, struct address peer_address, uint64_t silent_since)
{
    connection->replaces = true;
    connection->peer_address = peer_address;
    connection->silent_since = silent_since;
}

void connection_keep_alive(const struct connection *connection)
{
    uint64_t interval = connection->credentials.silence / HEARTBEATS_PER_SILENCE;
    int fd = connection->watcher.fd, seconds = (int)MIN(divide_up(interval, SECOND), MOST_KEEPALIVE_SECONDS);
    if (!seconds)
        return;
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPIDLE, &seconds, sizeof seconds);
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPINTVL, &(int){1}, sizeof(int)); /* one lost probe is no silence */
    setsockopt(fd, IPPROTO_TCP, TCP_KEEPCNT, &(int){MOST_KEEPALIVE_PROBES}, sizeof(int));
    setsockopt(fd, SOL_SOCKET, SO_KEEPALIVE, &(int){1}, sizeof(int));
}

void connection_end(struct connection *connection, enum ending ending, const char *format, ...)
{
    char why[ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(why, sizeof why, format, arguments);
    va_end(arguments);
    const struct connection_events *events = connection->events;
    if ((ending == ENDED_CLOSED || ending == ENDED_SILENT) && connection_is_reset(connection)) {
        connection->was_cut = true;
        connection->silent_since =
            ending == ENDED_SILENT ? connection->silent_since ?: connection->unanswered_since : 0;
    }
    /* A repair that fails ends as the connection that was cut would have. A trunk leaves that to its channels. */
    if (connection->replaces && !connection->hello.is_trunk &&
        (ending == ENDED_UNREACHABLE || ending == ENDED_ABSENT)) {
        uint64_t silence = connection->credentials.silence;
        /* After a long silence, the peer may have given up on this end first. */
        if (ending == ENDED_UNREACHABLE ||
            (connection->silent_since && now_ns() - connection->silent_since > silence / 4)) {
            ending = ENDED_SILENT;
            snprintf(why, sizeof why, SILENCE_TEXT, (double)silence / SECOND);
        } else if (connection->heard) {
            ending = ENDED_CLOSED;
        }
    }
    if (ending == ENDED_CLOSED && connection->was_cut)
        ending = ENDED_RESET;
    /* The peer would take an orderly close for this process's end. */
    if (ending == ENDED_SILENT || ending == ENDED_RESET)
        reset_when_closed(connection);
    /* Another thread may be using the socket of a raw connection, so that stays until its owner closes it. */
    if (events && connection->hello.raw && connection->state == STATE_OPEN)
        connection_disown(connection);
    else
        discard(connection);
    if (events && events->ended)
        events->ended(connection, ending, why);
}

bool connection_want(struct connection *connection, unsigned events)
{
    if (watcher_want(&connection->watcher, events))
        return true;
    connection_end(connection, ENDED_LOCALLY, "cannot watch a socket: %m");
    return false;
}

/* connection_send leaves room for this last frame. Without it, the peer would take the end for a death. */
void connection_run_out_of_memory(struct connection *connection)
{
    if (!connection->out_of_memory)
        buffer_append(&connection->out, &(struct frame_header){FRAME_OUT_OF_MEMORY}, sizeof(struct frame_header));
    connection->out_of_memory = true;
    timer_schedule(&connection->work, 0);
}

/* It raises no event, so any thread may call it. A broken stream is left for the reading side to report, after the
 * frames that came before the break. */
static void flush(struct connection *connection)
{
    struct byte_queue *out = &connection->out;
    struct connection *twin = connection->twin;
    if (twin && queue_size(out)) {
        if (queue_reserve(&twin->in, queue_size(out)))
            buffer_append(&twin->in, out->bytes + out->start, queue_size(out));
        else
            connection_run_out_of_memory(twin);
        timer_schedule(&twin->work, 0);
    }
    if (connection->carrier)
        connection->carrier->pass(connection, out->bytes + out->start, queue_size(out));
    while (connection->watcher.fd >= 0 && queue_size(out)) {
        ssize_t sent = connection->tls
                           ? tls_write(connection->tls, out->bytes + out->start, queue_size(out))
                           : send(connection->watcher.fd, out->bytes + out->start, queue_size(out), MSG_NOSIGNAL);
        if (sent < 0 && errno == EAGAIN) {
            watcher_want(&connection->watcher, EPOLLIN | EPOLLOUT);
            return;
        }
        if (sent < 0)
            break;
        out->start += sent;
    }
    buffer_empty(out);
    if (connection->watcher.events)
        watcher_want(&connection->watcher, EPOLLIN);
}

bool connection_send(struct connection *connection, uint32_t type, const void *head, size_t head_size, const void *body,
                     size_t body_size)
{
    struct frame_header header = {type, head_size + body_size};
    size_t padded = round_up(header.size, FRAME_ALIGNMENT);
    struct byte_queue *out = &connection->out;
    if (!connection->out_of_memory && queue_reserve(out, 2 * sizeof header + padded)) {
        buffer_append(out, &header, sizeof header);
        buffer_append(out, head, head_size);
        buffer_append(out, body, body_size);
        buffer_append(out, (char[FRAME_ALIGNMENT]){0}, padded - header.size);
    } else {
        connection_run_out_of_memory(connection);
    }
    /* The event loop gathers all that a round of events sends into one write. */
    if (loop_is_caller())
        timer_schedule(&connection->work, 0);
    else if (connection->state == STATE_OPEN)
        flush(connection);
    return !connection->out_of_memory;
}

bool connection_is_drained(struct connection *connection)
{
    return queue_size(&connection->out) == 0 && !connection->out_of_memory &&
           (!connection->carrier || connection->carrier->is_drained(connection));
}

static void deliver_frames(struct connection *connection)
{
    struct byte_queue *in = &connection->in;
    struct frame_header header;
    while (connection->events && queue_size(in) >= sizeof header) {
        memcpy(&header, in->bytes + in->start, sizeof header);
        size_t whole = sizeof header + round_up(header.size, FRAME_ALIGNMENT);
        if (header.size <= FRAME_MAX_BYTES && queue_size(in) < whole)
            return;
        const char *bytes = in->bytes + in->start + sizeof header;
        connection->heard = true;
        if (header.type == FRAME_OUT_OF_MEMORY)
            connection_end(connection, ENDED_STARVED, "out of host memory for a message");
        else if (header.size > FRAME_MAX_BYTES ||
                 (header.type != FRAME_HEARTBEAT &&
                  !connection->events->frame(connection, header.type, bytes, header.size)))
            if (connection->events)
                connection_end(connection, ENDED_GARBLED, "a message of type %u and %u bytes", header.type,
                               header.size);
        in->start += MIN(whole, queue_size(in));
    }
    if (!connection->events || !queue_size(in))
        buffer_empty(in);
}

void connection_deliver(struct connection *connection, const void *bytes, size_t size)
{
    if (connection->out_of_memory || !queue_reserve(&connection->in, size)) {
        connection_run_out_of_memory(connection);
        return;
    }
    buffer_append(&connection->in, bytes, size);
    deliver_frames(connection);
}

/* The buffer grows with the bytes that have come, never with a length that a frame claims. */
static void receive(struct connection *connection)
{
    struct byte_queue *in = &connection->in;
    do {
        if (!queue_reserve(in, RESERVE_BYTES)) {
            buffer_empty(in);
            connection_run_out_of_memory(connection);
            return;
        }
        size_t room = in->capacity - in->end;
        ssize_t got = connection->tls ? tls_read(connection->tls, in->bytes + in->end, room)
                                      : recv(connection->watcher.fd, in->bytes + in->end, room, 0);
        if (got < 0 && errno == EAGAIN)
            return;
        if (got <= 0) {
            int error = got ? errno : ECONNRESET;
            /* A reset after a long silence is no sign of death: the peer may have given up on this end first. */
            uint64_t unanswered = connection->unanswered_since ? now_ns() - connection->unanswered_since : 0;
            bool silent = error == ETIMEDOUT || error == EHOSTUNREACH || error == ENETUNREACH ||
                          unanswered > connection->credentials.silence / 4;
            connection->was_cut = error == EPROTO; /* a damaged TLS record */
            connection_end(connection, silent ? ENDED_SILENT : ENDED_CLOSED, "%s", strerror(error));
            return;
        }
        in->end += got;
        deliver_frames(connection);
    } while (connection->state == STATE_OPEN && connection->tls && tls_has_input(connection->tls));
}

/* Closing a TCP socket while the peer still sends resets it, and the kernel then drops what the peer has not
 * acknowledged. So a closed connection reads on until all of its bytes have arrived. Frames get as long as a silent
 * host does, but a receiver may be as late as it likes for raw bytes. */
static void linger(struct connection *connection)
{
    if (connection->state != STATE_OPEN)
        return;
    flush(connection);
    int unacknowledged = connection_count_pending(connection, false);
    uint64_t waited = now_ns() - connection->closed_at, silence = connection->credentials.silence;
    if ((!queue_size(&connection->out) && !unacknowledged) ||
        (!connection->hello.raw && silence && waited > MAX(silence, LINGER_TIME))) {
        discard(connection);
        return;
    }
    if (!queue_size(&connection->out) && !connection->hello.raw && connection->watcher.fd >= 0)
        shutdown(connection->watcher.fd, SHUT_WR);
    if (connection->watcher.events || connection_want(connection, EPOLLIN))
        timer_schedule(&connection->timer, now_ns() + MAX(waited / 4, MILLISECOND));
}

void connection_close(struct connection *connection)
{
    if (!connection || connection->state == STATE_CLOSED || connection->closing)
        return;
    if (connection->state == STATE_OPEN ? !connection->events : !queue_size(&connection->out)) {
        discard(connection);
        return;
    }
    connection_adopt(connection, NULL, connection->owner, connection->peer, NULL);
    connection->closing = true;
    loop_linger(+1);
    connection->closed_at = now_ns();
    if (connection->state == STATE_OPEN)
        linger(connection);
    else if (!connection->retry || connection->timer.due > connection->closed_at + REPLY_TIME)
        connection_start_heartbeat(connection);
}

void connections_close(struct connections *list)
{
    while (!LIST_EMPTY(list))
        connection_close(LIST_FIRST(list));
}

void connection_retry_at(struct connection *connection, uint64_t due, void (*retry)(struct connection *connection))
{
    connection->retry = retry;
    timer_schedule(&connection->timer, due);
}

/* A connection that was closed before it had opened gets REPLY_TIME to do so. */
void connection_start_heartbeat(struct connection *connection)
{
    uint64_t interval = divide_up(connection->credentials.silence, HEARTBEATS_PER_SILENCE);
    connection->retry = NULL;
    if (connection->closing)
        timer_schedule(&connection->timer, connection->closed_at + REPLY_TIME);
    else if (connection->over_tcp && !connection->carrier && interval)
        timer_schedule(&connection->timer, round_up(now_ns() + interval / 2, interval)); /* all in one wake-up */
    else
        timer_cancel(&connection->timer);
}

/* A host is silent when its kernel acknowledges nothing; that of a stopped process still does. Once such a process has
 * let its window fill, probes may be minutes apart, so nothing can be told. TCP_USER_TIMEOUT would call that silence.
 */
static void heartbeat(struct connection *connection)
{
    uint64_t now = now_ns(), silence = connection->credentials.silence, interval = silence / HEARTBEATS_PER_SILENCE;
    struct tcp_info info = {0};
    socklen_t size = sizeof info;
    getsockopt(connection->watcher.fd, IPPROTO_TCP, TCP_INFO, &info, &size);
    bool full = size > offsetof(struct tcp_info, tcpi_snd_wnd) && info.tcpi_snd_wnd < info.tcpi_snd_mss;
    bool waiting = !full && (info.tcpi_unacked || info.tcpi_probes);
    uint64_t quiet = info.tcpi_last_ack_recv * MILLISECOND;
    uint64_t since = connection->unanswered_since ?: connection->beat_at;
    bool answered = !waiting || (since && quiet < now - since + LONGEST_KERNEL_TICKS);
    if (answered)
        connection->silent_since = 0;
    connection->unanswered_since = !waiting ? 0 : answered || !since ? now : since;
    connection->beat_at = 0;
    /* TCP's retries grow far apart, so a new connection finds the end of an outage sooner. */
    bool may_heal = connection->events->may_heal && connection->events->may_heal(connection);
    uint64_t patience = may_heal ? MIN(MAX(interval / 2, GRACE_TIME), silence / 2) : silence - 2 * interval;
    if (waiting && now - connection->unanswered_since >= patience) {
        connection->silent_since = connection->silent_since ?: connection->unanswered_since;
        connection->was_cut = may_heal && now - connection->silent_since < silence;
        connection_end(connection, ENDED_SILENT, SILENCE_TEXT, (double)silence / SECOND);
        return;
    }
    if (connection->state == STATE_OPEN && !connection->hello.raw && !waiting && !queue_size(&connection->out)) {
        connection->beat_at = now;
        connection_send(connection, FRAME_HEARTBEAT, NULL, 0, NULL, 0);
    }
    connection_start_heartbeat(connection);
}

static void become_open(struct connection *connection)
{
    connection->state = STATE_OPEN;
    if (connection->watcher.fd >= 0 && !connection_want(connection, connection->hello.raw ? 0 : EPOLLIN))
        return;
    timer_schedule(&connection->work, 0);
    if (connection->events && connection->events->opened)
        connection->events->opened(connection);
}

static void secure(struct connection *connection)
{
    if (tls_handshake(connection->tls) == 0)
        become_open(connection);
    else if (errno == EPROTO)
        connection_end(connection, ENDED_REJECTED,
                       "the TLS handshake failed. Give all ranks one key in ncclSetEncryption");
    else if (errno != EAGAIN)
        connection_end(connection, ENDED_CLOSED, "%m");
}

void connection_begin(struct connection *connection)
{
    connection_start_heartbeat(connection);
    if (connection->over_tcp && !connection->carrier)
        address_of_peer(connection->watcher.fd, &connection->peer_address);
    if (!connection->hello.encrypted) {
        become_open(connection);
    } else if (tls_open(connection->watcher.fd, !connection->calling, &connection->credentials.key, &connection->tls)) {
        connection_end(connection, ENDED_LOCALLY, "%s", error_text());
    } else {
        connection->state = STATE_SECURING;
        secure(connection);
    }
}

static void on_work(struct timer *timer)
{
    struct connection *connection = CONTAINER_OF(timer, struct connection, work);
    if (connection->state == STATE_CLOSED) {
        tls_close(connection->tls);
        free(connection->in.bytes);
        free(connection->out.bytes);
        free(connection);
    } else if (connection->closing) {
        linger(connection);
    } else if (connection->out_of_memory) {
        const struct connection_events *events = connection->events;
        connection_close(connection);
        if (events && events->ended)
            events->ended(connection, ENDED_LOCALLY, "out of host memory for a message");
    } else if (connection->state == STATE_OPEN && !connection->hello.raw) {
        flush(connection);
        if (connection->events->drained && connection_is_drained(connection))
            connection->events->drained(connection);
        deliver_frames(connection);
        if (connection->twin_closed && connection->state == STATE_OPEN)
            connection_end(connection, ENDED_CLOSED, "%s", strerror(ECONNRESET));
    }
}

static void on_ready(struct watcher *watcher)
{
    struct connection *connection = CONTAINER_OF(watcher, struct connection, watcher);
    if (connection->state == STATE_OPEN && connection->events && connection->events->ready) {
        connection->events->ready(connection);
    } else if (connection->state == STATE_OPEN) {
        if (watcher->events & EPOLLOUT)
            timer_schedule(&connection->work, 0);
        receive(connection);
    } else if (connection->state == STATE_SECURING) {
        secure(connection);
    } else {
        connection->shake_hands(connection);
    }
}

static void on_timer(struct timer *timer)
{
    struct connection *connection = CONTAINER_OF(timer, struct connection, timer);
    if (connection->closing && connection->state == STATE_OPEN)
        linger(connection);
    else if (connection->closing ? now_ns() >= connection->closed_at + REPLY_TIME : !connection->events)
        discard(connection);
    else if (connection->retry)
        connection->retry(connection);
    else
        heartbeat(connection);
}

void *connection_create(size_t size, void (*shake_hands)(struct connection *connection))
{
    struct connection *connection = calloc(1, size);
    char *in = malloc(RESERVE_BYTES), *out = malloc(RESERVE_BYTES);
    if (!connection || !in || !out) {
        free(connection);
        free(in);
        free(out);
        error_set("out of host memory for a connection");
        return NULL;
    }
    *connection = (struct connection){.received_fd = -1,
                                      .watcher = {.fd = -1, .ready = on_ready},
                                      .work.run = on_work,
                                      .timer.run = on_timer,
                                      .shake_hands = shake_hands,
                                      .in = {in, .capacity = RESERVE_BYTES},
                                      .out = {out, .capacity = RESERVE_BYTES}};
    return connection;
}

void connection_take_socket(struct connection *connection, int fd)
{
    watcher_open(&connection->watcher, fd);
    if (connection->over_tcp)
        setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}
