/* The calling side of a connection. It tries each of a process's addresses in turn, pass after pass, until one leads to
 * the listener or the answers show that none will. */
#include "bootstrap/oob/listener.h"
#include "topo/identity.h"
#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>

/* Each doubles with every pass. */
#define FIRST_CONNECT_TIME (250 * MILLISECOND)
#define FIRST_REST (500 * MICROSECOND)

enum { MOST_DOUBLINGS = 7, NO_LISTENER = ENOENT };

static int count_addresses(const struct connection *connection)
{
    int count = 0;
    while (count < ENDPOINT_ADDRESSES && connection->dial.target.addresses[count].port)
        count++;
    return connection->over_tcp ? count : 1;
}

static void give_up(struct connection *connection, enum ending ending)
{
    const struct dial *dial = &connection->dial;
    char tried[512] = "", address[ADDRESS_TEXT_BYTES];
    size_t length = 0;
    for (int i = 0; i < count_addresses(connection); i++)
        length += snprintf(tried + length, sizeof tried - length, "%s%s (%.60s)", i ? ", " : "",
                           connection->over_tcp ? address_text(&dial->target.addresses[i], address) : "its Unix socket",
                           dial->errors[i] == NO_LISTENER ? "not part of this job" : strerror(dial->errors[i]));
    connection_end(connection, ending, "tried %s", tried);
}

static void judge_pass(struct connection *connection)
{
    struct dial *dial = &connection->dial;
    bool no_listener = false, no_process = false, may_mend = false;
    for (int i = 0; i < count_addresses(connection); i++) {
        int error = dial->errors[i];
        no_listener |= error == NO_LISTENER;
        no_process |= error == ECONNREFUSED;
        may_mend |= error == ETIMEDOUT || error == EHOSTUNREACH || error == ECONNRESET || error == EPIPE;
    }
    /* A full Unix backlog means a stopped process, which is late and no more. */
    bool expected = dial->errors[0] == EAGAIN || (no_listener && dial->patience >= PATIENCE_FOR_DOOR) ||
                    (no_process && dial->patience == PATIENCE_FOR_PROCESS);
    uint64_t now = now_ns(), silence = connection->credentials.silence;
    if (expected)
        dial->failing_since = 0;
    else if (!may_mend || (silence && now - dial->failing_since >= silence)) {
        give_up(connection, (no_listener || no_process) && !may_mend ? ENDED_ABSENT : ENDED_UNREACHABLE);
        return;
    }
    timer_schedule(&connection->timer, now + (FIRST_REST << dial->pass));
    dial->pass = MIN(dial->pass + 1, MOST_DOUBLINGS);
    dial->address = 0;
}

static void attempt_failed(struct connection *connection, int error)
{
    struct dial *dial = &connection->dial;
    watcher_close(&connection->watcher);
    connection->state = STATE_RESTING;
    connection->challenged = false;
    connection->greeting_bytes = 0;
    if (!dial->failing_since)
        dial->failing_since = now_ns();
    dial->errors[dial->address++] = error;
    if (dial->address < count_addresses(connection))
        timer_schedule(&connection->timer, 0);
    else
        judge_pass(connection);
}

/* Ranks in one process need no socket to exchange frames. */
static void call_own_process(struct connection *connection)
{
    struct connection *twin = connection_create();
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
    struct dial *dial = &connection->dial;
    if (!connection->over_tcp && !connection->hello.raw && dial->target.name == listeners_name()) {
        call_own_process(connection);
        return;
    }
    int naddresses = count_addresses(connection);
    if (naddresses == 0) {
        connection_end(connection, ENDED_UNREACHABLE, "it has no network address");
        return;
    }
    union socket_address address;
    socklen_t length = connection->over_tcp ? address_to_socket(&dial->target.addresses[dial->address], &address)
                                            : name_to_socket(dial->target.name, &address);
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
    uint64_t allowed = FIRST_CONNECT_TIME << dial->pass, silence = connection->credentials.silence;
    if (silence)
        allowed = MIN(allowed, MAX(silence / 2 / naddresses, FIRST_CONNECT_TIME));
    connection->state = STATE_CONNECTING;
    timer_schedule(&connection->timer, now_ns() + allowed);
    dial_advance(connection);
}

static void say_hello(struct connection *connection)
{
    if (random_bytes(connection->hello.nonce, sizeof connection->hello.nonce) != ncclSuccess) {
        connection_end(connection, ENDED_LOCALLY, "%s", error_text());
    } else if (!connection->over_tcp && !connection_is_own_user(connection)) {
        connection_end(connection, ENDED_REJECTED, "it belongs to another user");
    } else if (send(connection->watcher.fd, &connection->hello, sizeof connection->hello, MSG_NOSIGNAL) >= 0 ||
               errno == EPIPE || errno == ECONNRESET) {
        /* A listener that has hung up already may have left its reason. */
        connection->state = STATE_AWAITING_ANSWER;
        connection_start_pulse(connection);
        connection_want(connection, EPOLLIN);
    } else if (errno == EAGAIN) {
        connection_want(connection, EPOLLOUT);
    } else {
        attempt_failed(connection, errno);
    }
}

