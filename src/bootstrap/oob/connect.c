/* The calling side of a connection. It tries each of a process's addresses in turn, pass after pass, until one leads to
 * the listener or the replies show that none will. */
#include "bootstrap/oob/listener.h"
#include <sys/epoll.h>

/* The time that an attempt gets, and the pause between passes, double with every pass. */
#define FIRST_ATTEMPT (GRACE_TIME / 2)
#define FIRST_PAUSE (500 * MICROSECOND)
#define LONGEST_REPAIR_ATTEMPT SECOND
enum { MOST_DOUBLINGS = 7 };

struct connector {
    struct connection connection;
    struct handshake handshake;
    struct endpoint target;
    enum retry retry;
    int naddresses, address, pass;
    int errors[ENDPOINT_ADDRESSES]; /* errno of each address in this pass */
    uint64_t failing_since, pass_began_at;
};

static void attempt(struct connection *connection);

static void give_up(struct connector *connector, enum ending ending)
{
    char tried[512] = "", address[ADDRESS_TEXT_BYTES];
    size_t length = 0;
    for (int i = 0; i < connector->naddresses; i++) {
        const char *where =
            connector->connection.over_tcp ? address_text(&connector->target.addresses[i], address) : "its Unix socket";
        const char *why = connector->errors[i] == NO_LISTENER ? "not part of this job" : strerror(connector->errors[i]);
        length += snprintf(tried + length, sizeof tried - length, "%s%s (%.60s)", i ? ", " : "", where, why);
    }
    connection_end(&connector->connection, ending, "tried %s", tried);
}

static bool is_known_to_work(const struct connector *connector, int index)
{
    const struct address *known = &connector->connection.peer_address;
    return connector->connection.replaces &&
           memcmp(connector->target.addresses[index].ip, known->ip, sizeof known->ip) == 0;
}

static void judge_pass(struct connector *connector)
{
    bool no_listener = false, no_process = false, may_mend = false;
    for (int i = 0; i < connector->naddresses; i++) {
        int error = connector->errors[i];
        no_listener |= error == NO_LISTENER;
        no_process |= error == ECONNREFUSED;
        may_mend |= error == ETIMEDOUT || error == EHOSTUNREACH || error == ECONNRESET || error == EPIPE ||
                    error == ECONNABORTED ||
                    (connector->connection.replaces && error != NO_LISTENER && error != ECONNREFUSED);
    }
    enum retry retry = connector->connection.closing ? RETRY_NONE : connector->retry;
    uint64_t now = now_ns(), silence = connector->connection.credentials.silence;
    /* A repair gives up only after a whole pass that came too late. */
    uint64_t tried_at = connector->connection.replaces ? connector->pass_began_at : now;
    /* A full Unix backlog means a stopped process, which is late and no more. */
    if (connector->errors[0] == EAGAIN || (no_listener && retry) || (no_process && retry == RETRY_UNTIL_PROCESS))
        connector->failing_since = 0;
    else if (!may_mend || (silence && tried_at >= connector->failing_since + silence)) {
        give_up(connector, (no_listener || no_process) && !may_mend ? ENDED_ABSENT : ENDED_UNREACHABLE);
        return;
    }
    connection_retry_at(&connector->connection, now + (FIRST_PAUSE << connector->pass), attempt);
    connector->pass = MIN(connector->pass + 1, MOST_DOUBLINGS);
    connector->address = 0;
    connector->pass_began_at = now;
}

static void attempt_failed(struct connection *connection, int error)
{
    struct connector *connector = (struct connector *)connection;
    watcher_close(&connection->watcher);
    connector->failing_since = connector->failing_since ?: now_ns();
    connector->errors[connector->address++] = error;
    /* If the right process has answered, the channels that wait for this call should not sit out its other addresses.
     */
    bool is_final = connection->hello.is_trunk && error == NO_LISTENER &&
                    memcmp(connector->handshake.in.reply.bytes, &connector->target.name, sizeof(uint32_t)) == 0;
    if (is_final ||
        ((error == NO_LISTENER || error == ECONNREFUSED) && is_known_to_work(connector, connector->address - 1))) {
        connector->naddresses = connector->address;
        give_up(connector, ENDED_ABSENT);
    } else if (connector->address < connector->naddresses) {
        connection_retry_at(connection, 0, attempt);
    } else {
        judge_pass(connector);
    }
}

