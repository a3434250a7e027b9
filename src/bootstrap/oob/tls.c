#include "bootstrap/oob/tls.h"
#include "bootstrap/oob/event_loop.h"
#include <dlfcn.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdatomic.h>
#include <sys/socket.h>

/* clang-format off */
#define CRYPTO_FUNCTIONS(X) \
    X(CRYPTO_memcmp) X(EVP_MAC_CTX_new) X(EVP_MAC_fetch) X(EVP_MAC_final) X(EVP_MAC_init) \
    X(EVP_MAC_update) X(OPENSSL_init_crypto) X(OSSL_LIB_CTX_new)
#define SSL_FUNCTIONS(X) \
    X(BIO_clear_flags) X(BIO_get_data) X(BIO_meth_new) X(BIO_meth_set_ctrl) X(BIO_meth_set_read) X(BIO_meth_set_write) \
    X(BIO_new) X(BIO_set_data) X(BIO_set_flags) X(BIO_set_init) X(ERR_clear_error) X(SSL_CTX_ctrl) X(SSL_CTX_new) \
    X(SSL_CTX_set_ciphersuites) X(SSL_CTX_set_num_tickets) X(SSL_CTX_set_psk_client_callback) \
    X(SSL_CTX_set_psk_server_callback) X(SSL_set_verify) X(SSL_do_handshake) X(SSL_free) \
    X(SSL_get_rbio) X(SSL_new) X(SSL_pending) X(SSL_read) X(SSL_set_accept_state) X(SSL_set_bio) \
    X(SSL_set_connect_state) X(SSL_write) X(TLS_method)
/* clang-format on */

#define DECLARE(name) __typeof__(&(name)) name; /* NOLINT(bugprone-macro-parentheses) */
#define LOOK_UP(name) found = found && (openssl.name = dlsym(library, #name));

static struct {
    CRYPTO_FUNCTIONS(DECLARE)
    SSL_FUNCTIONS(DECLARE)
} openssl;

struct tls {
    struct tls *next_abandoned;
    SSL *session;
    int fd;
    int error; /* errno of the last call on the socket */
    struct tls_key key;
};

static EVP_MAC_CTX *hmac;
static SSL_CTX *context;
static BIO_METHOD *socket_method;
static struct tls_key current_key;
static _Atomic bool openssl_has_ended;

/* OpenSSL's exit handler frees its global state while ranks are still saying goodbye. So we ask for no handler. If it
 * has one already, the HMAC survives it by being set up and used once now, in a library context of its own. */
ncclResult_t digest_load(void)
{
    if (hmac)
        return ncclSuccess;
    void *library = dlopen("libcrypto.so.3", RTLD_NOW);
    bool found = library;
    CRYPTO_FUNCTIONS(LOOK_UP)
    if (!found)
        return fail(ncclSystemError, "ranks on different hosts need OpenSSL 3 to know each other: %s", dlerror());
    const OSSL_PARAM sha256[] = {OSSL_PARAM_utf8_string("digest", "SHA256", 6), OSSL_PARAM_END};
    OSSL_LIB_CTX *own = openssl.OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL) ? openssl.OSSL_LIB_CTX_new() : NULL;
    EVP_MAC *method = own ? openssl.EVP_MAC_fetch(own, "HMAC", NULL) : NULL;
    EVP_MAC_CTX *made = method ? openssl.EVP_MAC_CTX_new(method) : NULL;
    if (!made || !openssl.EVP_MAC_init(made, (const uint8_t *)"", 0, sha256))
        return fail(ncclSystemError, "OpenSSL cannot set up HMAC-SHA256");
    hmac = made;
    return ncclSuccess;
}

ncclResult_t digest_keyed(const void *key, size_t key_size, const void *data, size_t size, uint8_t out[DIGEST_BYTES])
{
    TRY(digest_load());
    if (!openssl.EVP_MAC_init(hmac, key, key_size, NULL) || !openssl.EVP_MAC_update(hmac, data, size) ||
        !openssl.EVP_MAC_final(hmac, out, &(size_t){0}, DIGEST_BYTES))
        return fail(ncclSystemError, "OpenSSL cannot compute an HMAC");
    return ncclSuccess;
}

bool digests_are_equal(const uint8_t first[DIGEST_BYTES], const uint8_t second[DIGEST_BYTES])
{
    return openssl.CRYPTO_memcmp(first, second, DIGEST_BYTES) == 0;
}

/* OpenSSL's own socket BIO would raise SIGPIPE in the application. */
static int note_outcome(BIO *bio, ssize_t moved, int direction)
{
    struct tls *tls = openssl.BIO_get_data(bio);
    tls->error = moved < 0 ? errno : moved == 0 ? ECONNRESET : 0;
    openssl.BIO_clear_flags(bio, BIO_FLAGS_RWS | BIO_FLAGS_SHOULD_RETRY);
    if (tls->error == EAGAIN)
        openssl.BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
    return moved;
}

static int socket_write(BIO *bio, const char *bytes, int size)
{
    const struct tls *tls = openssl.BIO_get_data(bio);
    return note_outcome(bio, send(tls->fd, bytes, size, MSG_NOSIGNAL), BIO_FLAGS_WRITE);
}

