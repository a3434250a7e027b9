/* A link made of UCX's active messages. Short pieces are copied, within a window. A long piece stays in the sender's
 * memory until the receiver fetches it, straight into its own. Each message also says how much its sender has received.
 * A piece that moves in place counts as long, and is never fetched into a copy.
 *
 * UCX cannot cancel a transfer. To withdraw, a link asks its peer to drop what it has not begun, and waits for the
 * rest. If the peer does not answer, the link closes the endpoint, which breaks the process's other links to that peer
 * too. */
#include "base/log.h"
#include "transport/net/ucx_worker.h"
#include "transport/pieces.h"
#include <sys/socket.h>

/* The long messages in flight are what 400 Gb/s carries in 0.3 ms. */
static const size_t LONG_FROM_BYTES = 32 * KIB, LONGEST_COPY = 64 * KIB, LONGEST_MESSAGE = 2 * MIB,
                    MOST_IN_FLIGHT = 16 * MIB, WINDOW_BYTES = 4 * MIB;
/* A long message that nobody has asked for by then is taken in, within the window, so that its sender can run ahead. */
static const uint64_t PATIENCE = 10 * MILLISECOND;
/* A piece this short, such as a message's header, rides in the announcement of the long piece that follows it. */
enum { LONGEST_PREFIX = sizeof(struct message_header) + SOCKET_HEADER_PADDING };

struct ucx_header {
    uint32_t port, link;
    uint64_t start;              /* of its bytes in the stream; if the sending has stopped, where the stream ends */
    uint64_t received, consumed; /* of the other direction: safe at this end, and passed on to the caller */
    bool stopped[2], wants_answer, is_leaving, is_in_place;
};

/* It is UCX's while it moves, and frees itself if it has lost its link by the end. */
struct ucx_message {
    TAILQ_ENTRY(ucx_message) entry;
    struct ucx_link *link;
    enum { MESSAGE_ANNOUNCED, MESSAGE_MOVING, MESSAGE_DONE, MESSAGE_LOST } state;
    uint64_t start, end, announced_at;
    void *announcement;
    ucp_ep_h endpoint;          /* that it came by */
    char *copy;                 /* NULL if its bytes are in the caller's memory, or still with the sender */
    struct link_memory *memory; /* in which it moves in place, or NULL */
    size_t prefix_bytes;
    struct ucx_header header;    /* as it was sent, by either end */
    char prefix[LONGEST_PREFIX]; /* the bytes before `start`, which UCX sends as the rest of the header */
};
_Static_assert(offsetof(struct ucx_message, prefix) == offsetof(struct ucx_message, header) + sizeof(struct ucx_header),
               "they are sent as one");
TAILQ_HEAD(ucx_messages, ucx_message);
/* The body may drop the message. */
#define FOR_EACH_MESSAGE(list)                                                                                         \
    for (struct ucx_message *message = TAILQ_FIRST(list), *next; message && (next = TAILQ_NEXT(message, entry), true); \
         message = next)

/* It lives as long as its port. */
struct ucx_link {
    struct link link;
    struct link_methods methods;
    struct ucx_port *port;
    struct ucx_worker *worker;
    struct ucx_peer *peer; /* NULL until it is opened */
    LIST_ENTRY(ucx_link) entry;
    SLIST_ENTRY(ucx_link) stirred_entry;
    bool is_stirred, has_sleeper, owes_answer, took_in_last;
    ucs_status_t broken;
    int alarm_fd;

    struct ucx_header own, heard;    /* the last sent, but for `stopped`, and the furthest received */
    struct ucx_messages messages[2]; /* by `sending`, in the stream's order; only long ones are kept when sent */
    uint64_t sent, reported, consumed;
    uint64_t asked; /* how far the caller's last receive reached */
};

/* UCX's callbacks only take note, and `tend` acts afterwards. */
static void stir(struct ucx_link *link)
{
    if (!link->is_stirred)
        SLIST_INSERT_HEAD(&link->worker->stirred, link, stirred_entry);
    link->is_stirred = true;
}

