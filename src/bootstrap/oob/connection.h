/* An authenticated connection to a listener of another process, or of this one. It carries either frames, which the
 * event loop moves, or raw bytes, which its owner moves. Events come on the event loop. */
#pragma once

#include "base/byte_queue.h"
#include "bootstrap/oob/address.h"
#include "bootstrap/oob/event_loop.h"
#include "bootstrap/oob/handshake.h"

#define FRAME_MAX_BYTES GIB
#define SILENCE_TEXT "no answer within TUTTI_LINK_TIMEOUT, %g s"
#define RESET_TEXT "died, or the network reset its connection"
enum { FRAME_ALIGNMENT = 8 };

struct frame_header {
    uint32_t type, size;
};

struct connection;

/* `frame` is required unless the connection is raw. After `ended` or connection_close, there are no more events and the
 * pointer is stale; but a raw connection that has opened always waits for connection_close. */
struct connection_events {
    void (*opened)(struct connection *connection);
    /* The bytes are aligned to 8. False means that they made no sense, and ends the connection. */
    bool (*frame)(struct connection *connection, uint32_t type, const void *bytes, size_t size);
    void (*drained)(struct connection *connection);
    void (*ended)(struct connection *connection, enum ending ending, const char *why);
    void (*ready)(struct connection *connection); /* raw: for what its owner gave connection_want */
    /* Whether its owner would replace it, were it cut. It is then called silent much sooner. */
    bool (*may_heal)(const struct connection *connection);
};

/* What stands in for the socket of a channel. */
struct carrier {
    void (*pass)(struct connection *connection, const char *bytes, size_t size);
    bool (*is_drained)(struct connection *connection); /* if not, the event will come */
    void (*leave)(struct connection *connection);
};

enum connection_state { STATE_HANDSHAKE, STATE_SECURING, STATE_OPEN, STATE_CLOSED };

LIST_HEAD(connections, connection);

struct connection {
    /* Given to connection_adopt. */
    const struct connection_events *events;
    void *owner;
    int peer;
    LIST_ENTRY(connection) sibling; /* closing takes it off the list */

    char peer_name[128]; /* for messages; empty until it is known */
    struct hello hello;
    struct credentials credentials;
    uint8_t challenge[DIGEST_BYTES];
    int received_fd; /* came with the welcome; whoever takes it sets this to -1 */
    enum connection_state state;
    bool calling, over_tcp, closing, out_of_memory, twin_closed;
    bool heard;    /* a frame has come */
    bool was_cut;  /* it has ended, but the peer may well be there: it was reset, or has not been silent for long */
    bool replaces; /* one that was cut */
    uint64_t silent_since;       /* when the host last failed to answer those that it replaces, if it has not since */
    struct address peer_address; /* its IP */
    struct watcher watcher;
    struct timer work, timer;
    void (*shake_hands)(struct connection *connection), (*retry)(struct connection *connection);
    struct tls *tls;
    struct connection *twin; /* the other end, if it is in this process: then there is no socket */
    const struct carrier *carrier;
    struct byte_queue in, out;
    uint64_t beat_at, unanswered_since, closed_at;
};

/* Which kinds of absence a caller waits out. */
enum retry { RETRY_NONE, RETRY_UNTIL_LISTENER, RETRY_UNTIL_PROCESS };

/* Starts to connect to the listener `hello.ticket`. Frames may be sent at once. NULL, with an error, if memory has run
 * out. */
struct connection *connect_to(const struct endpoint *target, bool over_tcp, enum retry retry, struct hello hello,
                              const struct credentials *credentials);
/* For a call that has just been started, with two fields of the old connection. It waits out any fault of the network,
 * until the host has been silent for too long. It ends as the one that was cut would have: ENDED_SILENT or, if `heard`
 * is set, ENDED_CLOSED. */
void connection_replaces(struct connection *connection, struct address peer_address, uint64_t silent_since);
void connection_adopt(struct connection *connection, const struct connection_events *events, void *owner, int peer,
                      struct connections *list);
/* Queues a frame made of two parts. Types count from 1. False if it finds no memory: that ends the connection, and both
 * ends learn why. */
bool connection_send(struct connection *connection, uint32_t type, const void *head, size_t head_size, const void *body,
                     size_t body_size);
bool connection_is_drained(struct connection *connection);
/* Never waits. What was sent is still delivered. */
void connection_close(struct connection *connection);
/* Resets it, so that the peer does not take its end for a departure. */
void connection_abort(struct connection *connection);
/* For a raw connection that has opened: there are no more events, and it waits to be closed. */
void connection_disown(struct connection *connection);
bool connection_is_reset(const struct connection *connection);
/* The peer will send no more, and all that it sent has come. */
bool connection_is_half_closed(const struct connection *connection);
/* The bytes in its TCP socket that the peer's host has not acknowledged, or only those that have not been sent. */
int connection_count_pending(const struct connection *connection, bool only_unsent);
/* Has the kernel probe a raw connection while it is idle, so that its silence shows. */
void connection_keep_alive(const struct connection *connection);
void connections_close(struct connections *list);

/* For those who make connections. They get `size` zeroed bytes that start with the connection, and go with it. Until
 * they call connection_begin, `shake_hands` is called whenever the socket is ready. */
void *connection_create(size_t size, void (*shake_hands)(struct connection *connection));
void connection_take_socket(struct connection *connection, int fd);
bool connection_want(struct connection *connection, unsigned events);
/* The connection's one timer either calls `retry` or, once the peer's host has been reached, looks for silence. It
 * drops a connection that nobody has adopted. */
void connection_retry_at(struct connection *connection, uint64_t due, void (*retry)(struct connection *connection));
void connection_start_heartbeat(struct connection *connection);
void connection_begin(struct connection *connection);
/* Takes bytes that have come by its carrier. */
void connection_deliver(struct connection *connection, const void *bytes, size_t size);
void connection_run_out_of_memory(struct connection *connection);
__attribute__((format(printf, 3, 4))) void connection_end(struct connection *connection, enum ending ending,
                                                          const char *format, ...);
