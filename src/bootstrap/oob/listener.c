#include "bootstrap/oob/listener.h"
#include "base/log.h"
#include "bootstrap/oob/failure_report.h"
#include "topo/identity.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <unistd.h>

/* Callers that have proved nothing get this much room and time. A true one that is dropped calls again. */
enum { MOST_STRANGERS = 64, ACCEPTS_AT_ONCE = 16 };
#define STRANGER_TIME (10 * SECOND)
/* When accept() fails for want of descriptors, a acceptor rests, and in the end tells its callers and every listener. */
#define LISTENER_REST (20 * MILLISECOND)
#define LISTENER_PATIENCE (400 * MILLISECOND)

struct acceptor {
    struct watcher watcher;
    struct timer timer;
    struct interface interface; /* port 0 for the Unix acceptor */
    uint64_t choice;            /* a hash of the settings that chose it, or 0 */
    uint64_t blocked_since;
    LIST_ENTRY(acceptor) entry;
};

static struct listeners {
    uint64_t name;
    LIST_HEAD(, listener) open;
    LIST_HEAD(, acceptor) acceptors;
    struct connections strangers, neighbours; /* not yet admitted: over TCP, and over the Unix socket */
} listeners;

struct listener *listener_find(uint64_t ticket)
{
    struct listener *listener;
    LIST_FOREACH(listener, &listeners.open, entry)
    if (listener->ticket == ticket)
        break;
    return listener;
}

static bool send_answer(struct connection *connection, enum reply_status status, int fd)
{
    struct hello_reply answer = {REPLY_MAGIC, PROTOCOL_VERSION, status};
    if (status == REPLY_CHALLENGE)
        memcpy(answer.bytes, connection->challenge, DIGEST_BYTES);
    if (status == REPLY_WELCOME && connection->over_tcp && connection_prove(connection, false, answer.bytes))
        return false;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&answer, sizeof answer}, .msg_iovlen = 1};
    if (fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &fd, sizeof fd);
    }
    return sendmsg(connection->watcher.fd, &message, MSG_NOSIGNAL) == sizeof answer;
}

static void refuse(struct connection *connection, enum reply_status status)
{
    send_answer(connection, status, -1);
    connection_close(connection);
}

void listener_hand_over(struct connection *connection, int fd)
{
    send_answer(connection, REPLY_WELCOME, fd);
    connection_close(connection);
}

static void admit(struct listener *listener, struct connection *connection)
{
    enum reply_status status = listener->admit(listener, connection);
    if (status == REPLY_LATER)
        connection->state = STATE_PARKED;
    else if (status != REPLY_WELCOME)
        refuse(connection, status);
    else if (send_answer(connection, status, -1))
        connection_begin(connection);
    else
        connection_end(connection, ENDED_CLOSED, "%m");
}

static void take_hello(struct connection *connection)
{
    connection->hello = connection->greeting.hello;
    struct listener *listener = listener_find(connection->hello.ticket);
    if (!listener) {
        refuse(connection, REPLY_NO_LISTENER);
        return;
    }
    connection->credentials = listener->credentials;
    if (connection->hello.encrypted != (connection->over_tcp && listener->credentials.key.present))
        refuse(connection, REPLY_OTHER_ENCRYPTION);
    else if (!connection->over_tcp)
        admit(listener, connection);
    else if (random_bytes(connection->challenge, DIGEST_BYTES) || !send_answer(connection, REPLY_CHALLENGE, -1))
        connection_close(connection);
    else
        connection->state = STATE_AWAITING_PROOF;
}

static void take_proof(struct connection *connection)
{
    struct listener *listener = listener_find(connection->hello.ticket);
    uint8_t unused[DIGEST_BYTES];
    /* The ticket may have passed to a listener with another secret since the hello. */
    if (!listener || memcmp(listener->credentials.secret, connection->credentials.secret, SECRET_BYTES) != 0) {
        refuse(connection, REPLY_NO_LISTENER);
    } else if (connection_proof_holds(connection, connection->greeting.proof)) {
        admit(listener, connection);
    } else if (connection_prove(connection, false, unused) != ncclSuccess) {
        /* OpenSSL would not load, and only dlopen's text says why. */
        refuse(connection, strstr(error_text(), strerror(EMFILE)) ? REPLY_NO_DESCRIPTORS : REPLY_OTHER_SECRET);
        listener->blocked(listener);
    } else {
        refuse(connection, REPLY_OTHER_SECRET);
    }
}

void listener_advance(struct connection *connection)
{
    const struct hello *hello = &connection->greeting.hello;
    bool first = connection->state == STATE_AWAITING_HELLO;
    int whole = connection_read_greeting(connection, first ? sizeof *hello : DIGEST_BYTES);
    bool has_version = first && (whole > 0 || connection->greeting_bytes >= offsetof(struct hello, encrypted));
    if (whole < 0 || (has_version && hello->magic != HELLO_MAGIC) || (whole && connection->state == STATE_PARKED))
        connection_end(connection, ENDED_CLOSED, "the caller has gone");
    else if (has_version && hello->version != PROTOCOL_VERSION)
        refuse(connection, REPLY_OTHER_VERSION);
    else if (whole && first)
        take_hello(connection);
    else if (whole)
        take_proof(connection);
}

