#include "link/stream.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

/* Pieces this small in all go through one flat buffer: the kernel takes that faster than a vector, and TLS makes one
 * record of it. A small receive also reads ahead, so that a header and its payload cost one system call. */
enum { FLAT_BYTES = 4096 };

struct stream {
    struct link link;
    int fd;
    struct tls *tls;
    size_t ahead_start, ahead_end;
    char ahead[FLAT_BYTES];
};

static size_t total_bytes(const struct iovec *pieces, int npieces)
{
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        total += pieces[i].iov_len;
    return total;
}

static ncclResult_t broken(ssize_t result)
{
    if (result == 0)
        return fail(ncclRemoteError, "the peer closed the connection");
    return errno == EAGAIN || errno == EINTR ? ncclSuccess : fail(ncclRemoteError, "the connection broke: %m");
}

/* TLS moves one record of one piece at a time. */
static ssize_t move_records(struct tls *tls, bool sending, const struct iovec *pieces, int npieces)
{
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        for (size_t done = 0; done < pieces[i].iov_len;) {
            char *bytes = (char *)pieces[i].iov_base + done;
            size_t size = pieces[i].iov_len - done;
            ssize_t moved = sending ? tls_write(tls, bytes, size) : tls_read(tls, bytes, size);
            if (moved < 0)
                return total ? (ssize_t)total : moved;
            done += moved;
            total += moved;
        }
    return total;
}

static ncclResult_t stream_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct stream *stream = (struct stream *)link;
    size_t total = total_bytes(pieces, npieces);
    *moved = 0;
    if (total == 0)
        return ncclSuccess;
    char flat[FLAT_BYTES];
    struct iovec whole = {flat, 0};
    if (npieces > 1 && total <= sizeof flat) {
        for (int i = 0; i < npieces; whole.iov_len += pieces[i++].iov_len)
            if (pieces[i].iov_len)
                memcpy(flat + whole.iov_len, pieces[i].iov_base, pieces[i].iov_len);
        pieces = &whole;
        npieces = 1;
    }
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces};
    ssize_t sent = stream->tls    ? move_records(stream->tls, true, pieces, npieces)
                   : npieces == 1 ? send(stream->fd, pieces->iov_base, total, MSG_NOSIGNAL)
                                  : sendmsg(stream->fd, &message, MSG_NOSIGNAL);
    if (sent < 0)
        return broken(sent);
    *moved = sent;
    return ncclSuccess;
}

static size_t take_ahead(struct stream *stream, const struct iovec *pieces, int npieces)
{
    size_t start = stream->ahead_start;
    for (int i = 0; i < npieces; i++) {
        size_t size = MIN(pieces[i].iov_len, stream->ahead_end - stream->ahead_start);
        if (size)
            memcpy(pieces[i].iov_base, stream->ahead + stream->ahead_start, size);
        stream->ahead_start += size;
    }
    return stream->ahead_start - start;
}

static ncclResult_t stream_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct stream *stream = (struct stream *)link;
    size_t total = total_bytes(pieces, npieces);
    *moved = take_ahead(stream, pieces, npieces);
    if (*moved || total == 0)
        return ncclSuccess;
    bool flat = !stream->tls && total <= sizeof stream->ahead;
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces};
    ssize_t got = stream->tls ? move_records(stream->tls, false, pieces, npieces)
                  : flat      ? recv(stream->fd, stream->ahead, sizeof stream->ahead, 0)
                              : recvmsg(stream->fd, &message, 0);
    if (got <= 0)
        return broken(got);
    if (flat) {
        stream->ahead_start = 0;
        stream->ahead_end = got;
    }
    *moved = flat ? take_ahead(stream, pieces, npieces) : (size_t)got;
    return ncclSuccess;
}

static bool stream_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct stream *stream = (struct stream *)link;
    *event = (struct pollfd){.fd = stream->fd, .events = sending ? POLLOUT : POLLIN};
    return sending || (stream->ahead_start == stream->ahead_end && !(stream->tls && tls_has_input(stream->tls)));
}

static void stream_close(struct link *link)
{
    free(link);
}

/* Within one machine there is no congestion to control, and a scheme that paces its packets only costs time. */
static void stop_pacing_if_local(int fd)
{
    union socket_address own = {0}, peer = {0};
    if (getsockname(fd, &own.any, &(socklen_t){sizeof own}) != 0 ||
        getpeername(fd, &peer.any, &(socklen_t){sizeof peer}) != 0)
        return;
    own.v4.sin_port = peer.v4.sin_port;
    if (memcmp(&own.v6, &peer.v6, sizeof own.v6) == 0)
        setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
}

ncclResult_t stream_link_open(struct connection *connection, struct link **link)
{
    static const struct link_methods methods[] = {
        {"Unix", stream_send, stream_recv, stream_arm, stream_close},
        {"TCP", stream_send, stream_recv, stream_arm, stream_close},
        {"TLS", stream_send, stream_recv, stream_arm, stream_close},
    };
    struct stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return fail_errno("cannot allocate a link");
    stream->link.methods = &methods[connection->over_tcp + (connection->tls != NULL)];
    if (connection->over_tcp)
        stop_pacing_if_local(connection->source.fd);
    stream->fd = connection->source.fd;
    stream->tls = connection->tls;
    *link = &stream->link;
    return ncclSuccess;
}
