#include "bootstrap/oob/handshake.h"
#include "base/util.h"
#include "topo/identity.h"
#include <sys/socket.h>

bool socket_is_own_user(int fd)
{
    struct ucred peer;
    return getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 && peer.uid == geteuid();
}

/* Reads towards a message of this size and no further, since what follows is not the handshake's. 0 if it is whole,
 * EAGAIN if not yet, and ECONNRESET if the stream has ended. */
static int read_message(struct handshake *handshake, int fd, size_t size, int *received_fd)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec room = {(char *)&handshake->in + handshake->in_bytes, size - handshake->in_bytes};
    struct msghdr message = {.msg_iov = &room, .msg_iovlen = 1, .msg_control = control};
    message.msg_controllen = received_fd && *received_fd < 0 ? CMSG_LEN(sizeof(int)) : 0;
    ssize_t got = recvmsg(fd, &message, MSG_CMSG_CLOEXEC | MSG_DONTWAIT);
    if (got <= 0)
        return got < 0 && errno == EAGAIN ? EAGAIN : ECONNRESET;
    struct cmsghdr *rights = received_fd ? CMSG_FIRSTHDR(&message) : NULL;
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(received_fd, CMSG_DATA(rights), sizeof(int));
    handshake->in_bytes = (handshake->in_bytes + got) % size;
    return handshake->in_bytes ? EAGAIN : 0;
}

/* A proof covers both sides' random bytes, so it cannot be replayed, and names its side, so it cannot be reflected. */
ncclResult_t handshake_prove(const struct handshake *handshake, bool as_caller, uint8_t proof[DIGEST_BYTES])
{
    struct {
        uint64_t side;
        struct hello hello;
        uint8_t challenge[DIGEST_BYTES];
    } statement = {as_caller, handshake->hello};
    memcpy(statement.challenge, handshake->challenge, DIGEST_BYTES);
    return digest_keyed(handshake->credentials.secret, SECRET_BYTES, &statement, sizeof statement, proof);
}

#define REFUSED(how, ...) \
    (handshake->ending = (how), snprintf(handshake->why, sizeof handshake->why, __VA_ARGS__), HANDSHAKE_REFUSED)

static int send_hello(struct handshake *handshake, int fd)
{
    struct hello *hello = &handshake->hello;
    hello->magic = HELLO_MAGIC;
    hello->version = PROTOCOL_VERSION;
    hello->encrypted = handshake->over_tcp && handshake->credentials.key.present;
    if (random_bytes(hello->nonce, sizeof hello->nonce) != ncclSuccess)
        return REFUSED(ENDED_LOCALLY, "%s", error_text());
    if (!handshake->over_tcp && !socket_is_own_user(fd))
        return REFUSED(ENDED_REJECTED, "it belongs to another user");
    /* A listener that has hung up already may have left its reason. */
    if (send(fd, hello, sizeof *hello, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 && errno != EPIPE && errno != ECONNRESET)
        return errno;
    handshake->hello_passed = true;
    return EAGAIN;
}

int handshake_take_reply(struct handshake *handshake, int fd, const struct hello_reply *reply)
{
    uint8_t proof[DIGEST_BYTES];
    switch (reply->status) {
    case REPLY_WELCOME:
        if (!handshake->over_tcp || (handshake->challenged && handshake_prove(handshake, false, proof) == ncclSuccess &&
                                     digests_are_equal(proof, reply->bytes)))
            return 0;
        return REFUSED(ENDED_REJECTED, "it does not know the job's secret");
    case REPLY_CHALLENGE:
        if (!handshake->over_tcp || handshake->challenged)
            return EPROTO;
        handshake->challenged = true;
        memcpy(handshake->challenge, reply->bytes, DIGEST_BYTES);
        if (handshake_prove(handshake, true, proof) != ncclSuccess)
            return REFUSED(ENDED_LOCALLY, "%s", error_text());
        return send(fd, proof, sizeof proof, MSG_NOSIGNAL | MSG_DONTWAIT) < 0 ? ECONNRESET : EAGAIN;
    case REPLY_NO_LISTENER:
        return NO_LISTENER;
    case REPLY_NOT_WANTED:
        return REFUSED(ENDED_NOT_WANTED, "it declined");
    case REPLY_OTHER_USER:
        return REFUSED(ENDED_REJECTED, "it belongs to another user");
    case REPLY_OTHER_SECRET:
        return REFUSED(ENDED_REJECTED,
                       "it has another secret. Give all ranks one unique id or, with NCCL_COMM_ID, one TUTTI_KEY");
    case REPLY_OTHER_ENCRYPTION:
        return REFUSED(ENDED_REJECTED, "%s. Call ncclSetEncryption alike in every process, first of all",
                       handshake->hello.encrypted ? "it does not use encryption" : "it requires encryption");
    case REPLY_NO_OPENSSL:
        return REFUSED(ENDED_STARVED, "cannot load OpenSSL 3, which ranks on different hosts need");
    case REPLY_NO_MEMORY:
        return REFUSED(ENDED_STARVED, "out of host memory for a connection");
    case REPLY_NO_DESCRIPTORS:
        errno = EMFILE;
        error_set_errno("cannot accept a connection");
        return REFUSED(ENDED_STARVED, "%s", error_text());
    default:
        return EPROTO;
    }
}

int handshake_as_caller(struct handshake *handshake, int fd, int *received_fd)
{
    if (!handshake->hello_passed)
        return send_hello(handshake, fd);
    const struct hello_reply *reply = &handshake->in.reply;
    int error = read_message(handshake, fd, sizeof *reply, received_fd);
    if (error && handshake->in_bytes < offsetof(struct hello_reply, status))
        return error;
    if (reply->magic != REPLY_MAGIC)
        return EPROTO;
    if (reply->version != PROTOCOL_VERSION)
        return REFUSED(ENDED_REJECTED,
                       "it speaks protocol version %d, and this library version %d. Use one release on all ranks",
                       reply->version, PROTOCOL_VERSION);
    return error ?: handshake_take_reply(handshake, fd, reply);
}

bool handshake_reply(const struct handshake *handshake, int fd, enum reply_status status, int passed_fd)
{
    struct hello_reply reply = {REPLY_MAGIC, PROTOCOL_VERSION, status};
    if (status == REPLY_CHALLENGE || status == REPLY_NO_LISTENER)
        memcpy(reply.bytes, handshake->challenge, DIGEST_BYTES);
    if (status == REPLY_WELCOME && handshake->over_tcp && handshake_prove(handshake, false, reply.bytes) != ncclSuccess)
        return false;
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof fd)] = {0};
    struct msghdr message = {.msg_iov = &(struct iovec){&reply, sizeof reply}, .msg_iovlen = 1};
    if (passed_fd >= 0) {
        message.msg_control = control;
        message.msg_controllen = sizeof control;
        struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
        *rights = (struct cmsghdr){.cmsg_len = CMSG_LEN(sizeof fd), .cmsg_level = SOL_SOCKET, .cmsg_type = SCM_RIGHTS};
        memcpy(CMSG_DATA(rights), &passed_fd, sizeof fd);
    }
    return sendmsg(fd, &message, MSG_NOSIGNAL) == sizeof reply;
}