/* Drops the oldest stranger if there are more than `most`. */
static bool drop_stranger(int most)
{
    struct connection *connection, *oldest = NULL;
    int count = 0;
    LIST_FOREACH(connection, &listeners.strangers, sibling)
    {
        oldest = connection;
        count++;
    }
    if (count > most)
        connection_close(oldest);
    return count > most;
}

static void tell_listeners_blocked(void)
{
    struct listener *listener;
    LIST_FOREACH(listener, &listeners.open, entry)
    listener->blocked(listener);
}

static void turn_away(int fd, enum reply_status status)
{
    send_answer(&(struct connection){.watcher.fd = fd}, status, -1);
    close(fd);
}

static void turn_away_backlog(void *argument)
{
    const struct acceptor *acceptor = argument;
    for (int i = 0, fd; i < SOMAXCONN && (fd = accept4(acceptor->watcher.fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; i++)
        turn_away(fd, REPLY_NO_DESCRIPTORS);
}

static void greet(int fd, bool over_tcp)
{
    struct connection *connection = connection_create();
    if (!connection) {
        turn_away(fd, REPLY_NO_MEMORY);
        tell_listeners_blocked();
        return;
    }
    connection->over_tcp = over_tcp;
    connection->state = STATE_AWAITING_HELLO;
    connection_take_socket(connection, fd);
    if (!over_tcp && !connection_is_own_user(connection)) {
        refuse(connection, REPLY_OTHER_USER);
        return;
    }
    connection_adopt(connection, NULL, NULL, -1, over_tcp ? &listeners.strangers : &listeners.neighbours);
    timer_schedule(&connection->timer, now_ns() + STRANGER_TIME);
    if (connection_want(connection, EPOLLIN))
        listener_advance(connection);
    if (over_tcp)
        drop_stranger(MOST_STRANGERS);
}

static void rest_acceptor(struct acceptor *acceptor)
{
    uint64_t now = now_ns();
    if (!acceptor->blocked_since)
        acceptor->blocked_since = now;
    bool hopeless = now - acceptor->blocked_since >= LISTENER_PATIENCE;
    int error = errno;
    watcher_want(&acceptor->watcher, 0);
    timer_schedule(&acceptor->timer, now + LISTENER_REST);
    if (!hopeless)
        return;
    if (error == EMFILE)
        with_spare_descriptors(acceptor->watcher.fd, turn_away_backlog, acceptor);
    acceptor->blocked_since = 0;
    errno = error;
    error_set_errno("cannot accept a connection");
    tell_listeners_blocked();
}

static void accept_callers(struct watcher *watcher)
{
    struct acceptor *acceptor = CONTAINER_OF(watcher, struct acceptor, watcher);
    for (int i = 0; i < ACCEPTS_AT_ONCE && watcher->fd >= 0; i++) {
        int fd = accept4(watcher->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            /* With no descriptor free, accept() fails even if nobody is calling. Only the first try is evidence. */
            bool starved = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
            if (starved && i == 0 && !drop_stranger(0))
                rest_acceptor(acceptor);
            return;
        }
        acceptor->blocked_since = 0;
        greet(fd, acceptor->interface.address.port != 0);
    }
}

static void resume_or_free(struct timer *timer)
{
    struct acceptor *acceptor = CONTAINER_OF(timer, struct acceptor, timer);
    if (acceptor->watcher.fd < 0)
        free(acceptor);
    else if (!watcher_want(&acceptor->watcher, EPOLLIN))
        rest_acceptor(acceptor);
}

/* Leaves the error in errno. */
static struct acceptor *listen_at(union socket_address *address, socklen_t length)
{
    struct acceptor *acceptor = calloc(1, sizeof *acceptor);
    int fd = acceptor ? socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0) {
        free(acceptor);
        return NULL;
    }
    acceptor->watcher.ready = accept_callers;
    acceptor->timer.run = resume_or_free;
    watcher_open(&acceptor->watcher, fd);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, &address->any, length) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &address->any, &length) != 0 || !watcher_want(&acceptor->watcher, EPOLLIN)) {
        int error = errno;
        watcher_close(&acceptor->watcher);
        free(acceptor);
        errno = error;
        return NULL;
    }
    LIST_INSERT_HEAD(&listeners.acceptors, acceptor, entry);
    return acceptor;
}