static void note_outcome(struct ucx_link *link, ucs_status_t status)
{
    link->broken = link->broken ?: status;
    stir(link);
}

static struct ucx_message *make_message(struct ucx_link *link, uint64_t start, size_t bytes, bool has_copy)
{
    struct ucx_message *message = malloc(sizeof *message);
    char *copy = has_copy ? malloc(bytes) : NULL;
    if (message && (copy || !has_copy)) {
        *message = (struct ucx_message){.link = link, MESSAGE_DONE, start, start + bytes, .copy = copy};
        return message;
    }
    free(message);
    free(copy);
    note_outcome(link, UCS_ERR_NO_MEMORY);
    return NULL;
}

static void on_sent(void *request, ucs_status_t status, void *context)
{
    struct ucx_message *message = context;
    if (request)
        ucx.ucp_request_free(request);
    message->state = status == UCS_OK ? MESSAGE_DONE : MESSAGE_LOST;
    if (message->link) {
        note_outcome(message->link, status);
    } else {
        free(message->copy);
        free(message);
    }
}

static void on_fetched(void *request, ucs_status_t status, size_t bytes, void *context)
{
    (void)bytes;
    on_sent(request, status, context);
}

static void drop(struct ucx_link *link, bool sending, struct ucx_message *message)
{
    TAILQ_REMOVE(&link->messages[sending], message, entry);
    message->link = NULL;
    if (message->state == MESSAGE_ANNOUNCED)
        ucx.ucp_am_data_release(link->worker->handle, message->announcement);
    if (message->state != MESSAGE_MOVING)
        on_sent(NULL, UCS_OK, message);
}

static ucp_request_param_t start_moving(struct ucx_message *message)
{
    struct ucx_link *link = message->link;
    if (link->peer)
        link->peer->was_used = link->worker->needs_probes = true;
    message->state = MESSAGE_MOVING;
    const struct link_memory *memory = message->memory;
    void *key = memory ? memory->key : NULL;
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                                 UCP_OP_ATTR_FIELD_MEMORY_TYPE | (key ? UCP_OP_ATTR_FIELD_MEMH : 0),
                                 .user_data = message,
                                 .memory_type = ucx_memory_type(memory ? memory->device : DEVICE_HOST),
                                 .memh = key};
}

/* Bytes in the caller's memory count only once the caller knows of them, since it may yet withdraw. */
static uint64_t count_received(const struct ucx_link *link)
{
    uint64_t end = link->consumed;
    for (const struct ucx_message *message = TAILQ_FIRST(&link->messages[false]);
         message && message->start <= end && message->copy && message->state == MESSAGE_DONE;
         message = TAILQ_NEXT(message, entry))
        end = message->end;
    return end;
}

static void post(struct ucx_link *link, struct ucx_message *message, const void *bytes)
{
    size_t size = message->end - message->start;
    bool is_long = size && !message->copy;
    link->own.start = message->start;
    link->own.received = count_received(link);
    link->own.consumed = link->consumed;
    message->header = link->own;
    message->header.is_in_place = message->memory;
    link->owes_answer = link->own.wants_answer = false;
    link->sent += message->prefix_bytes + size;
    ucp_request_param_t how = start_moving(message);
    how.op_attr_mask |= UCP_OP_ATTR_FIELD_FLAGS;
    how.flags = is_long ? UCP_AM_SEND_FLAG_RNDV | UCP_AM_SEND_FLAG_REPLY : UCP_AM_SEND_FLAG_EAGER;
    how.cb.send = on_sent;
    if (is_long)
        TAILQ_INSERT_TAIL(&link->messages[true], message, entry);
    else
        message->link = NULL;
    ucs_status_ptr_t request = ucx.ucp_am_send_nbx(link->peer->endpoint, 0, &message->header,
                                                   sizeof message->header + message->prefix_bytes, bytes, size, &how);
    if (UCS_PTR_IS_ERR(request))
        note_outcome(link, UCS_PTR_STATUS(request));
    if (!UCS_PTR_IS_PTR(request))
        on_sent(NULL, UCS_PTR_STATUS(request), message);
}

