/* Channels to two listeners of this process, over loopback TCP. */
#include "bootstrap/oob/channel.h"
#include "net/census.h"
#include "net/teams.h"

enum { ABSENT_TICKET = 99, PENDING = -1, OPENED = -2 };

static struct listener listeners[2];
static struct endpoint endpoint;
static struct connections admitted, opened;
static _Atomic int admissions;

static bool refuse_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    (void)connection, (void)type, (void)bytes, (void)size;
    return false;
}

static enum reply_status admit(struct listener *listener, struct connection *connection)
{
    static const struct connection_events events = {.frame = refuse_frame};
    if (connection->hello.is_trunk)
        return trunk_admit(listener, connection);
    connection_adopt(connection, &events, NULL, 0, &admitted);
    admissions++;
    return REPLY_WELCOME;
}

static void on_opened(struct connection *connection)
{
    *(_Atomic int *)connection->owner = OPENED;
}

static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    (void)why;
    *(_Atomic int *)connection->owner = ending;
}

/* Under the lock. */
static void open_channel(uint64_t ticket, int secret, _Atomic int *outcome)
{
    static const struct connection_events events = {on_opened, refuse_frame, .ended = on_ended};
    *outcome = PENDING;
    connection_adopt(channel_open(&endpoint, true, (struct hello){.ticket = ticket}, &listeners[secret].credentials),
                     &events, outcome, 0, &opened);
}

static int await_channel(uint64_t ticket, int secret)
{
    static _Atomic int outcome;
    loop_lock();
    open_channel(ticket, secret, &outcome);
    loop_unlock();
    assert_soon(outcome != PENDING);
    return outcome;
}

static int start(void **state)
{
    (void)state;
    struct settings settings;
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    admissions = 0;
    TRY(settings_load(&settings));
    LOOP_GUARD();
    for (int i = 0; i < 2; i++) {
        listeners[i] = (struct listener){i, {{i + 1}}, admit};
        TRY(listener_open(&listeners[i]));
    }
    return listeners_bind(&settings, &endpoint);
}

static int stop(void **state)
{
    (void)state;
    LOOP_GUARD();
    connections_close(&opened);
    connections_close(&admitted);
    for (int i = 0; i < 2; i++)
        listener_close(&listeners[i]);
    loop_settle();
    return 0;
}

static void each_channel_proves_its_own_secret(void **state)
{
    (void)state;
    assert_int_equal(await_channel(0, 0), OPENED);
    int sockets = count_descriptors("socket:");
    assert_int_equal(await_channel(1, 0), ENDED_REJECTED);
    assert_int_equal(await_channel(ABSENT_TICKET, 0), ENDED_ABSENT);
    assert_int_equal(admissions, 1);
    assert_int_equal(await_channel(1, 1), OPENED);
    assert_int_equal(count_descriptors("socket:"), sockets);
}

/* The process's first address drops every call, since its backlog is full. */
static void a_refusal_ends_only_its_own_channel(void **state)
{
    (void)state;
    union socket_address address;
    endpoint.addresses[1] = endpoint.addresses[0];
    endpoint.addresses[0].port = 0;
    socklen_t length = address_to_socket(&endpoint.addresses[0], &address);
    int full = socket(AF_INET, SOCK_STREAM, 0), filler = socket(AF_INET, SOCK_STREAM, 0);
    assert_true(full >= 0 && filler >= 0 && !bind(full, &address.any, length) && !listen(full, 0) &&
                !getsockname(full, &address.any, &length) && !connect(filler, &address.any, length));
    endpoint.addresses[0].port = ntohs(address.v4.sin_port);

    static _Atomic int outcomes[3];
    loop_lock();
    /* The latest channel makes the call. */
    open_channel(0, 0, &outcomes[0]);
    open_channel(1, 0, &outcomes[1]);
    open_channel(ABSENT_TICKET, 0, &outcomes[2]);
    loop_unlock();
    assert_soon(outcomes[0] != PENDING && outcomes[1] != PENDING && outcomes[2] != PENDING);
    assert_int_equal(outcomes[0], OPENED);
    assert_int_equal(outcomes[1], ENDED_REJECTED);
    assert_int_equal(outcomes[2], ENDED_ABSENT);
    close(filler);
    close(full);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(each_channel_proves_its_own_secret, start, stop),
        cmocka_unit_test_setup_teardown(a_refusal_ends_only_its_own_channel, start, stop),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
