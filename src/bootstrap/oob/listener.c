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
/* When accept() fails for want of descriptors, a listener rests, and in the end tells its callers and every door. */
#define LISTENER_REST (20 * MILLISECOND)
#define LISTENER_PATIENCE (400 * MILLISECOND)

struct listener {
    struct source source;
    struct task task;
    struct interface interface; /* port 0 for the Unix listener */
    uint64_t choice;            /* a hash of the settings that chose it, or 0 */
    uint64_t blocked_since;
    LIST_ENTRY(listener) entry;
};

static struct doors {
    uint64_t name;
    LIST_HEAD(, door) open;
    LIST_HEAD(, listener) listeners;
    struct connections strangers, neighbours; /* not yet admitted: over TCP, and over the Unix socket */
} doors;

struct door *door_find(uint64_t ticket)
{
    struct door *door;
    LIST_FOREACH(door, &doors.open, entry)
    if (door->ticket == ticket)
        break;
    return door;
}

static bool send_answer(struct connection *connection, enum verdict verdict, int fd)
{
    struct answer answer = {ANSWER_MAGIC, PROTOCOL_VERSION, verdict};
    if (verdict == VERDICT_CHALLENGE)
        memcpy(answer.bytes, connection->challenge, DIGEST_BYTES);
    if (verdict == VERDICT_WELCOME && connection->over_tcp && connection_prove(connection, false, answer.bytes))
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
    return sendmsg(connection->source.fd, &message, MSG_NOSIGNAL) == sizeof answer;
}

static void refuse(struct connection *connection, enum verdict verdict)
{
    send_answer(connection, verdict, -1);
    connection_close(connection);
}

void door_hand_over(struct connection *connection, int fd)
{
    send_answer(connection, VERDICT_WELCOME, fd);
    connection_close(connection);
}

static void admit(struct door *door, struct connection *connection)
{
    enum verdict verdict = door->admit(door, connection);
    if (verdict == VERDICT_LATER)
        connection->state = STATE_PARKED;
    else if (verdict != VERDICT_WELCOME)
        refuse(connection, verdict);
    else if (send_answer(connection, verdict, -1))
        connection_begin(connection);
    else
        connection_end(connection, ENDED_CLOSED, "%m");
}

static void take_hello(struct connection *connection)
{
    connection->hello = connection->greeting.hello;
    struct door *door = door_find(connection->hello.ticket);
    if (!door) {
        refuse(connection, VERDICT_NO_DOOR);
        return;
    }
    connection->credentials = door->credentials;
    if (connection->hello.encrypted != (connection->over_tcp && door->credentials.key.present))
        refuse(connection, VERDICT_OTHER_ENCRYPTION);
    else if (!connection->over_tcp)
        admit(door, connection);
    else if (random_bytes(connection->challenge, DIGEST_BYTES) || !send_answer(connection, VERDICT_CHALLENGE, -1))
        connection_close(connection);
    else
        connection->state = STATE_AWAITING_PROOF;
}

static void take_proof(struct connection *connection)
{
    struct door *door = door_find(connection->hello.ticket);
    uint8_t unused[DIGEST_BYTES];
    /* The ticket may have passed to a door with another secret since the hello. */
    if (!door || memcmp(door->credentials.secret, connection->credentials.secret, SECRET_BYTES) != 0) {
        refuse(connection, VERDICT_NO_DOOR);
    } else if (connection_proof_holds(connection, connection->greeting.proof)) {
        admit(door, connection);
    } else if (connection_prove(connection, false, unused) != ncclSuccess) {
        /* OpenSSL would not load, and only dlopen's text says why. */
        refuse(connection, strstr(error_text(), strerror(EMFILE)) ? VERDICT_NO_DESCRIPTORS : VERDICT_OTHER_SECRET);
        door->blocked(door);
    } else {
        refuse(connection, VERDICT_OTHER_SECRET);
    }
}

void door_advance(struct connection *connection)
{
    const struct hello *hello = &connection->greeting.hello;
    bool first = connection->state == STATE_AWAITING_HELLO;
    int whole = connection_read_greeting(connection, first ? sizeof *hello : DIGEST_BYTES);
    bool has_version = first && (whole > 0 || connection->greeting_bytes >= offsetof(struct hello, encrypted));
    if (whole < 0 || (has_version && hello->magic != HELLO_MAGIC) || (whole && connection->state == STATE_PARKED))
        connection_end(connection, ENDED_CLOSED, "the caller has gone");
    else if (has_version && hello->version != PROTOCOL_VERSION)
        refuse(connection, VERDICT_OTHER_VERSION);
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
    LIST_FOREACH(connection, &doors.strangers, sibling)
    {
        oldest = connection;
        count++;
    }
    if (count > most)
        connection_close(oldest);
    return count > most;
}

