/* Blocking sockets, for the launchers' protocols. */
#include "base/settings.h"
#include "common/launcher.h"
#include <errno.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

uint64_t join_deadline(void)
{
    struct settings settings;
    must(settings_load(&settings));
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

int wire_connect(const char *host, const char *port, const char *peer)
{
    struct addrinfo *addresses;
    int error = getaddrinfo(host, port, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &addresses);
    if (error)
        die("cannot look up %s at \"%s\", port \"%s\": %s", peer, host, port, gai_strerror(error));
    for (uint64_t deadline = join_deadline();; usleep(50000)) {
        for (const struct addrinfo *address = addresses; address; address = address->ai_next) {
            int stream = connect_once(address);
            if (stream >= 0) {
                freeaddrinfo(addresses);
                return stream;
            }
        }
        if (now_ns() > deadline)
            die("cannot reach %s at %s, port %s: %m", peer, host, port);
    }
}

void wire_send(int stream, const void *data, size_t bytes, const char *peer)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t sent = send(stream, (const char *)data + done, bytes - done, MSG_NOSIGNAL);
        if (sent < 0 && errno != EINTR)
            die("lost the connection to %s: %m", peer);
        done += MAX(sent, 0);
    }
}

void wire_receive(int stream, void *data, size_t bytes, const char *peer)
{
    for (size_t done = 0; done < bytes;) {
        ssize_t received = recv(stream, (char *)data + done, bytes - done, 0);
        if (received == 0)
            die("lost the connection to %s: it has gone", peer);
        if (received < 0 && errno != EINTR)
            die("lost the connection to %s: %m", peer);
        done += MAX(received, 0);
    }
}