static int socket_read(BIO *bio, char *bytes, int size)
{
    const struct tls *tls = openssl.BIO_get_data(bio);
    return note_outcome(bio, recv(tls->fd, bytes, size, 0), BIO_FLAGS_READ);
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio, (void)number, (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned server_key(SSL *session, const char *identity, unsigned char *key, unsigned room)
{
    (void)identity;
    const struct tls *tls = openssl.BIO_get_data(openssl.SSL_get_rbio(session));
    if (room < DIGEST_BYTES)
        return 0;
    memcpy(key, tls->key.bytes, DIGEST_BYTES);
    return DIGEST_BYTES;
}

static unsigned client_key(SSL *session, const char *hint, char *identity, unsigned identity_room, unsigned char *key,
                           unsigned room)
{
    snprintf(identity, identity_room, "tutti");
    return server_key(session, hint, key, room);
}

/* This runs before OpenSSL's own exit handler, which was registered earlier. */
static void finish_at_exit(void)
{
    loop_exit();
    LOOP_GUARD();
    openssl_has_ended = true;
}

static ncclResult_t load_ssl(void)
{
    if (context)
        return ncclSuccess;
    void *library = dlopen("libssl.so.3", RTLD_NOW);
    bool found = library;
    SSL_FUNCTIONS(LOOK_UP)
    if (!found)
        return fail(ncclSystemError, "encryption needs OpenSSL 3: %s", dlerror());
    socket_method = openssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "tutti");
    SSL_CTX *made = socket_method ? openssl.SSL_CTX_new(openssl.TLS_method()) : NULL;
    if (!made || !openssl.SSL_CTX_ctrl(made, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) ||
        !openssl.SSL_CTX_set_ciphersuites(made, "TLS_AES_128_GCM_SHA256"))
        return fail(ncclSystemError, "OpenSSL cannot set up TLS 1.3");
    openssl.BIO_meth_set_write(socket_method, socket_write);
    openssl.BIO_meth_set_read(socket_method, socket_read);
    openssl.BIO_meth_set_ctrl(socket_method, socket_control);
    openssl.SSL_CTX_ctrl(made, SSL_CTRL_MODE, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER,
                         NULL);
    openssl.SSL_CTX_set_num_tickets(made, 0);
    openssl.SSL_CTX_set_psk_client_callback(made, client_key);
    openssl.SSL_CTX_set_psk_server_callback(made, server_key);
    context = made;
    atexit(finish_at_exit);
    return ncclSuccess;
}

ncclResult_t tls_set_key(const char *psk)
{
    if (psk && strlen(psk) < TLS_KEY_MIN_BYTES)
        return fail(ncclInvalidArgument, "the pre-shared key has %zu bytes; it needs at least %d", strlen(psk),
                    TLS_KEY_MIN_BYTES);
    static const char purpose[] = "tutti tls";
    struct tls_key key = {.present = psk};
    LOOP_GUARD();
    ncclResult_t result = psk ? load_ssl() : ncclSuccess;
    if (psk && result == ncclSuccess)
        result = digest_keyed(psk, strlen(psk), purpose, sizeof purpose, key.bytes);
    uint8_t digest[DIGEST_BYTES] = {0};
    if (psk && result == ncclSuccess)
        result = digest_keyed(key.bytes, sizeof key.bytes, purpose, sizeof purpose, digest);
    memcpy(&key.fingerprint, digest, sizeof key.fingerprint);
    if (result == ncclSuccess)
        current_key = key;
    return result;
}

struct tls_key tls_current_key(void)
{
    return current_key;
}

ncclResult_t tls_open(int fd, bool server, const struct tls_key *key, struct tls **tls)
{
    if (openssl_has_ended)
        return fail(ncclSystemError, "the process is exiting");
    struct tls *made = calloc(1, sizeof *made);
    BIO *bio = made && (made->session = openssl.SSL_new(context)) ? openssl.BIO_new(socket_method) : NULL;
    if (!bio) {
        tls_close(made);
        return fail(ncclSystemError, "out of host memory for a TLS session");
    }
    made->fd = fd;
    made->key = *key;
    openssl.BIO_set_data(bio, made);
    openssl.BIO_set_init(bio, 1);
    openssl.SSL_set_bio(made->session, bio, bio);
    /* No certificate is trusted, so a server that offers one in place of the key is refused. */
    if (!server)
        openssl.SSL_set_verify(made->session, SSL_VERIFY_PEER, NULL);
    (server ? openssl.SSL_set_accept_state : openssl.SSL_set_connect_state)(made->session);
    *tls = made;
    return ncclSuccess;
}

void tls_close(struct tls *tls)
{
    /* A session that can no longer be freed stays reachable, so that a leak checker does not fail the process. */
    static struct tls *_Atomic abandoned;
    if (tls && openssl_has_ended) {
        tls->next_abandoned = atomic_exchange(&abandoned, tls);
        return;
    }
    if (tls)
        openssl.SSL_free(tls->session);
    free(tls);
}

/* The socket's error explains one failure only. Kept, it would make a broken session look merely stalled. */
static int outcome(struct tls *tls, int result)
{
    int error = tls->error;
    tls->error = 0;
    if (result > 0)
        return result;
    errno = openssl_has_ended ? ECONNRESET : error ? error : EPROTO;
    /* The application may use OpenSSL on this thread too. */
    if (errno != EAGAIN && !openssl_has_ended)
        openssl.ERR_clear_error();
    return -1;
}

int tls_handshake(struct tls *tls)
{
    return outcome(tls, openssl_has_ended ? -1 : openssl.SSL_do_handshake(tls->session)) < 0 ? -1 : 0;
}

ssize_t tls_read(struct tls *tls, void *bytes, size_t size)
{
    return outcome(tls, openssl_has_ended ? -1 : openssl.SSL_read(tls->session, bytes, MIN(size, GIB)));
}

ssize_t tls_write(struct tls *tls, const void *bytes, size_t size)
{
    return outcome(tls, openssl_has_ended ? -1 : openssl.SSL_write(tls->session, bytes, MIN(size, GIB)));
}

bool tls_has_input(const struct tls *tls)
{
    return openssl.SSL_pending(tls->session) > 0;
}
