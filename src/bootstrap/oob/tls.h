/* What the library takes from OpenSSL, which it opens when a peer on another host first needs it. */
#pragma once

#include "base/error.h"
#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

enum { DIGEST_BYTES = 32, TLS_KEY_MIN_BYTES = 32 };

/* Encrypts the TCP connections of communicators made from now on with a pre-shared key, or with NULL stops doing so.
 * It takes the event loop's lock itself. */
ncclResult_t tls_set_key(const char *psk);

struct tls_key {
    bool present;
    uint8_t bytes[DIGEST_BYTES];
    uint32_t fingerprint; /* no secret */
};

/* These five need the event loop's lock. */
ncclResult_t digest_load(void);
struct tls_key tls_current_key(void);
/* HMAC-SHA256. */
ncclResult_t digest_keyed(const void *key, size_t key_size, const void *data, size_t size, uint8_t out[DIGEST_BYTES]);
/* In constant time. One of the two must be from digest_keyed. */
bool digests_are_equal(const uint8_t first[DIGEST_BYTES], const uint8_t second[DIGEST_BYTES]);
struct tls;
ncclResult_t tls_open(int fd, bool server, const struct tls_key *key, struct tls **tls);

void tls_close(struct tls *tls);
/* These behave like system calls on a non-blocking socket. After EAGAIN, a write must offer the same bytes again. */
int tls_handshake(struct tls *tls);
ssize_t tls_read(struct tls *tls, void *bytes, size_t size);
ssize_t tls_write(struct tls *tls, const void *bytes, size_t size);
/* Whether a read would give bytes that the socket no longer holds. */
bool tls_has_input(const struct tls *tls);
