/* A trunk is made with the hello of its first channel, whose number is 0. Each later one has a hello and a reply of its
 * own, with proofs over the trunk's challenge, since it may belong to another job. A trunk closes with its last. */
#include "bootstrap/oob/channel.h"

/* The head of each is the channel's number. */
enum { TRUNK_HELLO = 1, TRUNK_REPLY, TRUNK_BYTES, TRUNK_CLOSE };
enum { BUCKETS = 128 };
static const size_t BYTES_AT_ONCE = MIB;

struct channel_hello {
    struct hello hello;
    uint8_t proof[DIGEST_BYTES];
};

struct channel {
    struct connection connection;
    struct trunk *trunk;
    uint64_t number;
    bool is_numbered; /* the other end knows of it, or soon will */
    LIST_ENTRY(channel) entry, bucket, waiter;
};
LIST_HEAD(channels, channel);

struct trunk {
    struct connection *connection; /* NULL between calls */
    struct timer work;
    bool is_open;
    uint64_t last_number;
    struct channels channels, buckets[BUCKETS];
    struct channels waiters; /* for it to drain */

    bool calling, over_tcp;
    struct endpoint target;
    struct credentials credentials;
    unsigned generation;
    LIST_ENTRY(trunk) entry;
};

static LIST_HEAD(, trunk) trunks;

static void give_number(struct channel *channel, uint64_t number)
{
    channel->number = number;
    channel->is_numbered = true;
    LIST_INSERT_HEAD(&channel->trunk->buckets[number % BUCKETS], channel, bucket);
}

static void take_number(struct channel *channel)
{
    if (channel->is_numbered)
        LIST_REMOVE(channel, bucket);
    channel->is_numbered = false;
}

static struct channel *find_channel(const struct trunk *trunk, uint64_t number)
{
    struct channel *channel;
    LIST_FOREACH(channel, &trunk->buckets[number % BUCKETS], bucket)
    if (channel->number == number)
        break;
    return channel;
}

static void trunk_send(const struct trunk *trunk, uint32_t type, uint64_t number, const void *body, size_t size)
{
    connection_send(trunk->connection, type, &number, sizeof number, body, size);
}

static void pass(struct connection *connection, const char *bytes, size_t size)
{
    const struct channel *channel = (struct channel *)connection;
    for (size_t done = 0; done < size && channel->is_numbered; done += BYTES_AT_ONCE)
        trunk_send(channel->trunk, TRUNK_BYTES, channel->number, bytes + done, MIN(size - done, BYTES_AT_ONCE));
}

static void stop_waiting(struct channel *channel)
{
    if (channel->waiter.le_prev)
        LIST_REMOVE(channel, waiter);
    channel->waiter.le_prev = NULL;
}

static bool is_drained(struct connection *connection)
{
    struct channel *channel = (struct channel *)connection;
    struct trunk *trunk = channel->trunk;
    bool drained = trunk->connection && connection_is_drained(trunk->connection);
    if (!drained && !channel->waiter.le_prev)
        LIST_INSERT_HEAD(&trunk->waiters, channel, waiter);
    return drained;
}

static void leave(struct connection *connection)
{
    struct channel *channel = (struct channel *)connection;
    struct trunk *trunk = channel->trunk;
    LIST_REMOVE(channel, entry);
    stop_waiting(channel);
    if (LIST_EMPTY(&trunk->channels)) {
        connection_close(trunk->connection);
        trunk->connection = NULL;
        trunk->is_open = false;
        timer_schedule(&trunk->work, 0);
    } else if (channel->is_numbered) {
        trunk_send(trunk, TRUNK_CLOSE, channel->number, NULL, 0);
    }
    take_number(channel);
}

static void attach(struct trunk *trunk, struct channel *channel)
{
    static const struct carrier carrier = {pass, is_drained, leave};
    channel->trunk = trunk;
    channel->connection.carrier = &carrier;
    LIST_INSERT_HEAD(&trunk->channels, channel, entry);
}

static struct channel *make_channel(struct hello hello, const struct credentials *credentials, bool over_tcp)
{
    struct channel *channel = connection_create(sizeof *channel, NULL);
    if (!channel)
        return NULL;
    hello.is_trunk = hello.encrypted = hello.raw = false;
    channel->connection.hello = hello;
    channel->connection.credentials = *credentials;
    channel->connection.over_tcp = over_tcp;
    return channel;
}

static struct handshake handshake_on(const struct trunk *trunk, struct hello hello,
                                     const struct credentials *credentials)
{
    struct handshake handshake = {hello, *credentials, trunk->over_tcp, .challenged = true};
    memcpy(handshake.hello.nonce, trunk->connection->hello.nonce, sizeof hello.nonce);
    memcpy(handshake.challenge, trunk->connection->challenge, DIGEST_BYTES);
    return handshake;
}