static void meet_challenge(struct connection *connection)
{
    uint8_t proof[DIGEST_BYTES];
    connection->challenged = true;
    memcpy(connection->challenge, connection->greeting.answer.bytes, DIGEST_BYTES);
    if (connection_prove(connection, true, proof) != ncclSuccess)
        connection_end(connection, ENDED_LOCALLY, "%s", error_text());
    else if (send(connection->watcher.fd, proof, sizeof proof, MSG_NOSIGNAL) < 0)
        attempt_failed(connection, ECONNRESET);
}

static void take_answer(struct connection *connection)
{
    const struct hello_reply *answer = &connection->greeting.answer;
    switch (answer->status) {
    case REPLY_WELCOME:
        if (!connection->over_tcp || (connection->challenged && connection_proof_holds(connection, answer->bytes)))
            connection_begin(connection);
        else
            connection_end(connection, ENDED_REJECTED, "it does not know the job's secret");
        return;
    case REPLY_CHALLENGE:
        if (!connection->over_tcp || connection->challenged)
            break;
        meet_challenge(connection);
        return;
    case REPLY_NO_LISTENER:
        attempt_failed(connection, NO_LISTENER);
        return;
    case REPLY_NOT_WANTED:
        connection_end(connection, ENDED_NOT_WANTED, "it declined");
        return;
    case REPLY_OTHER_USER:
        connection_end(connection, ENDED_REJECTED, "it belongs to another user");
        return;
    case REPLY_OTHER_SECRET:
        connection_end(connection, ENDED_REJECTED,
                       "it has another secret. Give all ranks one unique id or, with NCCL_COMM_ID, one TUTTI_KEY");
        return;
    case REPLY_OTHER_ENCRYPTION:
        connection_end(connection, ENDED_REJECTED, "%s. Call ncclSetEncryption alike in every process, first of all",
                       connection->hello.encrypted ? "it does not use encryption" : "it requires encryption");
        return;
    case REPLY_NO_MEMORY:
        connection_end(connection, ENDED_STARVED, "out of host memory for a connection");
        return;
    case REPLY_NO_DESCRIPTORS:
        errno = EMFILE;
        error_set_errno("cannot accept a connection");
        connection_end(connection, ENDED_STARVED, "%s", error_text());
        return;
    }
    attempt_failed(connection, EPROTO);
}

void dial_advance(struct connection *connection)
{
    if (connection->state == STATE_CONNECTING) {
        say_hello(connection);
        return;
    }
    const struct hello_reply *answer = &connection->greeting.answer;
    int whole = connection_read_greeting(connection, sizeof *answer);
    if (whole <= 0 && connection->greeting_bytes < offsetof(struct hello_reply, status)) {
        if (whole < 0)
            attempt_failed(connection, ECONNRESET);
    } else if (answer->magic != REPLY_MAGIC) {
        attempt_failed(connection, EPROTO);
    } else if (answer->version != PROTOCOL_VERSION) {
        connection_end(connection, ENDED_REJECTED,
                       "it speaks protocol version %d, and this library version %d. Use one release on all ranks",
                       answer->version, PROTOCOL_VERSION);
    } else if (whole < 0) {
        attempt_failed(connection, ECONNRESET);
    } else if (whole) {
        take_answer(connection);
    }
}

void dial_time_out(struct connection *connection)
{
    if (connection->state == STATE_RESTING) {
        attempt(connection);
        return;
    }
    /* It may be this process that was held up. */
    say_hello(connection);
    if (connection->state == STATE_CONNECTING)
        attempt_failed(connection, ETIMEDOUT);
}

struct connection *connect_to(const struct endpoint *target, bool over_tcp, enum patience patience,
                                   struct hello hello, const struct credentials *credentials)
{
    struct connection *connection = connection_create();
    if (!connection)
        return NULL;
    hello.magic = HELLO_MAGIC;
    hello.version = PROTOCOL_VERSION;
    hello.encrypted = over_tcp && credentials->key.present;
    connection->hello = hello;
    connection->calling = true;
    connection->over_tcp = over_tcp;
    connection->credentials = *credentials;
    connection->dial = (struct dial){.target = {target->place, target->name}, .patience = patience};
    /* Addresses on one of this process's own subnets go first. */
    struct address *next = connection->dial.target.addresses;
    for (int near = 1; near >= 0; near--)
        for (int i = 0; i < ENDPOINT_ADDRESSES; i++)
            if (target->addresses[i].port && listeners_are_near(&target->addresses[i]) == near)
                *next++ = target->addresses[i];
    timer_schedule(&connection->timer, 0);
    return connection;
}
