/* Blocking sockets, for the launchers' protocols. */
#include "base/settings.h"
#include "launch/launch.h"
#include <errno.h>
#include <limits.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <unistd.h>

uint64_t join_deadline(void)
{
    struct settings settings;
    settings_load(&settings); /* a bad value leaves its default, and is reported at init */
    return now_ns() + (settings.timeout ? settings.timeout : 300 * SECOND);
}

static int connect_once(const struct addrinfo *address)
{
    const struct timeval patience = {.tv_sec = 5}, forever = {0};
    int stream = socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (stream < 0)
        return -1;
    setsockopt(stream, SOL_SOCKET, SO_SNDTIMEO, &patience, sizeof patience);
    if (connect(stream, address->ai_addr, address->ai_addrlen)) {
        close(stream);
        return -1;
    }
    setsockopt(stream, SOL_SOCKET, SO_SNDTIMEO, &forever, sizeof forever);
    setsockopt(stream, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    return stream;
}

ncclResult_t socket_connect(const char *host, const char *port, const char *peer, int *stream)
{
    struct addrinfo *addresses;
    int error = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (error)
        return fail(ncclInvalidUsage, "cannot look up %s at \"%s\", port \"%s\": %s", peer, host, port,
                    gai_strerror(error));
    *stream = -1;
    for (uint64_t deadline = join_deadline();; usleep(50000)) {
        for (const struct addrinfo *address = addresses; address && *stream < 0; address = address->ai_next)
            *stream = connect_once(address);
        if (*stream >= 0 || now_ns() > deadline)
            break;
    }
    ncclResult_t result = *stream < 0 ? fail_errno("cannot reach %s at %s, port %s", peer, host, port) : ncclSuccess;
    freeaddrinfo(addresses);
    return result;
}

ncclResult_t socket_send(int stream, const void *data, size_t bytes, const char *peer)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t sent = send(stream, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            return fail_errno("lost the connection to %s", peer);
        done += MAX(sent, 0);
    }
    return ncclSuccess;
}

bool socket_is_readable(int stream, uint64_t deadline)
{
    for (uint64_t now; (now = now_ns()) < deadline;)
        if (poll(&(struct pollfd){stream, POLLIN}, 1, (int)MIN((deadline - now) / MILLISECOND + 1, INT_MAX)) > 0)
            return true;
    return false;
}

ncclResult_t socket_receive(int stream, void *data, size_t bytes, const char *peer)
{
    for (size_t done = 0; done < bytes;) {
        if (launch.deadline && !socket_is_readable(stream, launch.deadline))
            return fail(ncclTimeout, "timed out waiting for the other ranks to join, at %s", peer);
        ssize_t received = recv(stream, (char *)data + done, bytes - done, 0);
        if (received == 0)
            return fail(ncclRemoteError, "lost the connection to %s: it has gone", peer);
        if (received < 0 && errno != EINTR)
            return fail_errno("lost the connection to %s", peer);
        done += MAX(received, 0);
    }
    return ncclSuccess;
}
