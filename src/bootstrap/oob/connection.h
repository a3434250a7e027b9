/* An authenticated connection to a listener of another process, or of this one. It carries either frames, which the
 * event_loop thread moves, or raw bytes, which its owner moves. Events come on the event loop. */
#pragma once

#include "bootstrap/oob/address.h"
#include "bootstrap/oob/event_loop.h"
#include "bootstrap/oob/handshake.h"

#define FRAME_MAX_BYTES GIB
enum { FRAME_ALIGNMENT = 8 };

struct frame_header {
    uint32_t type, size;
};

enum ending {
    ENDED_CLOSED,      /* it was open, and the other end has closed or died */
    ENDED_ABSENT,      /* the process, or its listener, is not there */
    ENDED_NOT_WANTED,  /* the listener declined */
    ENDED_UNREACHABLE, /* no address led to the host */
    ENDED_SILENT,      /* the host stopped answering */
    ENDED_REJECTED,    /* another version, user, secret or key */
    ENDED_GARBLED,
    ENDED_LOCALLY, /* this process ran out of something */
    ENDED_STARVED, /* the other one did */
};

/* Which kinds of absence a caller waits out. */
enum patience { PATIENCE_NONE, PATIENCE_FOR_DOOR, PATIENCE_FOR_PROCESS };

struct connection;

/* Only `ended` is required. After it, or connection_close, there are no more events and the pointer is stale; but a
 * raw connection that has opened always waits for connection_close. */
struct connection_events {
    void (*opened)(struct connection *connection);
    /* The bytes are aligned to 8. False means that they made no sense, and ends the connection. */
    bool (*frame)(struct connection *connection, uint32_t type, const void *bytes, size_t size);
    void (*drained)(struct connection *connection);
    void (*ended)(struct connection *connection, enum ending ending, const char *why);
};

enum connection_state {
    STATE_RESTING, /* a caller, between attempts */
    STATE_CONNECTING,
    STATE_AWAITING_ANSWER,
    STATE_AWAITING_HELLO, /* the called side */
    STATE_AWAITING_PROOF,
    STATE_PARKED,
    STATE_SECURING, /* both sides */
    STATE_OPEN,
    STATE_CLOSED,
};

struct frame_buffer {
    char *bytes;
    size_t start, end, capacity;
};

struct dial {
    struct endpoint target;
    enum patience patience;
    int address, pass;
    int errors[ENDPOINT_ADDRESSES]; /* errno of each address in this pass */
    uint64_t failing_since;
};

LIST_HEAD(connections, connection);

struct connection {
    /* For the owner. */
    const struct connection_events *events;
    void *owner;
    int peer;
    char label[128];
    LIST_ENTRY(connection) sibling; /* closing takes it off the list */
    struct hello hello;
    int received_fd; /* came with the welcome; whoever takes it sets this to -1 */
    bool heard;      /* a frame has come */

    enum connection_state state;
    bool calling, over_tcp, closing, out_of_memory, twin_closed;
    struct watcher watcher;
    struct timer work, timer;
    struct credentials credentials;
    struct tls *tls;
    struct connection *twin; /* the other end, if it is in this process: then there is no socket */
    struct frame_buffer in, out;
    uint64_t unanswered_since, give_up_at;

    struct dial dial;
    bool challenged;
    uint8_t challenge[DIGEST_BYTES];
    union {
        struct hello hello;
        struct hello_reply answer;
        uint8_t proof[DIGEST_BYTES];
    } greeting;
    size_t greeting_bytes;
};

/* Starts to call the listener `hello.ticket`. Frames may be sent at once. NULL, with an error, if memory has run out. */
struct connection *connect_to(const struct endpoint *target, bool over_tcp, enum patience patience,
                                   struct hello hello, const struct credentials *credentials);
void connection_adopt(struct connection *connection, const struct connection_events *events, void *owner, int peer,
                      struct connections *list);
/* Queues a frame made of two parts. Types count from 1. */
void connection_send(struct connection *connection, uint32_t type, const void *head, size_t head_size, const void *body,
                     size_t body_size);
/* A frame that finds no memory ends its connection, and both ends learn why. If all of a list must get a frame or none,
 * this comes first. */
bool connections_make_room(struct connections *list, size_t size);
bool connection_is_drained(const struct connection *connection);
/* Never waits. What was sent is still delivered. */
void connection_close(struct connection *connection);
void connections_close(struct connections *list);

/* Between the files of this directory. */
struct connection *connection_create(void);
__attribute__((format(printf, 3, 4))) void connection_end(struct connection *connection, enum ending ending,
                                                          const char *format, ...);
bool connection_want(struct connection *connection, unsigned events);
void connection_take_socket(struct connection *connection, int fd);
/* Reads towards a greeting of this size. 1 if it is whole, 0 if not yet, -1 if the stream has ended. */
int connection_read_greeting(struct connection *connection, size_t size);
bool connection_is_own_user(const struct connection *connection);
ncclResult_t connection_prove(const struct connection *connection, bool as_caller, uint8_t proof[DIGEST_BYTES]);
bool connection_proof_holds(const struct connection *connection, const uint8_t proof[DIGEST_BYTES]);
/* The handshake is done. */
void connection_begin(struct connection *connection);
void connection_start_pulse(struct connection *connection);
void dial_advance(struct connection *connection);
void dial_time_out(struct connection *connection);
void listener_advance(struct connection *connection);