static void tell_doors_blocked(void)
{
    struct door *door;
    LIST_FOREACH(door, &doors.open, entry)
    door->blocked(door);
}

static void turn_away(int fd, enum verdict verdict)
{
    send_answer(&(struct connection){.source.fd = fd}, verdict, -1);
    close(fd);
}

static void turn_away_backlog(void *argument)
{
    const struct listener *listener = argument;
    for (int i = 0, fd; i < SOMAXCONN && (fd = accept4(listener->source.fd, NULL, NULL, SOCK_CLOEXEC)) >= 0; i++)
        turn_away(fd, VERDICT_NO_DESCRIPTORS);
}

static void greet(int fd, bool over_tcp)
{
    struct connection *connection = connection_create();
    if (!connection) {
        turn_away(fd, VERDICT_NO_MEMORY);
        tell_doors_blocked();
        return;
    }
    connection->over_tcp = over_tcp;
    connection->state = STATE_AWAITING_HELLO;
    connection_take_socket(connection, fd);
    if (!over_tcp && !connection_is_own_user(connection)) {
        refuse(connection, VERDICT_OTHER_USER);
        return;
    }
    connection_adopt(connection, NULL, NULL, -1, over_tcp ? &doors.strangers : &doors.neighbours);
    task_schedule(&connection->timer, now_ns() + STRANGER_TIME);
    if (connection_want(connection, EPOLLIN))
        door_advance(connection);
    if (over_tcp)
        drop_stranger(MOST_STRANGERS);
}

static void rest_listener(struct listener *listener)
{
    uint64_t now = now_ns();
    if (!listener->blocked_since)
        listener->blocked_since = now;
    bool hopeless = now - listener->blocked_since >= LISTENER_PATIENCE;
    int error = errno;
    source_want(&listener->source, 0);
    task_schedule(&listener->task, now + LISTENER_REST);
    if (!hopeless)
        return;
    if (error == EMFILE)
        with_spare_descriptors(listener->source.fd, turn_away_backlog, listener);
    listener->blocked_since = 0;
    errno = error;
    error_set_errno("cannot accept a connection");
    tell_doors_blocked();
}

static void accept_callers(struct source *source)
{
    struct listener *listener = CONTAINER_OF(source, struct listener, source);
    for (int i = 0; i < ACCEPTS_AT_ONCE && source->fd >= 0; i++) {
        int fd = accept4(source->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
        if (fd < 0) {
            /* With no descriptor free, accept() fails even if nobody is calling. Only the first try is evidence. */
            bool starved = errno == EMFILE || errno == ENFILE || errno == ENOMEM || errno == ENOBUFS;
            if (starved && i == 0 && !drop_stranger(0))
                rest_listener(listener);
            return;
        }
        listener->blocked_since = 0;
        greet(fd, listener->interface.address.port != 0);
    }
}

static void resume_or_free(struct task *task)
{
    struct listener *listener = CONTAINER_OF(task, struct listener, task);
    if (listener->source.fd < 0)
        free(listener);
    else if (!source_want(&listener->source, EPOLLIN))
        rest_listener(listener);
}

/* Leaves the error in errno. */
static struct listener *listen_at(union socket_address *address, socklen_t length)
{
    struct listener *listener = calloc(1, sizeof *listener);
    int fd = listener ? socket(address->any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0) : -1;
    if (fd < 0) {
        free(listener);
        return NULL;
    }
    listener->source.ready = accept_callers;
    listener->task.run = resume_or_free;
    source_open(&listener->source, fd);
    setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &(int){1}, sizeof(int));
    if (bind(fd, &address->any, length) != 0 || listen(fd, SOMAXCONN) != 0 ||
        getsockname(fd, &address->any, &length) != 0 || !source_want(&listener->source, EPOLLIN)) {
        int error = errno;
        source_close(&listener->source);
        free(listener);
        errno = error;
        return NULL;
    }
    LIST_INSERT_HEAD(&doors.listeners, listener, entry);
    return listener;
}