static bool is_connected(const struct ucx_link *link)
{
    return link->peer && !link->peer->broken;
}

static void tell(struct ucx_link *link, bool wants_answer)
{
    struct ucx_message *message = is_connected(link) ? make_message(link, link->reported, 0, false) : NULL;
    link->own.wants_answer = wants_answer;
    if (message)
        post(link, message, NULL);
}

/* Into a copy, if `place` is NULL. */
static void fetch(struct ucx_link *link, struct ucx_message *message, char *place)
{
    size_t size = message->end - message->start;
    if (!place && !(message->copy = malloc(size))) {
        note_outcome(link, UCS_ERR_NO_MEMORY);
        return;
    }
    link->took_in_last = !place;
    ucp_request_param_t how = start_moving(message);
    how.cb.recv_am = on_fetched;
    ucs_status_ptr_t request =
        ucx.ucp_am_recv_data_nbx(link->worker->handle, message->announcement, place ?: message->copy, size, &how);
    if (!UCS_PTR_IS_PTR(request))
        on_sent(NULL, UCS_PTR_STATUS(request), message);
}

static struct ucx_link *find_link(struct ucx_port *port, uint32_t number)
{
    if (!port || number >= port->nlinks)
        return NULL;
    struct ucx_link *link = port->links[number];
    if (link || !(link = port->links[number] = malloc(sizeof *link)))
        return link;
    *link = (struct ucx_link){.port = port, port->worker, .alarm_fd = -1};
    TAILQ_INIT(&link->messages[false]);
    TAILQ_INIT(&link->messages[true]);
    LIST_INSERT_HEAD(&port->worker->links, link, entry);
    return link;
}

static void hear(struct ucx_link *link, const struct ucx_header *header)
{
    struct ucx_header *heard = &link->heard;
    heard->received = MAX(heard->received, header->received);
    heard->consumed = MAX(heard->consumed, header->consumed);
    heard->start = header->stopped[true] ? header->start : heard->start;
    for (int sending = 0; sending < 2; sending++)
        heard->stopped[sending] |= header->stopped[sending];
    heard->is_leaving |= header->is_leaving;
    link->owes_answer |= header->wants_answer;
    stir(link);
}

/* `data` is NULL if the bytes are still with the sender. */
static struct ucx_message *add_arrival(struct ucx_link *link, uint64_t start, size_t bytes, const void *data)
{
    struct ucx_message *message = bytes && !link->own.stopped[false] ? make_message(link, start, bytes, data) : NULL;
    if (!message)
        return NULL;
    /* Over several rails, one may overtake another. */
    struct ucx_message *before = TAILQ_LAST(&link->messages[false], ucx_messages);
    while (before && before->start > start)
        before = TAILQ_PREV(before, ucx_messages, entry);
    if (before)
        TAILQ_INSERT_AFTER(&link->messages[false], before, message, entry);
    else
        TAILQ_INSERT_HEAD(&link->messages[false], message, entry);
    if (data) {
        memcpy(message->copy, data, bytes);
        link->took_in_last = false;
    }
    return message;
}

ucs_status_t ucx_on_message(void *context, const void *header_bytes, size_t header_size, void *data, size_t bytes,
                            const ucp_am_recv_param_t *details)
{
    const struct ucx_worker *worker = context;
    struct ucx_header header;
    if (header_size < sizeof header)
        return UCS_OK;
    memcpy(&header, header_bytes, sizeof header);
    struct ucx_link *link = find_link(header.port < worker->nports ? worker->ports[header.port] : NULL, header.link);
    if (!link)
        return UCS_OK;
    hear(link, &header);
    size_t prefix_bytes = header_size - sizeof header;
    add_arrival(link, header.start - prefix_bytes, prefix_bytes, (const char *)header_bytes + sizeof header);
    bool is_long = details->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV;
    struct ucx_message *message = add_arrival(link, header.start, bytes, is_long ? NULL : data);
    if (!message || !is_long)
        return UCS_OK;
    message->state = MESSAGE_ANNOUNCED;
    message->header = header;
    message->announcement = data;
    message->announced_at = now_ns();
    message->endpoint = details->reply_ep;
    return UCS_INPROGRESS;
}

