/* How a connection begins. Over a Unix socket the kernel vouches for the user: hello, then the answer. Over TCP each
 * side proves that it knows the secret: hello, a challenge, the caller's proof, then the answer with the other proof.
 * The first six bytes of a hello and of an answer mean the same in every version. */
#pragma once

#include "bootstrap/oob/tls.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "structures go on the wire as they lie in memory");

enum { PROTOCOL_VERSION = 2, HELLO_MAGIC = 0x3f747554, REPLY_MAGIC = 0x21747554, SECRET_BYTES = 24 };

struct credentials {
    uint8_t secret[SECRET_BYTES];
    struct tls_key key;
    uint64_t silence; /* how long a host may fail to answer; 0 is for ever */
};

struct hello {
    uint32_t magic;
    uint16_t version;
    uint8_t encrypted;
    uint8_t raw;     /* a stream of bytes follows, not frames */
    uint64_t ticket; /* names the listener */
    uint32_t purpose;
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
    REPLY_NO_MEMORY, /* these two may come before the hello has been read */
    REPLY_NO_DESCRIPTORS,
    REPLY_LATER, /* never sent */
};

struct hello_reply {
    uint32_t magic;
    uint16_t version;
    uint16_t status;
    uint8_t bytes[DIGEST_BYTES]; /* the challenge, or the proof */
};