static void shake_hands(struct connection *connection)
{
    struct handshake *handshake = &((struct connector *)connection)->handshake;
    int error = handshake_as_caller(handshake, connection->watcher.fd, &connection->received_fd);
    connection->hello = handshake->hello;
    memcpy(connection->challenge, handshake->challenge, DIGEST_BYTES);
    if (error == EAGAIN && handshake->hello_passed)
        connection_start_heartbeat(connection);
    if (error == EAGAIN)
        connection_want(connection, handshake->hello_passed ? EPOLLIN : EPOLLOUT);
    else if (error == HANDSHAKE_REFUSED)
        connection_end(connection, handshake->ending, "%s", handshake->why);
    else if (error)
        attempt_failed(connection, error);
    else
        connection_begin(connection);
}

static void attempt_timed_out(struct connection *connection)
{
    /* It may be this process that was held up. */
    shake_hands(connection);
    if (connection->state == STATE_HANDSHAKE && connection->retry == attempt_timed_out)
        attempt_failed(connection, ETIMEDOUT);
}

/* Ranks in one process need no socket to exchange frames. */
static void connect_within_process(struct connection *connection)
{
    struct connection *twin = connection_create(sizeof *twin, NULL);
    if (!twin) {
        connection_end(connection, ENDED_LOCALLY, "%s", error_text());
        return;
    }
    twin->hello = connection->hello;
    struct listener *listener = listener_find(twin->hello.ticket);
    if (!listener || listener->admit(listener, twin) != REPLY_WELCOME) {
        connection_close(twin);
        attempt_failed(connection, NO_LISTENER);
        return;
    }
    connection->twin = twin;
    twin->twin = connection;
    connection_begin(twin);
    connection_begin(connection);
}

static void attempt(struct connection *connection)
{
    struct connector *connector = (struct connector *)connection;
    if (!connection->over_tcp && !connection->hello.raw && connector->target.name == listeners_name()) {
        connect_within_process(connection);
        return;
    }
    if (connector->naddresses == 0) {
        connection_end(connection, ENDED_UNREACHABLE, "its interfaces have no address, or only link-local ones");
        return;
    }
    union socket_address address;
    socklen_t length = connection->over_tcp
                           ? address_to_socket(&connector->target.addresses[connector->address], &address)
                           : name_to_socket(connector->target.name, &address);
    int fd = socket(address.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 && errno != EAFNOSUPPORT) {
        error_set_errno("cannot open a socket");
        connection_end(connection, ENDED_LOCALLY, "%s", error_text());
        return;
    }
    if (fd >= 0)
        connection_take_socket(connection, fd);
    if (fd < 0 || (connect(fd, &address.any, length) != 0 && errno != EINPROGRESS)) {
        attempt_failed(connection, errno);
        return;
    }
    uint64_t allowed = FIRST_ATTEMPT << connector->pass, silence = connection->credentials.silence;
    if (silence)
        allowed = MIN(allowed, MAX(silence / 2 / connector->naddresses, FIRST_ATTEMPT));
    if (connection->replaces)
        allowed = MIN(allowed, LONGEST_REPAIR_ATTEMPT);
    connector->handshake = (struct handshake){connection->hello, connection->credentials, connection->over_tcp};
    connection_retry_at(connection, now_ns() + allowed, attempt_timed_out);
    shake_hands(connection);
}

/* The address that is known to work goes first, and then those on this process's own subnets. */
static void begin(struct connection *connection)
{
    struct connector *connector = (struct connector *)connection;
    struct endpoint sorted = {.name = connector->target.name};
    connector->naddresses = !connection->over_tcp;
    for (int merit = 2; merit >= 0 && connection->over_tcp; merit--)
        for (int i = 0; i < ENDPOINT_ADDRESSES; i++) {
            const struct address *address = &connector->target.addresses[i];
            if (address->port && (is_known_to_work(connector, i) ? 2 : listeners_are_near(address)) == merit)
                sorted.addresses[connector->naddresses++] = *address;
        }
    connector->target = sorted;
    connector->failing_since = connection->silent_since;
    attempt(connection);
}

struct connection *connect_to(const struct endpoint *target, bool over_tcp, enum retry retry, struct hello hello,
                              const struct credentials *credentials)
{
    struct connector *connector = connection_create(sizeof *connector, shake_hands);
    if (!connector)
        return NULL;
    struct connection *connection = &connector->connection;
    connection->hello = hello;
    connection->calling = true;
    connection->over_tcp = over_tcp;
    connection->credentials = *credentials;
    connector->retry = retry;
    connector->target = *target;
    connection_retry_at(connection, 0, begin);
    return connection;
}