/* The rest of what has begun to be taken in follows at once: its receiver may be waiting for its own send to leave. */
static void tend_announced(struct ucx_link *link, struct ucx_message *message)
{
    uint64_t due = message->announced_at + (link->took_in_last ? 0 : PATIENCE);
    if (link->broken || link->own.stopped[false] || link->heard.stopped[true])
        drop(link, false, message);
    else if (message->header.is_in_place || message->end <= link->asked || message->end - link->consumed > WINDOW_BYTES)
        return;
    else if (now_ns() >= due)
        fetch(link, message, NULL);
    else
        link->worker->review_at = MIN(link->worker->review_at, due);
}

static void tend(struct ucx_link *link)
{
    if (link->peer && link->peer->broken) {
        ucx_peer_close(link->peer);
        link->broken = link->broken ?: link->peer->broken;
    }
    FOR_EACH_MESSAGE(&link->messages[false]) {
        if (message->state == MESSAGE_ANNOUNCED)
            tend_announced(link, message);
        else if (message->state == MESSAGE_DONE && message->announcement && message->end > link->own.received)
            link->owes_answer |= count_received(link) >= message->end;
    }
    if (!link->broken && (link->owes_answer || link->consumed - link->own.consumed >= WINDOW_BYTES / 4))
        tell(link, false);
    /* The endpoint to a process that has left breaks too. */
    if (link->broken && link->alarm_fd >= 0 && !link->heard.is_leaving) {
        log_info(LOG_NET, "a UCX link of rank %d has broken: %s", link->port->team->rank,
                 ucx.ucs_status_string(link->broken));
        if (connect(link->alarm_fd, &(struct sockaddr){AF_UNSPEC}, sizeof(struct sockaddr)) != 0)
            log_warn("cannot reset the connection beside a UCX link: %m");
        link->alarm_fd = -1;
    }
    if (link->has_sleeper)
        doorbell_ring(&link->port->team->doorbell, link->port->team->doorbell.name);
    link->has_sleeper = false;
}

static void tend_stirred(struct ucx_worker *worker)
{
    for (struct ucx_link *link; (link = SLIST_FIRST(&worker->stirred)); tend(link)) {
        SLIST_REMOVE_HEAD(&worker->stirred, stirred_entry);
        link->is_stirred = false;
    }
}

bool ucx_progress(struct ucx_worker *worker)
{
    bool happened = ucx.ucp_worker_progress(worker->handle);
    if (worker->review_at != NEVER && now_ns() >= worker->review_at) {
        worker->review_at = NEVER;
        for (struct ucx_link *link = LIST_FIRST(&worker->links); link; link = LIST_NEXT(link, entry))
            if (!is_connected(link) || !TAILQ_EMPTY(&link->messages[false]))
                stir(link);
    }
    happened |= !SLIST_EMPTY(&worker->stirred);
    tend_stirred(worker);
    return happened;
}

/* UCX also calls a message sent that the peer has dropped. */
static bool has_arrived(const struct ucx_link *link, const struct ucx_message *message)
{
    return message && message->state != MESSAGE_MOVING && message->end <= link->heard.received;
}

/* A send that has arrived is reported first, since an error in either direction may end the caller's use of both. */
static bool has_ended(const struct ucx_link *link, bool sending)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not see that TAILQ_REMOVE changes the head */
    return !has_arrived(link, TAILQ_FIRST(&link->messages[true])) &&
           (link->broken || link->own.stopped[sending] ||
            (link->heard.stopped[!sending] && (sending || link->consumed >= link->heard.start)));
}

