/* A message to or from one peer, headed by its call's signature, over whichever link reaches it. */
#pragma once

#include "host/host.h"

/* What one look at a piece of work came to. FAILED means that the team has failed. */
enum host_progress { PROGRESS_STALLED, PROGRESS_MOVED, PROGRESS_DONE, PROGRESS_FAILED };

enum { MESSAGE_PIECES = 64 };

struct message {
    const struct call *call; /* both ends must have the same signature, and the same number of bytes in all */
    int peer;
    enum lane lane;
    bool sending;
    bool allows_cma;            /* a peer on this host may fetch the pieces by CMA; see message_abandon */
    const struct iovec *pieces; /* at most MESSAGE_PIECES; only their total, and what can move now, is looked at */
    int npieces;
    size_t held_back; /* this many bytes at the end must not move yet */

    /* Zero at first. */
    struct link *link;
    size_t moved, padding;
    struct {
        struct message_header header;
        char zeros[SOCKET_HEADER_PADDING];
    } head;
};

static inline size_t message_payload_moved(const struct message *message)
{
    return message->moved - MIN(message->moved, sizeof message->head.header + message->padding);
}

/* rank_fifo, opened. */
struct fifo *message_fifo(struct host_rank *rank, int peer, enum lane lane);

/* Moves what it can without waiting. On one link, only the oldest message of each direction may be advanced.
 * After a stall, the rank wakes when the message can move again. */
enum host_progress message_advance(struct host_rank *rank, struct message *message);
/* For a message that has failed, before its buffer can change. */
void message_abandon(struct host_rank *rank, const struct message *message);
