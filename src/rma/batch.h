/* What the RMA proxy sends to a peer at once: it is filled from the queues, and the peer applies it to its regions. */
#pragma once

#include "rma/rma.h"

/* A batch starts with its size, in a cache line of its own. */
enum { RMA_BATCH_HEADER = CACHE_LINE };

struct rma_batch {
    char *bytes; /* NULL until first needed */
    size_t size; /* 0 if there is no batch in hand */
};

/* How far the proxy has read a queue. */
struct rma_cursor {
    uint32_t taken;
    bool has_asked;  /* for a part of the next descriptor, which is a get */
    size_t progress; /* the next descriptor's bytes that are in batches */
};

struct rma_place {
    uint64_t key, offset;
};

struct rma_message {
    enum { MESSAGE_NONE, MESSAGE_PUT, MESSAGE_GET, MESSAGE_REPLY } kind;
    uint32_t bytes; /* which follow, unless it is a get */
    struct rma_place to;
    union {
        struct rma_place signal; /* with the key 0 if there is none */
        struct rma_place from;
    };
    uint64_t amount;
};

/* Two ranks have at most one get under way in each direction. */
struct rma_peer {
    int rank;
    struct rma_batch out, in;
    struct rma_message get; /* the peer's */
    bool awaits_reply;
};

struct rma_local {
    struct team *team; /* NULL once stopped */
    int nranks;
    struct rma_copier *copier;
    struct rma_region *regions;
    struct rma_queues *queues;
};

ncclResult_t batch_take_buffer(const struct rma_local *local, struct rma_batch *batch);
void batch_return_buffer(const struct rma_local *local, struct rma_batch *batch);

/* Fills `peer->out`, which stays empty if there is nothing to send. */
ncclResult_t batch_fill(const struct rma_local *local, struct rma_peer *peer);
/* Lets the posters go on, whose descriptors went into earlier batches. False if there were none. */
bool batch_complete(const struct rma_local *local, int peer);
/* The same for all that has been posted to the peer, none of which is sent. */
bool batch_discard(const struct rma_local *local, int peer);
ncclResult_t batch_apply(const struct rma_local *local, struct rma_peer *peer, const struct rma_batch *batch);

/* Whether all that has been posted is complete. */
bool queues_are_empty(const struct rma_local *local, const struct rma_queues *queues);