static enum reply_status take_hello(struct handshake *handshake, int fd, const struct credentials *credentials)
{
    if (!credentials)
        return REPLY_NO_LISTENER;
    handshake->hello = handshake->in.hello;
    handshake->hello_passed = true;
    handshake->credentials = *credentials;
    if (handshake->hello.encrypted != (handshake->over_tcp && credentials->key.present))
        return REPLY_OTHER_ENCRYPTION;
    if (!handshake->over_tcp)
        return REPLY_WELCOME;
    handshake->challenged = random_bytes(handshake->challenge, DIGEST_BYTES) == ncclSuccess &&
                            handshake_reply(handshake, fd, REPLY_CHALLENGE, -1);
    return handshake->challenged ? REPLY_LATER : REPLY_HANG_UP;
}

enum reply_status handshake_take_proof(const struct handshake *handshake, const struct credentials *credentials)
{
    uint8_t expected[DIGEST_BYTES];
    /* The ticket may have passed to a listener with another secret since the hello. */
    if (!credentials || memcmp(credentials->secret, handshake->credentials.secret, SECRET_BYTES) != 0)
        return REPLY_NO_LISTENER;
    /* If OpenSSL will not load, only dlopen's text says why. */
    if (handshake_prove(handshake, true, expected) != ncclSuccess)
        return strstr(error_text(), strerror(EMFILE)) ? REPLY_NO_DESCRIPTORS : REPLY_NO_OPENSSL;
    return digests_are_equal(expected, handshake->in.proof) ? REPLY_WELCOME : REPLY_OTHER_SECRET;
}

enum reply_status handshake_as_listener(struct handshake *handshake, int fd,
                                        const struct credentials *(*find)(uint64_t ticket))
{
    const struct hello *hello = &handshake->in.hello;
    bool first = !handshake->hello_passed;
    int error = read_message(handshake, fd, first ? sizeof *hello : DIGEST_BYTES, NULL);
    bool has_version = first && (!error || handshake->in_bytes >= offsetof(struct hello, encrypted));
    if (error == ECONNRESET || (has_version && hello->magic != HELLO_MAGIC))
        return REPLY_HANG_UP;
    if (has_version && hello->version != PROTOCOL_VERSION)
        return REPLY_OTHER_VERSION;
    if (error)
        return REPLY_LATER;
    if (first)
        return take_hello(handshake, fd, find(hello->ticket));
    return handshake->challenged ? handshake_take_proof(handshake, find(handshake->hello.ticket)) : REPLY_HANG_UP;
}