static bool same_key(const struct credentials *first, const struct credentials *second)
{
    return memcmp(first->key.bytes, second->key.bytes, DIGEST_BYTES) == 0;
}

static void send_hello(struct channel *channel)
{
    struct trunk *trunk = channel->trunk;
    struct handshake handshake = handshake_on(trunk, channel->connection.hello, &channel->connection.credentials);
    struct channel_hello hello = {handshake.hello};
    if (trunk->over_tcp && handshake_prove(&handshake, true, hello.proof) != ncclSuccess) {
        connection_run_out_of_memory(&channel->connection);
        return;
    }
    give_number(channel, ++trunk->last_number);
    trunk_send(trunk, TRUNK_HELLO, channel->number, &hello, sizeof hello);
}

static enum reply_status admit_channel(struct trunk *trunk, struct listener *listener, struct hello hello,
                                       uint64_t number)
{
    struct channel *channel = make_channel(hello, &listener->credentials, trunk->over_tcp);
    if (!channel) {
        if (listener->blocked)
            listener->blocked(listener);
        return REPLY_NO_MEMORY;
    }
    enum reply_status status = listener->admit(listener, &channel->connection);
    if (status != REPLY_WELCOME) {
        connection_close(&channel->connection);
        return status;
    }
    attach(trunk, channel);
    give_number(channel, number);
    return status;
}

static void take_hello(struct trunk *trunk, uint64_t number, const struct channel_hello *hello)
{
    struct listener *listener = listener_find(hello->hello.ticket);
    struct hello_reply reply = {.status = listener ? REPLY_WELCOME : REPLY_NO_LISTENER};
    if (listener && trunk->over_tcp) {
        struct handshake handshake = handshake_on(trunk, hello->hello, &listener->credentials);
        memcpy(handshake.in.proof, hello->proof, DIGEST_BYTES);
        reply.status = same_key(&listener->credentials, &trunk->credentials)
                           ? handshake_take_proof(&handshake, &listener->credentials)
                           : REPLY_OTHER_ENCRYPTION;
        if (reply.status == REPLY_WELCOME && handshake_prove(&handshake, false, reply.bytes) != ncclSuccess)
            reply.status = REPLY_NO_MEMORY;
    }
    if (listener && reply.status == REPLY_WELCOME)
        reply.status = admit_channel(trunk, listener, hello->hello, number);
    trunk_send(trunk, TRUNK_REPLY, number, &reply, sizeof reply);
    if (reply.status == REPLY_WELCOME)
        connection_begin(&find_channel(trunk, number)->connection);
}

static void take_reply(struct channel *channel, const struct hello_reply *reply)
{
    struct connection *connection = &channel->connection;
    struct handshake handshake = handshake_on(channel->trunk, connection->hello, &connection->credentials);
    int error = handshake_take_reply(&handshake, -1, reply);
    if (error == HANDSHAKE_REFUSED) {
        connection_end(connection, handshake.ending, "%s", handshake.why);
    } else if (error) {
        connection_end(connection, ENDED_ABSENT, "it is not part of this job");
    } else {
        connection->replaces = false; /* the first channel has reported the trunk's repair */
        connection_begin(connection);
    }
}

static bool on_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct trunk *trunk = connection->owner;
    const uint64_t *number = bytes;
    const void *body = number + 1;
    if (size < sizeof *number)
        return false;
    size -= sizeof *number;
    struct channel *channel = find_channel(trunk, *number);
    bool is_open = channel && channel->connection.state == STATE_OPEN;
    if (type == TRUNK_HELLO && !trunk->calling && !channel && size == sizeof(struct channel_hello)) {
        take_hello(trunk, *number, body);
    } else if (!channel) {
        return true; /* this end has closed it */
    } else if (type == TRUNK_REPLY && !is_open && size == sizeof(struct hello_reply)) {
        take_reply(channel, body);
    } else if (type == TRUNK_BYTES && is_open) {
        connection_deliver(&channel->connection, body, size);
    } else if (type == TRUNK_CLOSE) {
        take_number(channel);
        connection_end(&channel->connection, ENDED_CLOSED, "%s", strerror(ECONNRESET));
    } else {
        return false;
    }
    return true;
}

static void on_opened(struct connection *connection)
{
    struct trunk *trunk = connection->owner;
    struct channel *channel;
    trunk->is_open = true;
    LIST_FOREACH(channel, &trunk->channels, entry)
    if (!channel->is_numbered)
        send_hello(channel);
    if ((channel = find_channel(trunk, 0)))
        connection_begin(&channel->connection);
}

