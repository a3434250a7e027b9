/* A link through shared memory: a ring in each direction. */
#pragma once

#include "transport/link.h"
#include "transport/shm/nontemporal.h"
#include "transport/shm/ring.h"
#include "transport/shm/sleepers.h"

enum { PIPE_WHOLE_BYTES = 4096 };

struct pipe_end {
    struct ring *ring;
    uint64_t steps, turns; /* the notices and the slots passed so far */
};

struct pipe {
    struct link link;
    size_t slot_bytes;
    struct pipe_end out, in;
    struct ring_writer writer;
    struct ring *rings[2];        /* in an order that both ends share, since they trade slots */
    uint8_t slot_for[RING_SLOTS]; /* by outgoing turn; slots are numbered through both rings */
    unsigned kept;                /* so many of the next turns have a slot that this end has read */
    bool streaming;               /* a long message is coming in */
    struct stager stager;
    size_t taken; /* of the step being read */
    struct sleepers *sleepers;
    const struct bell *bell;
    int peer;

    /* The owner sets these three. */
    bool lends;                  /* the message being sent may be offered, not staged; no piece is then empty */
    bool delivers_uncached;      /* the message being received would not stay in the cache */
    const struct remote *remote; /* the peer */

    struct offer *offer;    /* this end's, until it is over */
    size_t offer_moved;     /* of its bytes, those reported as sent */
    unsigned slots_to_fill; /* before the next offer */
    bool refused;
};

/* The zeroed shared memory that one pipe between every two of a host's ranks needs. */
size_t pipes_bytes(int nlocal);

/* Sets up this rank's end; the peer need not have. Ranks are local ranks. */
void pipe_open(struct pipe *pipe, void *pipes, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct bell *bell, uncached_copier *copy_uncached);

/* For a sender that gives up: the peer makes no more use of its buffer. */
static inline void pipe_withdraw(struct pipe *pipe)
{
    if (pipe->offer)
        offer_withdraw(pipe->offer);
}

/* The next step that the peer has written, or NULL. */
static inline struct notice *pipe_arrival(const struct pipe *pipe)
{
    struct notice *notice = ring_notice(pipe->in.ring, pipe->in.steps + 1);
    /* Acquire: pairs with the sender's release. */
    return atomic_load_explicit(&notice->step, memory_order_acquire) == pipe->in.steps + 1 ? notice : NULL;
}

/* Short cuts for a message of up to PIPE_WHOLE_BYTES, which put the same bytes in the stream as the link's methods.
 * They move all of it, or else nothing. A receive needs an arrival, and takes only a message with the same header. */
bool pipe_send_whole(struct pipe *pipe, struct message_header header, const void *payload);
bool pipe_recv_whole(struct pipe *pipe, struct message_header header, void *payload);
