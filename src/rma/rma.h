/* Remote memory access: puts, gets and signals to ranks whose memory is not mapped. Kernels and one-sided calls post
 * them to queues. A thread of each rank, its RMA proxy, carries them over links, and applies those that arrive.
 * All that one rank posts to one queue takes effect in order. */
#pragma once

#include "bootstrap/team.h"
#include "rma/descriptor.h"

enum { RMA_BATCH_BYTES = 512 * 1024 };

/* How the proxy reaches the memory of a GPU rank. */
struct rma_copier {
    /* A buffer of RMA_BATCH_BYTES. It opens the copier too. */
    ncclResult_t (*take_buffer)(struct rma_copier *copier, char **buffer);
    void (*return_buffer)(struct rma_copier *copier, char *buffer);
    /* Copies run in order, and have ended once `wait` returns. */
    ncclResult_t (*copy)(struct rma_copier *copier, void *to, const void *from, size_t bytes);
    ncclResult_t (*wait)(struct rma_copier *copier);
};

/* A key names the same region on every rank. A descriptor's source with the key 0 is an address. */
enum rma_key_kind { RMA_WINDOW, RMA_RESOURCES, RMA_SIGNALS, RMA_KEY_KINDS };

static inline uint64_t rma_key(enum rma_key_kind kind, uint64_t serial)
{
    return 1 + kind + serial * RMA_KEY_KINDS;
}

/* Memory that peers may reach. Signals are in host memory, and the rest is where the rank's buffers are. */
struct rma_region {
    uint64_t key;
    char *base;
    size_t bytes;
    struct rma_region *next;
};

/* The host's view of some contexts. Each array has one context after another. */
struct rma_queues {
    unsigned version; /* of the header that posts to them */
    unsigned contexts, depth, nsignals, ncounters;
    tuttiGinDescriptor *descriptors;
    _Atomic uint32_t *consumed;
    _Atomic uint64_t *counters;
    uint64_t signal_key, signal_offset; /* where a peer has the first signal */

    /* The proxy's. */
    struct rma_cursor *cursors;
    struct rma_queues *next;
};

static inline uint64_t *descriptor_at(const struct rma_queues *queues, size_t queue, uint32_t number)
{
    size_t index = queue * queues->depth + (number & (queues->depth - 1));
    return (uint64_t *)queues->descriptors + index * descriptor_words(queues->version);
}

struct rma;

/* NULL if there is no memory. The copier is NULL on the host, and is never freed. */
struct rma *rma_create(struct team *team, struct rma_copier *copier);
/* Starts the thread, and never waits for it. It may be repeated. */
ncclResult_t rma_start(struct rma *rma);
/* Once it has started. It may be repeated. */
ncclResult_t rma_add_queues(struct rma *rma, struct rma_queues *queues);
/* At exit. It sends what has been posted, and then leaves the network alone: whatever still needs that fails. */
void rma_leave_links(struct rma *rma);
/* Before team_destroy. As after a failure, the proxy then discards what is posted, since NVIDIA's headers wait for room
 * in a queue without a look at the abort flag. */
void rma_stop(struct rma *rma);
void rma_destroy(struct rma *rma);

/* The proxy has stopped using a region once it is concealed, which it need not have been exposed for. */
void rma_expose(struct rma *rma, struct rma_region *region);
void rma_conceal(struct rma *rma, struct rma_region *region);
/* Flushes them first. */
void rma_remove_queues(struct rma *rma, struct rma_queues *queues);

/* After a post from the host, or a launch that will post. */
void rma_wake(struct rma *rma);
/* Waits until links have taken all that has been posted, or the team has failed. */
void rma_flush(struct rma *rma);
/* For a rank that waits for a peer: whether that has gone, and all that it sent has been applied. It fails the team if
 * this rank can no longer receive. */
bool rma_peer_has_ended(const struct rma *rma, struct team *team, int peer);