static void on_drained(struct connection *connection)
{
    struct trunk *trunk = connection->owner;
    for (struct channel *channel; (channel = LIST_FIRST(&trunk->waiters));) {
        stop_waiting(channel);
        if (channel->connection.events && channel->connection.events->drained)
            channel->connection.events->drained(&channel->connection);
    }
}

/* A refusal was meant for the first channel only, and a close may have crossed a hello. So the channels that had not
 * opened call again, unless the host has had all the time that they would give it. */
static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct trunk *trunk = connection->owner;
    bool host_is_lost = (ending == ENDED_UNREACHABLE || ending == ENDED_SILENT) && !connection->was_cut;
    struct channels ended = {0};
    for (struct channel *channel = LIST_FIRST(&trunk->channels), *next; channel; channel = next) {
        next = LIST_NEXT(channel, entry);
        if ((channel->is_numbered && channel->number == 0) || channel->connection.state == STATE_OPEN ||
            (host_is_lost && (trunk->is_open || connection->replaces || !channel->connection.replaces))) {
            LIST_REMOVE(channel, entry);
            LIST_INSERT_HEAD(&ended, channel, entry);
        }
        take_number(channel);
    }
    trunk->connection = NULL;
    trunk->is_open = false;
    timer_schedule(&trunk->work, 0);
    while (!LIST_EMPTY(&ended)) {
        struct connection *channel = &LIST_FIRST(&ended)->connection;
        channel->was_cut = connection->was_cut;
        channel->silent_since = connection->silent_since;
        channel->peer_address = connection->peer_address;
        connection_end(channel, ending, "%s", why);
    }
}

static bool may_heal(const struct connection *connection)
{
    (void)connection;
    return true;
}

static const struct connection_events events = {on_opened, on_frame, on_drained, on_ended, .may_heal = may_heal};

static void call_or_free(struct timer *timer)
{
    struct trunk *trunk = CONTAINER_OF(timer, struct trunk, work);
    struct channel *first = LIST_FIRST(&trunk->channels);
    if (!first) {
        LIST_REMOVE(trunk, entry);
        free(trunk);
        return;
    }
    struct hello hello = first->connection.hello;
    hello.is_trunk = true;
    trunk->connection = connect_to(&trunk->target, trunk->over_tcp, RETRY_NONE, hello, &first->connection.credentials);
    if (!trunk->connection) {
        timer_schedule(&trunk->work, 0);
        connection_end(&first->connection, ENDED_LOCALLY, "%s", error_text());
        return;
    }
    connection_adopt(trunk->connection, &events, trunk, -1, NULL);
    if (first->connection.replaces)
        connection_replaces(trunk->connection, first->connection.peer_address, first->connection.silent_since);
    give_number(first, 0);
}

/* Its timer makes the call, or frees it if it has been given no channel. */
static struct trunk *make_trunk(const struct credentials *credentials, bool over_tcp)
{
    struct trunk *trunk = malloc(sizeof *trunk);
    if (!trunk) {
        error_set("out of host memory for a connection");
        return NULL;
    }
    *trunk = (struct trunk){.work.run = call_or_free,
                            .over_tcp = over_tcp,
                            .credentials = {.key = credentials->key, .silence = credentials->silence},
                            .generation = loop_generation()};
    LIST_INSERT_HEAD(&trunks, trunk, entry);
    timer_schedule(&trunk->work, 0);
    return trunk;
}

struct connection *channel_open(const struct endpoint *target, bool over_tcp, struct hello hello,
                                const struct credentials *credentials)
{
    struct trunk *trunk;
    LIST_FOREACH(trunk, &trunks, entry)
    if (trunk->calling && trunk->generation == loop_generation() && trunk->over_tcp == over_tcp &&
        memcmp(&trunk->target, target, sizeof *target) == 0 && trunk->credentials.silence == credentials->silence &&
        same_key(&trunk->credentials, credentials))
        break;
    if (!trunk && !(trunk = make_trunk(credentials, over_tcp)))
        return NULL;
    trunk->calling = true;
    trunk->target = *target;
    struct channel *channel = make_channel(hello, credentials, over_tcp);
    if (!channel)
        return NULL;
    channel->connection.calling = true;
    attach(trunk, channel);
    if (trunk->is_open)
        send_hello(channel);
    return &channel->connection;
}

enum reply_status trunk_admit(struct listener *listener, struct connection *connection)
{
    struct trunk *trunk = make_trunk(&listener->credentials, connection->over_tcp);
    if (!trunk && listener->blocked)
        listener->blocked(listener);
    enum reply_status status = trunk ? admit_channel(trunk, listener, connection->hello, 0) : REPLY_NO_MEMORY;
    if (status == REPLY_WELCOME) {
        timer_cancel(&trunk->work);
        trunk->connection = connection;
        connection_adopt(connection, &events, trunk, -1, NULL);
    }
    return status;
}
