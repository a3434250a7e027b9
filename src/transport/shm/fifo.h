/* The shm FIFO, a link through shared memory: a ring in each direction. */
#pragma once

#include "transport/link.h"
#include "transport/shm/nontemporal.h"
#include "transport/shm/ring.h"
#include "transport/shm/sleepers.h"

enum { FIFO_WHOLE_BYTES = 4096 };

struct shm_fifo_end {
    struct ring *ring;
    uint64_t steps, turns; /* the cells and the slots passed so far */
};

struct fifo {
    struct link link;
    size_t slot_bytes;
    struct shm_fifo_end out, in;
    struct ring_writer writer;
    struct ring *rings[2];        /* in an order that both ends share, since they trade slots */
    uint8_t slot_for[RING_SLOTS]; /* by outgoing turn; slots are numbered through both rings */
    unsigned kept;                /* so many of the next turns have a slot that this end has read */
    bool streaming;               /* a long message is coming in */
    struct nontemporal nontemporal;
    size_t taken; /* of the step being read */
    struct sleepers *sleepers;
    const struct doorbell *doorbell;
    int peer;

    /* The owner sets these three. */
    bool allows_cma;        /* the message being sent may go by rendezvous; no piece is then empty */
    bool delivers_uncached; /* the message being received would not stay in the cache */
    const struct cma_peer *cma_peer;

    struct shm_rendezvous *rendezvous; /* this end's, until it is over */
    size_t rendezvous_moved;           /* of its bytes, those reported as sent */
    unsigned slots_to_fill;            /* before the next rendezvous */
    bool refused;
};

/* The zeroed shared memory that one FIFO between every two of a host's ranks needs. A `deep` one lets a sender
 * run 256 KiB ahead however many ranks there are, as programs for GPUs expect. */
size_t fifos_bytes(int nlocal, bool deep);

/* Sets up this rank's end; the peer need not have. Ranks are local ranks. */
void fifo_open(struct fifo *fifo, void *fifos, int nlocal, bool deep, int rank, int peer, struct sleepers *sleepers,
               const struct doorbell *doorbell, uncached_copy *copy_uncached);

/* For a sender that gives up: the peer makes no more use of its buffer. */
static inline void fifo_withdraw(struct fifo *fifo)
{
    if (fifo->rendezvous)
        rendezvous_withdraw(fifo->rendezvous);
}

/* The next step that the peer has written, or NULL. */
static inline struct ring_cell *fifo_arrival(const struct fifo *fifo)
{
    struct ring_cell *cell = ring_cell(fifo->in.ring, fifo->in.steps + 1);
    /* Acquire: pairs with the sender's release. */
    return atomic_load_explicit(&cell->step, memory_order_acquire) == fifo->in.steps + 1 ? cell : NULL;
}

/* Short cuts for a message of up to FIFO_WHOLE_BYTES, which put the same bytes in the stream as the link's methods.
 * They move all of it, or else nothing. A receive needs an arrival, and takes only a message with the same header. */
bool fifo_send_whole(struct fifo *fifo, struct message_header header, const void *payload);
bool fifo_recv_whole(struct fifo *fifo, struct message_header header, void *payload);