static ncclResult_t leave(struct ucx_link *link, bool sending, size_t moved)
{
    tend_stirred(link->worker);
    bool fails = !moved && has_ended(link, sending);
    ucs_status_t broken = link->heard.is_leaving ? UCS_OK : link->broken;
    pthread_mutex_unlock(&link->worker->lock);
    if (!fails)
        return ncclSuccess;
    error_set_quietly("the UCX connection has ended: %s",
                      broken ? ucx.ucs_status_string(broken) : "the peer closed it");
    errno = ECONNRESET;
    return ncclRemoteError;
}

static bool may_send(const struct ucx_link *link, bool is_long)
{
    return is_connected(link) && !link->broken && !link->own.stopped[true] && !link->heard.stopped[false] &&
           (is_long ? link->sent - link->reported < MOST_IN_FLIGHT : link->sent - link->heard.consumed < WINDOW_BYTES);
}

static bool is_long_piece(const struct ucx_link *link, const struct link_memory *memory, const struct iovec *piece)
{
    return !link->peer->only_copies && (memory || piece->iov_len >= LONG_FROM_BYTES);
}

/* Sends what follows the first `skip` bytes: part of a long piece, or the short ones up to the next long one. */
static bool send_next(struct ucx_link *link, struct link_memory *memory, const struct iovec *pieces, int npieces,
                      size_t skip)
{
    for (; npieces && skip >= pieces->iov_len; npieces--)
        skip -= pieces++->iov_len;
    if (!npieces || !may_send(link, is_long_piece(link, memory, pieces)))
        return false;
    const struct iovec *first = pieces;
    bool has_prefix = !memory && !skip && first->iov_len <= LONGEST_PREFIX && npieces > 1 &&
                      is_long_piece(link, memory, first + 1) && may_send(link, true);
    size_t prefix_bytes = has_prefix ? pieces++->iov_len : 0;
    bool is_long = is_long_piece(link, memory, pieces);
    size_t size = pieces->iov_len - skip;
    for (int i = 1; !is_long && i < npieces && pieces[i].iov_len < LONG_FROM_BYTES; i++)
        size += pieces[i].iov_len;
    size = MIN(size, is_long ? LONGEST_MESSAGE : LONGEST_COPY);
    struct ucx_message *message = make_message(link, link->sent + prefix_bytes, size, !is_long);
    if (!message)
        return false;
    if (!is_long)
        pieces_copy(message->copy, size, pieces, npieces, skip, true);
    memcpy(message->prefix, first->iov_base, message->prefix_bytes = prefix_bytes);
    message->memory = memory;
    post(link, message, message->copy ?: (char *)pieces->iov_base + skip);
    return true;
}

/* What is still in flight is offered again, and skipped. */
static ncclResult_t send_from(struct link *base, struct link_memory *memory, const struct iovec *pieces, int npieces,
                              size_t *moved)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_worker_enter(link->worker);
    link->has_sleeper = false;
    uint64_t before = link->sent;
    while (send_next(link, memory, pieces, npieces, link->sent - link->reported))
        ;
    if (link->sent == before)
        ucx_progress(link->worker);
    uint64_t end = link->sent;
    FOR_EACH_MESSAGE(&link->messages[true]) {
        if (has_arrived(link, message))
            drop(link, true, message);
        else
            end = MIN(end, message->start);
    }
    link->reported += *moved = MIN(end - link->reported, pieces_bytes(pieces, npieces));
    return leave(link, true, *moved);
}

static bool is_at_hand(const struct ucx_link *link, const struct ucx_message *message)
{
    return message && message->state == MESSAGE_DONE && message->start <= link->consumed;
}

/* A message that lies in one piece goes straight there. If this end could not stop it by closing its endpoint, that
 * takes memory which can stay on loan. */
