/* How a connection begins. Over a Unix socket the kernel vouches for the user: hello, then the reply. Over TCP each
 * side proves that it knows the secret: hello, a challenge, the caller's proof, then the reply with the other proof.
 * The first six bytes of a hello and of a reply mean the same in every version. */
#pragma once

#include "bootstrap/oob/tls.h"
#include <errno.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structures go on the wire as they lie in memory");

enum { PROTOCOL_VERSION = 6, HELLO_MAGIC = 0x3f747554, REPLY_MAGIC = 0x21747554, SECRET_BYTES = 24 };

struct credentials {
    uint8_t secret[SECRET_BYTES];
    struct tls_key key;
    uint64_t silence; /* how long a host may fail to answer; 0 is for ever */
};

struct hello {
    uint32_t magic;
    uint16_t version;
    uint8_t encrypted;
    uint8_t raw;       /* a stream of bytes follows, not frames */
    uint64_t ticket;   /* names the listener */
    uint16_t is_trunk; /* see channel.h */
    uint16_t purpose;
    int32_t rank;
    uint64_t argument;
    uint8_t nonce[16];
};

enum reply_status {
    REPLY_WELCOME,
    REPLY_CHALLENGE,
    REPLY_NO_LISTENER,
    REPLY_NOT_WANTED,
    REPLY_OTHER_VERSION,
    REPLY_OTHER_USER,
    REPLY_OTHER_SECRET,
    REPLY_OTHER_ENCRYPTION,
    REPLY_NO_MEMORY, /* this and the next may come before the hello has been read */
    REPLY_NO_DESCRIPTORS,
    REPLY_NO_OPENSSL,
    REPLY_LATER, /* these two are never sent */
    REPLY_HANG_UP,
};

struct hello_reply {
    uint32_t magic;
    uint16_t version;
    uint16_t status;
    uint8_t bytes[DIGEST_BYTES]; /* the challenge, the proof, or for REPLY_NO_LISTENER who says so */
};

enum ending {
    ENDED_CLOSED,      /* it was open, and the other end has closed or died */
    ENDED_RESET,       /* which a firewall can do as well as a death */
    ENDED_ABSENT,      /* the process, or its listener, is not there */
    ENDED_NOT_WANTED,  /* the listener declined */
    ENDED_UNREACHABLE, /* no address led to the host */
    ENDED_SILENT,      /* the host stopped answering */
    ENDED_REJECTED,    /* another version, user, secret or key */
    ENDED_GARBLED,
    ENDED_LOCALLY, /* this process ran out of something */
    ENDED_STARVED, /* the other one did */
};

/* The peer is simply not there, and has not said why. */
static inline bool peer_is_gone(enum ending ending)
{
    return ending == ENDED_ABSENT || ending == ENDED_CLOSED || ending == ENDED_RESET;
}

/* One side of one attempt. The first three fields are given, but for a listener's hello, and the rest start as zeros.
 * No call on it blocks. */
struct handshake {
    struct hello hello;
    struct credentials credentials;
    bool over_tcp;
    bool hello_passed, challenged;
    uint8_t challenge[DIGEST_BYTES];
    union {
        struct hello hello;
        struct hello_reply reply;
        uint8_t proof[DIGEST_BYTES];
    } in;
    size_t in_bytes;
    enum ending ending;
    char why[512];
};

enum { NO_LISTENER = ENOENT, HANDSHAKE_REFUSED = -1 };

/* Takes the caller's side as far as it can go. 0 means done, and EAGAIN that the socket must become readable or, until
 * `hello_passed`, writable. HANDSHAKE_REFUSED comes with `ending` and `why`. Any other errno spoils only this attempt.
 * A descriptor that comes with the welcome goes to *received_fd, unless that is NULL. */
int handshake_as_caller(struct handshake *handshake, int fd, int *received_fd);
/* The listener's side. `find` gives a ticket's credentials, or NULL. REPLY_LATER means that the socket must become
 * readable, and REPLY_WELCOME that the caller has proved itself. The last reply is left to handshake_reply. */
enum reply_status handshake_as_listener(struct handshake *handshake, int fd,
                                        const struct credentials *(*find)(uint64_t ticket));
bool handshake_reply(const struct handshake *handshake, int fd, enum reply_status status, int passed_fd);
/* Single steps, for a handshake that has no socket. */
ncclResult_t handshake_prove(const struct handshake *handshake, bool as_caller, uint8_t proof[DIGEST_BYTES]);
enum reply_status handshake_take_proof(const struct handshake *handshake, const struct credentials *credentials);
int handshake_take_reply(struct handshake *handshake, int fd, const struct hello_reply *reply);
bool socket_is_own_user(int fd);
