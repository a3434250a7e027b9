/* The steps of the handshake that both sides take. */
#include "bootstrap/oob/connection.h"
#include <errno.h>
#include <string.h>
#include <unistd.h>

/* It reads no further, since what follows a greeting is not the handshake's. */
int connection_read_greeting(struct connection *connection, size_t size)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof(int))];
    struct iovec room = {(char *)&connection->greeting + connection->greeting_bytes, size - connection->greeting_bytes};
    struct msghdr message = {.msg_iov = &room, .msg_iovlen = 1};
    if (connection->calling && !connection->over_tcp && connection->received_fd < 0) {
        message.msg_control = control;
        message.msg_controllen = CMSG_LEN(sizeof(int));
    }
    ssize_t got = recvmsg(connection->watcher.fd, &message, MSG_CMSG_CLOEXEC);
    if (got <= 0)
        return got < 0 && errno == EAGAIN ? 0 : -1;
    struct cmsghdr *rights = CMSG_FIRSTHDR(&message);
    if (rights && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof(int)))
        memcpy(&connection->received_fd, CMSG_DATA(rights), sizeof(int));
    connection->greeting_bytes = (connection->greeting_bytes + got) % size;
    return connection->greeting_bytes == 0;
}

bool connection_is_own_user(const struct connection *connection)
{
    struct ucred peer;
    return getsockopt(connection->watcher.fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           peer.uid == geteuid();
}

/* A proof covers both sides' random bytes, so it cannot be replayed, and names its side, so it cannot be reflected. */
ncclResult_t connection_prove(const struct connection *connection, bool as_caller, uint8_t proof[DIGEST_BYTES])
{
    struct {
        uint64_t side;
        struct hello hello;
        uint8_t challenge[DIGEST_BYTES];
    } statement = {as_caller, connection->hello};
    memcpy(statement.challenge, connection->challenge, DIGEST_BYTES);
    return digest_keyed(connection->credentials.secret, SECRET_BYTES, &statement, sizeof statement, proof);
}

/* It takes the same time wherever the first wrong byte is. */
bool connection_proof_holds(const struct connection *connection, const uint8_t proof[DIGEST_BYTES])
{
    uint8_t expected[DIGEST_BYTES];
    if (connection_prove(connection, !connection->calling, expected) != ncclSuccess)
        return false;
    volatile uint8_t difference = 0;
    for (int i = 0; i < DIGEST_BYTES; i++)
        difference |= expected[i] ^ proof[i];
    return difference == 0;
}
