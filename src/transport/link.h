/* A link is an ordered, reliable, two-way stream of bytes between two ranks. No call on it blocks.
 * One thread uses it at a time. */
#pragma once

#include "base/call.h"
#include "base/error.h"
#include "base/settings.h"
#include "base/util.h"
#include <poll.h>
#include <sys/uio.h>

/* What goes before each message's payload. */
struct message_header {
    uint64_t signature, bytes;
};

/* On a socket, zeros fill the header's cache line. The kernel copies header and payload to the start of a page, and
 * some processors (AMD's Zen 3) copy ten times slower to an address 1 to 31 bytes past the source's place in its page.
 */
enum { SOCKET_HEADER_PADDING = 64 - sizeof(struct message_header) };

/* Memory that an adapter reads or writes by itself. Its owner must keep it while it has loans, which may outlast
 * link_withdraw, since a request cannot be cancelled. */
struct link_memory {
    char *start;
    size_t bytes;
    enum device_kind device;
    int dma_buf; /* a descriptor for it, or -1 */
    void *key;   /* from network_register */
    _Atomic int loans;
    bool is_abandoned; /* a request never ended, so software may yet touch these addresses */
};

/* An adapter may put a shorter message in its completion queue, from where only the CPU could copy it. */
enum { SHORTEST_IN_PLACE = 256, LONGEST_IN_PLACE = 128 * KIB };

struct link {
    const struct link_methods *methods;
};

struct link_methods {
    const char *name;
    /* Both move what they can now, perhaps nothing, and say how much. What was not moved is offered again, at the
     * same address. A stream that has ended or broken gives ncclRemoteError. */
    ncclResult_t (*send)(struct link *link, const struct iovec *pieces, int npieces, size_t *moved);
    ncclResult_t (*recv)(struct link *link, const struct iovec *pieces, int npieces, size_t *moved);
    /* What to sleep on after a send, or a receive, moved nothing: fd is -1 if the peer rings our doorbell instead.
     * False means that there is work now, so do not sleep. */
    bool (*arm)(struct link *link, bool sending, struct pollfd *event);
    /* Bytes that send has taken still reach the peer. */
    void (*close)(struct link *link);
    size_t header_padding;
    /* NULL if the link touches pieces only during a call. */
    void (*withdraw)(struct link *link, bool sending);
    /* At most how many of the bytes that send has taken the peer would lack if the link broke now. May be NULL. */
    size_t (*unconfirmed)(struct link *link);
    /* As send or recv, but the CPU never touches the pieces, and nothing moves until both ends have offered them. Both
     * must cut them alike, and each moves whole. A direction has one memory, in which all its pieces lie. NULL if the
     * link needs to see the bytes. */
    ncclResult_t (*move_in_place)(struct link *link, bool sending, struct link_memory *memory,
                                  const struct iovec *pieces, int npieces, size_t *moved);
};

static inline ncclResult_t link_move(struct link *link, bool sending, const struct iovec *pieces, int npieces,
                                     size_t *moved)
{
    return (sending ? link->methods->send : link->methods->recv)(link, pieces, npieces, moved);
}

/* A link may go on working on pieces that it has not reported as moved. Whoever will not offer them again calls this
 * before their memory can change. That direction is then of no more use. */
static inline void link_withdraw(struct link *link, bool sending)
{
    if (link && link->methods->withdraw)
        link->methods->withdraw(link, sending);
}