static struct acceptor *listen_on(struct interface interface, int first_port, int last_port)
{
    for (int port = first_port; port <= last_port; port++) {
        union socket_address address;
        interface.address.port = port;
        struct acceptor *acceptor = listen_at(&address, address_to_socket(&interface.address, &address));
        if (acceptor) {
            char text[ADDRESS_TEXT_BYTES];
            acceptor->interface = interface;
            acceptor->interface.address.port = ntohs(address.v4.sin_port);
            log_info(LOG_NET, "listening on %s", address_text(&acceptor->interface.address, text));
        }
        if (acceptor || errno != EADDRINUSE)
            return acceptor;
    }
    return NULL;
}

ncclResult_t acceptor_open(const struct address *address, struct acceptor **acceptor)
{
    struct interface interface = {*address};
    memset(interface.mask, 0xff, sizeof interface.mask);
    char text[ADDRESS_TEXT_BYTES];
    address_text(address, text);
    if (!(*acceptor = listen_on(interface, address->port, address->port)))
        return fail_errno("rank 0 cannot listen on %s, where NCCL_COMM_ID points", text);
    return ncclSuccess;
}

void acceptor_close(struct acceptor *acceptor)
{
    LIST_REMOVE(acceptor, entry);
    watcher_close(&acceptor->watcher);
    timer_schedule(&acceptor->timer, 0);
}

static ncclResult_t listen_on_network(const struct settings *settings, uint64_t choice)
{
    struct interface chosen[ENDPOINT_ADDRESSES];
    int count, first, last, opened = 0;
    TRY(port_range_parse(settings->port_range, &first, &last));
    TRY(interfaces_choose(settings, chosen, &count));
    /* The list of acceptors grows at its head. */
    for (int i = count - 1; i >= 0; i--) {
        struct acceptor *acceptor = listen_on(chosen[i], first, last);
        if (acceptor)
            acceptor->choice = choice;
        else if (errno == EADDRINUSE && first)
            return fail(ncclSystemError,
                        "every port of TUTTI_PORT_RANGE=%s is in use; each process of a host needs one",
                        settings->port_range);
        else if (errno == EMFILE || errno == ENFILE || (i == 0 && !opened && (first || settings->socket_ifname[0])))
            return fail_errno("cannot listen on the network");
        opened += acceptor != NULL;
    }
    return ncclSuccess;
}

static int find_acceptors(uint64_t choice, struct acceptor *found[ENDPOINT_ADDRESSES])
{
    int count = 0;
    struct acceptor *acceptor;
    LIST_FOREACH(acceptor, &listeners.acceptors, entry)
    if (acceptor->choice == choice && count < ENDPOINT_ADDRESSES)
        found[count++] = acceptor;
    return count;
}

ncclResult_t listeners_bind(const struct settings *settings, struct endpoint *endpoint)
{
    if (!listeners.name) {
        uint64_t name;
        union socket_address address;
        TRY(random_bytes(&name, sizeof name));
        if (!listen_at(&address, name_to_socket(name | 1, &address)))
            return fail_errno("cannot listen on a Unix socket");
        listeners.name = name | 1;
    }
    *endpoint = (struct endpoint){identity_of_place(), listeners.name};
    uint64_t choice = hash_text(hash_text(settings->socket_family, settings->socket_ifname), settings->port_range) | 1;
    struct acceptor *found[ENDPOINT_ADDRESSES];
    ncclResult_t result = find_acceptors(choice, found) ? ncclSuccess : listen_on_network(settings, choice);
    for (int i = find_acceptors(choice, found) - 1; i >= 0; i--)
        if (result == ncclSuccess)
            endpoint->addresses[i] = found[i]->interface.address;
        else
            acceptor_close(found[i]);
    return result;
}

uint64_t listeners_name(void)
{
    return listeners.name;
}

bool listeners_are_near(const struct address *address)
{
    struct acceptor *acceptor;
    LIST_FOREACH(acceptor, &listeners.acceptors, entry)
    if (acceptor->choice && interface_is_near(&acceptor->interface, address))
        return true;
    return false;
}

ncclResult_t listener_open(struct listener *listener)
{
    TRY(loop_hold());
    LIST_INSERT_HEAD(&listeners.open, listener, entry);
    return ncclSuccess;
}

void listener_close(struct listener *listener)
{
    LIST_REMOVE(listener, entry);
    loop_release();
}

void listeners_stop(void)
{
    connections_close(&listeners.strangers);
    connections_close(&listeners.neighbours);
    while (!LIST_EMPTY(&listeners.acceptors))
        acceptor_close(LIST_FIRST(&listeners.acceptors));
    listeners.name = 0;
}

void listeners_forget(void)
{
    static volatile struct listeners inherited __attribute__((unused));
    inherited = listeners;
    listeners = (struct listeners){0};
}

void listeners_exit(void)
{
    for (struct listener *listener = LIST_FIRST(&listeners.open), *next; listener; listener = next) {
        next = LIST_NEXT(listener, entry);
        listener->exiting(listener);
    }
}