static void fetch_asked(struct ucx_link *link, struct link_memory *memory, const struct iovec *pieces, int npieces)
{
    for (struct ucx_message *message = TAILQ_FIRST(&link->messages[false]); message && message->start < link->asked;
         message = TAILQ_NEXT(message, entry)) {
        if (message->state != MESSAGE_ANNOUNCED || !is_connected(link))
            continue;
        struct iovec place = {0};
        size_t size = message->end - message->start;
        pieces_slice(&place, 1, pieces, npieces, message->start - link->consumed, size);
        bool goes_straight = memory || (place.iov_len == size && message->endpoint == link->peer->endpoint);
        message->memory = memory;
        if (memory && place.iov_len != size)
            note_outcome(link, UCS_ERR_MESSAGE_TRUNCATED);
        else
            fetch(link, message, goes_straight ? place.iov_base : NULL);
    }
}

static ncclResult_t receive_into(struct link *base, struct link_memory *memory, const struct iovec *pieces, int npieces,
                                 size_t *moved)
{
    struct ucx_link *link = (struct ucx_link *)base;
    struct ucx_messages *arrived = &link->messages[false];
    ucx_worker_enter(link->worker);
    uint64_t before = link->consumed;
    link->has_sleeper = false;
    link->asked = before + pieces_bytes(pieces, npieces);
    if (!is_at_hand(link, TAILQ_FIRST(arrived)))
        ucx_progress(link->worker);
    fetch_asked(link, memory, pieces, npieces);
    FOR_EACH_MESSAGE(arrived) {
        if (link->consumed == link->asked || !is_at_hand(link, message))
            break;
        size_t size = MIN(message->end, link->asked) - link->consumed;
        if (message->copy)
            pieces_copy(message->copy + (link->consumed - message->start), size, pieces, npieces,
                        link->consumed - before, false);
        link->consumed += size;
        link->owes_answer |= message->announcement && message->end > link->own.received;
        if (link->consumed == message->end)
            drop(link, false, message);
        stir(link);
    }
    return leave(link, false, *moved = link->consumed - before);
}

static ncclResult_t ucx_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    return send_from(link, NULL, pieces, npieces, moved);
}

static ncclResult_t ucx_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    return receive_into(link, NULL, pieces, npieces, moved);
}

static ncclResult_t ucx_move_in_place(struct link *link, bool sending, struct link_memory *memory,
                                      const struct iovec *pieces, int npieces, size_t *moved)
{
    return (sending ? send_from : receive_into)(link, memory, pieces, npieces, moved);
}

static bool has_work(const struct ucx_link *link, bool sending)
{
    const struct ucx_message *first = TAILQ_FIRST(&link->messages[sending]);
    if (sending)
        return has_ended(link, true) || (first ? has_arrived(link, first) : may_send(link, false));
    return has_ended(link, false) || is_at_hand(link, first) || (first && first->state == MESSAGE_ANNOUNCED);
}

/* Another thread may use up the event, and then rings the doorbell. */
static bool ucx_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct ucx_link *link = (struct ucx_link *)base;
    struct ucx_worker *worker = link->worker;
    *event = (struct pollfd){worker->event_fd, POLLIN};
    ucx_worker_enter(worker);
    bool may_sleep = !ucx_progress(worker) && !has_work(link, sending) && ucx.ucp_worker_arm(worker->handle) == UCS_OK;
    link->has_sleeper |= may_sleep;
    pthread_mutex_unlock(&worker->lock);
    return may_sleep;
}

static size_t ucx_unconfirmed(struct link *base)
{
    struct ucx_link *link = (struct ucx_link *)base;
    LOCK_GUARD(&link->worker->lock);
    return link->reported - MIN(link->reported, link->heard.received);
}

static bool holds_memory(const struct ucx_link *link, bool sending)
{
    const struct ucx_message *message = TAILQ_FIRST(&link->messages[sending]);
    while (message && (message->state != MESSAGE_MOVING || message->copy))
        message = TAILQ_NEXT(message, entry);
    return message;
}

static bool awaits_answer(const struct ucx_link *link, bool sending)
{
    return sending && link->heard.received < link->reported && is_connected(link) && !link->broken &&
           !link->heard.stopped[false] && !link->port->team->failure;
}

