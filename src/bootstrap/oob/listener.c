#include "bootstrap/oob/listener.h"
#include "base/log.h"
#include "base/process.h"
#include "bootstrap/oob/failure_report.h"
#include "topo/identity.h"
#include <sys/epoll.h>

/* Callers that have proved nothing get this much room, for LINGER_TIME. A true one that is dropped calls again. */
enum { MOST_STRANGERS = 64, ACCEPTS_AT_ONCE = 16 };
/* When accept() fails for want of descriptors, it is tried this often. After GRACE_TIME, callers and listeners are
 * told. */
#define ACCEPT_INTERVAL (20 * MILLISECOND)

struct incoming {
    struct connection connection;
    struct handshake handshake;
};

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

static const struct credentials *find_credentials(uint64_t ticket)
{
    const struct listener *listener = listener_find(ticket);
    return listener ? &listener->credentials : NULL;
}

void listener_hand_over(struct connection *connection, int fd)
{
    handshake_reply(&((struct incoming *)connection)->handshake, connection->watcher.fd, REPLY_WELCOME, fd);
    connection_close(connection);
}

static void shake_hands(struct connection *connection)
{
    struct handshake *handshake = &((struct incoming *)connection)->handshake;
    enum reply_status status = handshake_as_listener(handshake, connection->watcher.fd, find_credentials);
    struct listener *listener = listener_find(handshake->hello.ticket);
    if ((status == REPLY_NO_DESCRIPTORS || status == REPLY_NO_OPENSSL) && listener->blocked) {
        listener->blocked(listener);
    } else if (status == REPLY_WELCOME) {
        connection->hello = handshake->hello;
        connection->credentials = handshake->credentials;
        memcpy(connection->challenge, handshake->challenge, DIGEST_BYTES);
        status = listener->admit(listener, connection);
    }
    if (status == REPLY_LATER)
        return;
    if (status == REPLY_NO_LISTENER)
        memcpy(handshake->challenge, &(uint32_t){listeners.name}, sizeof(uint32_t));
    if (status != REPLY_HANG_UP && handshake_reply(handshake, connection->watcher.fd, status, -1) &&
        status == REPLY_WELCOME)
        connection_begin(connection);
    else
        connection_end(connection, ENDED_CLOSED, "the caller has gone");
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
    if (listener->blocked)
        listener->blocked(listener);
}

static void turn_away(int fd, enum reply_status status)
{
    handshake_reply(&(struct handshake){0}, fd, status, -1);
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
    if (!over_tcp && !socket_is_own_user(fd)) {
        turn_away(fd, REPLY_OTHER_USER);
        return;
    }
    struct incoming *incoming = connection_create(sizeof *incoming, shake_hands);
    if (!incoming) {
        turn_away(fd, REPLY_NO_MEMORY);
        tell_listeners_blocked();
        return;
    }
    struct connection *connection = &incoming->connection;
    connection->over_tcp = incoming->handshake.over_tcp = over_tcp;
    connection_take_socket(connection, fd);
    connection_adopt(connection, NULL, NULL, -1, over_tcp ? &listeners.strangers : &listeners.neighbours);
    connection_retry_at(connection, now_ns() + LINGER_TIME, NULL);
    if (connection_want(connection, EPOLLIN))
        shake_hands(connection);
    if (over_tcp)
        drop_stranger(MOST_STRANGERS);
}

static void rest_acceptor(struct acceptor *acceptor)
{
    uint64_t now = now_ns();
    acceptor->blocked_since = acceptor->blocked_since ?: now;
    bool hopeless = now - acceptor->blocked_since >= GRACE_TIME;
    int error = errno;
    watcher_want(&acceptor->watcher, 0);
    timer_schedule(&acceptor->timer, now + ACCEPT_INTERVAL);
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
    reserve_standard_descriptors();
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
    setsockopt(fd, IPPROTO_IPV6, IPV6_V6ONLY, &(int){0}, sizeof(int));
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

/* A name may stand for several addresses, of which this host need not have all. */
ncclResult_t acceptor_open(struct endpoint endpoint, struct acceptor **acceptor)
{
    char text[ADDRESS_TEXT_BYTES] = "";
    for (int i = 0; i < ENDPOINT_ADDRESSES && endpoint.addresses[i].port; i++) {
        const struct address *address = &endpoint.addresses[i];
        address_text(address, text);
        if ((*acceptor = listen_on((struct interface){*address}, address->port, address->port)))
            return ncclSuccess;
    }
    return fail_errno("rank 0 cannot listen on %s, where NCCL_COMM_ID points", text);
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

static void stop_all(void)
{
    connections_close(&listeners.strangers);
    connections_close(&listeners.neighbours);
    while (!LIST_EMPTY(&listeners.acceptors))
        acceptor_close(LIST_FIRST(&listeners.acceptors));
    listeners.name = 0;
}

static void forget_all(void)
{
    static volatile struct listeners inherited __attribute__((unused));
    inherited = listeners;
    listeners = (struct listeners){0};
}

static void exit_all(void)
{
    for (struct listener *listener = LIST_FIRST(&listeners.open), *next; listener; listener = next) {
        next = LIST_NEXT(listener, entry);
        listener->exiting(listener);
    }
}

ncclResult_t listener_open(struct listener *listener)
{
    static const struct loop_hooks hooks = {stop_all, forget_all, exit_all};
    TRY(loop_hold(&hooks));
    LIST_INSERT_HEAD(&listeners.open, listener, entry);
    return ncclSuccess;
}

void listener_close(struct listener *listener)
{
    LIST_REMOVE(listener, entry);
    loop_release();
}
