#include "transport/net/tcp.h"
#include "transport/pieces.h"
#include <errno.h>
#include <netinet/tcp.h>
#include <stdlib.h>
#include <string.h>

/* Pieces this small in all go through one flat buffer, which the kernel takes faster than a vector. A small receive
 * also reads ahead, so that a header and its payload cost one system call. */
enum { FLAT_BYTES = 4096, RECORD_BYTES = 16384 };

struct stream {
    struct link link;
    int fd;
    struct tls *tls;
    size_t ahead_start, ahead_end;
    char ahead[FLAT_BYTES];
};

static ncclResult_t broken(ssize_t result)
{
    if (result == 0)
        return fail(ncclRemoteError, "the peer closed the connection");
    return errno == EAGAIN || errno == EINTR ? ncclSuccess : fail(ncclRemoteError, "the connection broke: %m");
}

/* A record that has stalled must be offered again whole, however the caller has cut it into pieces since. */
static ssize_t write_records(struct tls *tls, const struct iovec *pieces, int npieces)
{
    char record[RECORD_BYTES];
    size_t total = 0;
    for (size_t size; (size = pieces_copy(record, sizeof record, pieces, npieces, total, true));) {
        ssize_t moved = tls_write(tls, record, size);
        if (moved < 0)
            return total ? (ssize_t)total : moved;
        total += moved;
    }
    return total;
}

static ssize_t read_records(struct tls *tls, const struct iovec *pieces, int npieces)
{
    size_t total = 0;
    for (int i = 0; i < npieces; i++)
        for (size_t done = 0; done < pieces[i].iov_len;) {
            ssize_t moved = tls_read(tls, (char *)pieces[i].iov_base + done, pieces[i].iov_len - done);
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
    size_t total = pieces_bytes(pieces, npieces);
    *moved = 0;
    if (total == 0)
        return ncclSuccess;
    char flat[FLAT_BYTES];
    ssize_t sent;
    if (stream->tls)
        sent = write_records(stream->tls, pieces, npieces);
    else if (total <= sizeof flat)
        sent = send(stream->fd, flat, pieces_copy(flat, total, pieces, npieces, 0, true), MSG_NOSIGNAL);
    else
        sent = sendmsg(stream->fd, &(struct msghdr){.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces},
                       MSG_NOSIGNAL);
    if (sent < 0)
        return broken(sent);
    *moved = sent;
    return ncclSuccess;
}

static size_t take_ahead(struct stream *stream, const struct iovec *pieces, int npieces)
{
    size_t taken = pieces_copy(stream->ahead + stream->ahead_start, stream->ahead_end - stream->ahead_start, pieces,
                               npieces, 0, false);
    stream->ahead_start += taken;
    return taken;
}

static ncclResult_t stream_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct stream *stream = (struct stream *)link;
    size_t total = pieces_bytes(pieces, npieces);
    *moved = take_ahead(stream, pieces, npieces);
    if (*moved || total == 0)
        return ncclSuccess;
    bool flat = !stream->tls && total <= sizeof stream->ahead;
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces};
    ssize_t got = stream->tls ? read_records(stream->tls, pieces, npieces)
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
        {"Unix", stream_send, stream_recv, stream_arm, stream_close, SOCKET_HEADER_PADDING},
        {"TCP", stream_send, stream_recv, stream_arm, stream_close, SOCKET_HEADER_PADDING},
        {"TLS", stream_send, stream_recv, stream_arm, stream_close, SOCKET_HEADER_PADDING},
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
