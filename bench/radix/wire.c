/* Takes the place of libc's socket calls in this program, and so in the library that it loads. */
#include "traffic.h"
#include <errno.h>
#include <stdbool.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

static _Thread_local bool counting, received;
static _Thread_local struct wire_traffic counted;

void wire_start_counting(void)
{
    counted = (struct wire_traffic){0};
    counting = received = true;
}

struct wire_traffic wire_stop_counting(void)
{
    counting = false;
    return counted;
}

/* Sends all of it, so that one call is one message. A round is a burst of them with no receive in between. */
static ssize_t send_counted(int fd, const struct iovec *pieces, size_t npieces, int flags)
{
    size_t before = counted.bytes;
    for (const struct iovec *piece = pieces; piece < pieces + npieces; piece++) {
        for (size_t done = 0; done < piece->iov_len;) {
            long sent = syscall(SYS_sendto, fd, (char *)piece->iov_base + done, piece->iov_len - done, flags, NULL, 0);
            if (sent < 0 && errno != EAGAIN && errno != EINTR)
                return -1;
            done += sent > 0 ? sent : 0;
        }
        counted.bytes += piece->iov_len;
    }
    counted.messages++;
    counted.rounds += received;
    received = false;
    return (ssize_t)(counted.bytes - before);
}

EXPORTED ssize_t send(int fd, const void *bytes, size_t size, int flags)
{
    if (counting)
        return send_counted(fd, &(struct iovec){(void *)bytes, size}, 1, flags);
    return syscall(SYS_sendto, fd, bytes, size, flags, NULL, 0);
}

EXPORTED ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    if (counting)
        return send_counted(fd, message->msg_iov, message->msg_iovlen, flags);
    return syscall(SYS_sendmsg, fd, message, flags);
}

/* Short reads keep the library from reading ahead into a later round, which would hide where that round begins. */
EXPORTED ssize_t recv(int fd, void *bytes, size_t size, int flags)
{
    long got = syscall(SYS_recvfrom, fd, bytes, counting && size > 8 ? 8 : size, flags, NULL, NULL);
    received |= got > 0;
    return got;
}

EXPORTED ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    long got = syscall(SYS_recvmsg, fd, message, flags);
    received |= got > 0;
    return got;
}
