/* Bytes from a socket, into a live root or team of this process. The first byte chooses how far the caller gets
 * before the rest is its own: nowhere, or through the handshake for one purpose or another. */
#include "bootstrap/control.h"
#include "net/fuzz.h"
#include <unistd.h>

static void send_and_drain(uint64_t name, const struct hello *hello, const uint8_t *data, size_t size)
{
    union socket_address address;
    socklen_t length = name_to_socket(name, &address);
    int fd = socket(AF_UNIX, SOCK_STREAM, 0);
    ENSURE(fd >= 0 && connect(fd, &address.any, length) == 0);
    if (hello)
        send(fd, hello, sizeof *hello, MSG_NOSIGNAL);
    send(fd, data, size, MSG_NOSIGNAL);
    shutdown(fd, SHUT_WR);
    char answer[4096];
    while (read(fd, answer, sizeof answer) > 0)
        ;
    close(fd);
}

static ncclUniqueId id;

static void *join_second(void *team)
{
    ENSURE(team_join(team, &id) == ncclSuccess);
    return NULL;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    if (size == 0)
        return 0;
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    struct team *teams[2];
    ENSURE(team_make_id(&id) == ncclSuccess);
    for (int rank = 0; rank < 2; rank++) {
        ENSURE(team_create(&teams[rank]) == ncclSuccess);
        teams[rank]->rank = rank;
        teams[rank]->nranks = 2;
    }
    pthread_t second;
    ENSURE(pthread_create(&second, NULL, join_second, teams[1]) == 0 && team_join(teams[0], &id) == ncclSuccess);
    pthread_join(second, NULL);

    const struct peer_info *own = &teams[0]->control->own;
    struct hello hello = {HELLO_MAGIC, PROTOCOL_VERSION, .ticket = own->ticket, .purpose = data[0] % 5, .rank = 1};
    hello.is_trunk = data[0] >> 7;
    if (hello.purpose == PURPOSE_RENDEZVOUS) {
        /* Opening it again replaces a root that has failed. */
        struct id derived = {.kind = ID_DERIVED, .ticket = hello.ticket = 2};
        loop_lock();
        ENSURE(root_open(&derived, &teams[0]->settings, NULL) == ncclSuccess);
        loop_unlock();
    }
    send_and_drain(own->endpoint.name, hello.purpose < PURPOSE_LINK ? &hello : NULL, data + 1, size - 1);
    team_destroy(teams[0]);
    team_destroy(teams[1]);
    return 0;
}