/* Returns false if the time ran out. */
static bool wait_while(bool (*holds)(const struct ucx_link *, bool), struct ucx_link *link, bool sending,
                       uint64_t deadline)
{
    struct ucx_worker *worker = link->worker;
    while (holds(link, sending) && now_ns() < deadline) {
        bool happened = ucx_progress(worker);
        pthread_mutex_unlock(&worker->lock);
        if (!happened)
            usleep(50);
        ucx_worker_enter(worker);
    }
    return !holds(link, sending);
}

void ucx_flush_links(struct ucx_worker *worker)
{
    uint64_t deadline = now_ns() + GRACE_TIME;
    for (struct ucx_link *link = LIST_FIRST(&worker->links); link; link = LIST_NEXT(link, entry)) {
        link->own.is_leaving = true;
        tell(link, true);
    }
    for (struct ucx_link *link = LIST_FIRST(&worker->links); link; link = LIST_NEXT(link, entry))
        wait_while(awaits_answer, link, true, deadline);
}

/* What has been received into copies can still be read. */
static void stop(struct ucx_link *link, bool sending)
{
    struct ucx_port *port = link->port;
    uint64_t now = now_ns();
    if (now > port->stopped_at + STALL_TIME)
        port->grace_left = GRACE_TIME;
    uint64_t grace_ends = now + port->grace_left;
    link->own.stopped[sending] = link->own.is_leaving = true;
    tell(link, awaits_answer(link, sending));
    tend(link);
    if (!wait_while(holds_memory, link, sending, MAX(grace_ends, now + SETTLE_TIME))) {
        ucx_peer_close(link->peer);
        wait_while(holds_memory, link, sending, now_ns() + STALL_TIME);
    }
    wait_while(awaits_answer, link, sending, grace_ends);
    port->stopped_at = now_ns();
    port->grace_left = grace_ends - MIN(grace_ends, port->stopped_at);
    FOR_EACH_MESSAGE(&link->messages[sending]) {
        if (message->memory && message->state == MESSAGE_MOVING)
            message->memory->loans++; /* for good */
        if (!message->copy)
            drop(link, sending, message);
    }
}

static void ucx_withdraw(struct link *base, bool sending)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_worker_enter(link->worker);
    link->alarm_fd = -1;
    if (!link->own.stopped[sending])
        stop(link, sending);
    pthread_mutex_unlock(&link->worker->lock);
}

static void ucx_close(struct link *link)
{
    ucx_withdraw(link, false);
    ucx_withdraw(link, true);
}

ncclResult_t ucx_link_open(struct ucx_port *port, int number, const void *peer_address, int number_at_peer,
                           int alarm_fd, struct link **link)
{
    /* It has a socket's padding, since one may take its place. */
    static const struct link_methods methods = {"UCX",        ucx_send,        ucx_recv,
                                                ucx_arm,      ucx_close,       SOCKET_HEADER_PADDING,
                                                ucx_withdraw, ucx_unconfirmed, ucx_move_in_place};
    const struct ucx_address *address = peer_address;
    ucx_worker_enter(port->worker);
    struct ucx_link *made = find_link(port, number);
    bool is_made = made && (made->peer = ucx_peer_find(port, address));
    if (is_made) {
        made->methods = methods;
        if (made->peer->only_copies)
            made->methods.move_in_place = NULL;
        made->link.methods = &made->methods;
        made->own.port = address->port;
        made->own.link = number_at_peer;
        made->alarm_fd = alarm_fd;
        tend(made);
        *link = &made->link;
    }
    pthread_mutex_unlock(&port->worker->lock);
    return is_made ? ncclSuccess : fail(ncclSystemError, "out of host memory for a link");
}

void ucx_free_links(struct ucx_port *port)
{
    tend_stirred(port->worker);
    for (struct ucx_link **place = port->links, *link; place < port->links + port->nlinks; free(*place++)) {
        for (int sending = 0; (link = *place) && sending < 2; sending++)
            FOR_EACH_MESSAGE(&link->messages[sending])
                drop(link, sending, message);
        if (link)
            LIST_REMOVE(link, entry);
    }
}
