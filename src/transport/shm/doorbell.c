#include "transport/shm/doorbell.h"
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* An abstract address, so that a killed process leaves no file. */
static socklen_t address_of(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = snprintf(address->sun_path + 1, sizeof address->sun_path - 1, "tutti-bell-%016" PRIx64, name);
    return offsetof(struct sockaddr_un, sun_path) + 1 + length;
}

static int open_socket(uint64_t name)
{
    struct sockaddr_un address;
    socklen_t length = address_of(name, &address);
    int fd = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fd < 0 || bind(fd, (struct sockaddr *)&address, length) == 0)
        return fd;
    close(fd);
    return -1;
}

ncclResult_t doorbell_open(struct doorbell *doorbell)
{
    uint64_t name;
    if (getrandom(&name, sizeof name, 0) != sizeof name)
        return fail_errno("cannot draw random bytes");
    int fd = open_socket(name | 1);
    if (fd < 0)
        return fail_errno("cannot open a Unix socket");
    *doorbell = (struct doorbell){.fd = fd, .name = name | 1};
    return ncclSuccess;
}

void doorbell_close(struct doorbell *doorbell)
{
    if (doorbell->name && doorbell->fd >= 0)
        close(doorbell->fd);
    doorbell->name = 0;
}

void doorbell_suspend(struct doorbell *doorbell)
{
    if (doorbell->is_brief && doorbell->fd >= 0) {
        close(doorbell->fd);
        doorbell->fd = -1;
    }
}

void doorbell_resume(struct doorbell *doorbell)
{
    if (doorbell->fd < 0)
        doorbell->fd = open_socket(doorbell->name);
}

static void ring(const struct doorbell *from, uint64_t name)
{
    struct sockaddr_un address;
    socklen_t length = address_of(name, &address);
    /* A full queue has been rung already, and a missing doorbell has nobody to wake. */
    if (!from->is_brief &&
        (sendto(from->fd, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&address, length) >= 0 || errno != EAGAIN))
        return;
    /* But rings also count against their sender's buffer until they are heard, and it holds only a few hundred. */
    int fresh = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (fresh >= 0) {
        sendto(fresh, "", 1, MSG_NOSIGNAL, (struct sockaddr *)&address, length);
        close(fresh);
    }
}

void doorbell_ring(const struct doorbell *from, uint64_t name)
{
    ring(from, name);
    if (name == from->name && from->echo)
        ring(from, from->echo);
}

void doorbell_silence(const struct doorbell *doorbell)
{
    char ring;
    while (recv(doorbell->fd, &ring, 1, 0) >= 0)
        ;
}
