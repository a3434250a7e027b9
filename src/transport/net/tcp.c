#include "transport/net/tcp.h"
#include "transport/pieces.h"
#include <linux/sockios.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

/* Pieces this small in all go through one flat buffer, which the kernel takes faster than a vector. A small receive
 * also reads ahead, so that a header and its payload cost one system call. */
enum { FLAT_BYTES = 4096, RECORD_BYTES = 16384 };

/* A longer write would keep the caller from reading, and what comes meanwhile would fall out of the caches. */
static const size_t LONGEST_WRITE = MIB;

struct tcp_link {
    struct link link;
    int fd;
    bool is_carrier;
    struct tls *tls;
    size_t ahead_start, ahead_end;
    char ahead[FLAT_BYTES];
};

static ncclResult_t broken(const struct tcp_link *tcp, ssize_t result)
{
    if (result < 0 && (errno == EAGAIN || errno == EINTR))
        return ncclSuccess;
    if (result == 0)
        errno = ECONNRESET;
    if (!tcp->is_carrier)
        error_set_quietly(result ? "the connection broke: %m" : "the peer closed the connection");
    return ncclRemoteError;
}

/* A record that has stalled must be offered again whole, however the caller has cut it into pieces since.
 * Not inlined, so that plain TCP fits a small stack. */
__attribute__((noinline)) static ssize_t write_records(struct tls *tls, const struct iovec *pieces, int npieces)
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

static ncclResult_t tcp_send(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct tcp_link *tcp = (struct tcp_link *)link;
    size_t total = pieces_bytes(pieces, npieces);
    *moved = 0;
    if (total == 0)
        return ncclSuccess;
    union {
        char flat[FLAT_BYTES];
        struct iovec slice[MOST_PIECES];
    } room;
    if (total >= 2 * LONGEST_WRITE) {
        npieces = pieces_slice(room.slice, MOST_PIECES, pieces, npieces, 0, LONGEST_WRITE);
        pieces = room.slice;
    }
    ssize_t sent;
    if (tcp->tls)
        sent = write_records(tcp->tls, pieces, npieces);
    else if (total <= sizeof room.flat)
        sent = send(tcp->fd, room.flat, pieces_copy(room.flat, total, pieces, npieces, 0, true), MSG_NOSIGNAL);
    else
        sent =
            sendmsg(tcp->fd, &(struct msghdr){.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces}, MSG_NOSIGNAL);
    if (sent < 0)
        return broken(tcp, sent);
    *moved = sent;
    return ncclSuccess;
}

static size_t take_ahead(struct tcp_link *tcp, const struct iovec *pieces, int npieces)
{
    size_t taken =
        pieces_copy(tcp->ahead + tcp->ahead_start, tcp->ahead_end - tcp->ahead_start, pieces, npieces, 0, false);
    tcp->ahead_start += taken;
    return taken;
}

static ncclResult_t tcp_recv(struct link *link, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct tcp_link *tcp = (struct tcp_link *)link;
    size_t total = pieces_bytes(pieces, npieces);
    *moved = take_ahead(tcp, pieces, npieces);
    if (*moved || total == 0)
        return ncclSuccess;
    bool flat = !tcp->tls && total <= sizeof tcp->ahead;
    struct msghdr message = {.msg_iov = (struct iovec *)pieces, .msg_iovlen = npieces};
    ssize_t got = tcp->tls ? read_records(tcp->tls, pieces, npieces)
                  : flat   ? recv(tcp->fd, tcp->ahead, sizeof tcp->ahead, 0)
                           : recvmsg(tcp->fd, &message, 0);
    if (got <= 0)
        return broken(tcp, got);
    if (flat) {
        tcp->ahead_start = 0;
        tcp->ahead_end = got;
    }
    *moved = flat ? take_ahead(tcp, pieces, npieces) : (size_t)got;
    return ncclSuccess;
}

static bool tcp_arm(struct link *link, bool sending, struct pollfd *event)
{
    struct tcp_link *tcp = (struct tcp_link *)link;
    *event = (struct pollfd){.fd = tcp->fd, .events = sending ? POLLOUT : POLLIN};
    return sending || (tcp->ahead_start == tcp->ahead_end && !(tcp->tls && tls_has_input(tcp->tls)));
}

/* A record is of no use to the peer until all of it has come. */
static size_t tcp_unconfirmed(struct link *link)
{
    struct tcp_link *tcp = (struct tcp_link *)link;
    int bytes = 0;
    ioctl(tcp->fd, SIOCOUTQ, &bytes);
    return (size_t)bytes + (tcp->tls && bytes ? RECORD_BYTES : 0);
}

static void tcp_close(struct link *link)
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

ncclResult_t tcp_link_open(struct connection *connection, struct link **link)
{
    static const struct link_methods methods[] = {
        {"Unix", tcp_send, tcp_recv, tcp_arm, tcp_close, SOCKET_HEADER_PADDING, .unconfirmed = tcp_unconfirmed},
        {"TCP", tcp_send, tcp_recv, tcp_arm, tcp_close, SOCKET_HEADER_PADDING, .unconfirmed = tcp_unconfirmed},
        {"TLS", tcp_send, tcp_recv, tcp_arm, tcp_close, SOCKET_HEADER_PADDING, .unconfirmed = tcp_unconfirmed},
    };
    struct tcp_link *tcp = TRY_ALLOC(calloc(1, sizeof *tcp), "a link");
    tcp->link.methods = &methods[connection->over_tcp + (connection->tls != NULL)];
    if (connection->over_tcp)
        stop_pacing_if_local(connection->watcher.fd);
    tcp->fd = connection->watcher.fd;
    tcp->tls = connection->tls;
    *link = &tcp->link;
    return ncclSuccess;
}

ncclResult_t tcp_carrier_open(struct connection *connection, struct link **link)
{
    TRY(tcp_link_open(connection, link));
    ((struct tcp_link *)*link)->is_carrier = true;
    connection_keep_alive(connection);
    return ncclSuccess;
}