static struct listener *listen_on(struct interface interface, int first_port, int last_port)
{
    for (int port = first_port; port <= last_port; port++) {
        union socket_address address;
        interface.address.port = port;
        struct listener *listener = listen_at(&address, address_to_socket(&interface.address, &address));
        if (listener) {
            char text[ADDRESS_TEXT_BYTES];
            listener->interface = interface;
            listener->interface.address.port = ntohs(address.v4.sin_port);
            log_info(LOG_NET, "listening on %s", address_text(&listener->interface.address, text));
        }
        if (listener || errno != EADDRINUSE)
            return listener;
    }
    return NULL;
}

ncclResult_t listener_open(const struct address *address, struct listener **listener)
{
    struct interface interface = {*address};
    memset(interface.mask, 0xff, sizeof interface.mask);
    char text[ADDRESS_TEXT_BYTES];
    address_text(address, text);
    if (!(*listener = listen_on(interface, address->port, address->port)))
        return fail_errno("rank 0 cannot listen on %s, where NCCL_COMM_ID points", text);
    return ncclSuccess;
}

void listener_close(struct listener *listener)
{
    LIST_REMOVE(listener, entry);
    source_close(&listener->source);
    task_schedule(&listener->task, 0);
}

static ncclResult_t listen_on_network(const struct settings *settings, uint64_t choice)
{
    struct interface chosen[ENDPOINT_ADDRESSES];
    int count, first, last, opened = 0;
    TRY(port_range_parse(settings->port_range, &first, &last));
    TRY(interfaces_choose(settings, chosen, &count));
    /* The list of listeners grows at its head. */
    for (int i = count - 1; i >= 0; i--) {
        struct listener *listener = listen_on(chosen[i], first, last);
        if (listener)
            listener->choice = choice;
        else if (errno == EADDRINUSE && first)
            return fail(ncclSystemError,
                        "every port of TUTTI_PORT_RANGE=%s is in use; each process of a host needs one",
                        settings->port_range);
        else if (errno == EMFILE || errno == ENFILE || (i == 0 && !opened && (first || settings->socket_ifname[0])))
            return fail_errno("cannot listen on the network");
        opened += listener != NULL;
    }
    return ncclSuccess;
}

static int find_listeners(uint64_t choice, struct listener *found[ENDPOINT_ADDRESSES])
{
    int count = 0;
    struct listener *listener;
    LIST_FOREACH(listener, &doors.listeners, entry)
    if (listener->choice == choice && count < ENDPOINT_ADDRESSES)
        found[count++] = listener;
    return count;
}

ncclResult_t doors_listen(const struct settings *settings, struct endpoint *endpoint)
{
    if (!doors.name) {
        uint64_t name;
        union socket_address address;
        TRY(random_bytes(&name, sizeof name));
        if (!listen_at(&address, name_to_socket(name | 1, &address)))
            return fail_errno("cannot listen on a Unix socket");
        doors.name = name | 1;
    }
    *endpoint = (struct endpoint){identity_of_place(), doors.name};
    uint64_t choice = hash_text(hash_text(settings->socket_family, settings->socket_ifname), settings->port_range) | 1;
    struct listener *found[ENDPOINT_ADDRESSES];
    ncclResult_t result = find_listeners(choice, found) ? ncclSuccess : listen_on_network(settings, choice);
    for (int i = find_listeners(choice, found) - 1; i >= 0; i--)
        if (result == ncclSuccess)
            endpoint->addresses[i] = found[i]->interface.address;
        else
            listener_close(found[i]);
    return result;
}

uint64_t doors_name(void)
{
    return doors.name;
}

bool doors_are_near(const struct address *address)
{
    struct listener *listener;
    LIST_FOREACH(listener, &doors.listeners, entry)
    if (listener->choice && interface_is_near(&listener->interface, address))
        return true;
    return false;
}

ncclResult_t door_open(struct door *door)
{
    TRY(service_hold());
    LIST_INSERT_HEAD(&doors.open, door, entry);
    return ncclSuccess;
}

void door_close(struct door *door)
{
    LIST_REMOVE(door, entry);
    service_release();
}

void doors_stop(void)
{
    connections_close(&doors.strangers);
    connections_close(&doors.neighbours);
    while (!LIST_EMPTY(&doors.listeners))
        listener_close(LIST_FIRST(&doors.listeners));
    doors.name = 0;
}

void doors_forget(void)
{
    static volatile struct doors inherited __attribute__((unused));
    inherited = doors;
    doors = (struct doors){0};
}

void doors_exit(void)
{
    for (struct door *door = LIST_FIRST(&doors.open), *next; door; door = next) {
        next = LIST_NEXT(door, entry);
        door->exiting(door);
    }
}
