/* Shared-memory collectives, between the ranks of one host: the direct exchange, lowered to loads and stores.
 *
 * Each rank has a ring that all can read. A call is cut into chunks, and each chunk takes one step on every
 * rank and goes through up to three stages, which overlap between chunks:
 *   post     copy what the others need into my slot
 *   consume  read the others' slots, reducing or copying into my output
 *   collect  after a split reduction, in which each rank consumed only its share, fetch the other shares */
#pragma once

#include "host/message.h"
#include "transport/shm/nontemporal.h"
#include "transport/shm/ring.h"

/* How one call is cut up, and how far it has got. */
struct pass {
    const struct call *call;
    size_t bytes; /* of a block, or of the whole buffer if it has no blocks */
    size_t chunk; /* how many of those bytes a chunk covers */
    size_t share; /* the bytes of a slot meant for one rank; 0 if all read the same bytes */
    bool split, takes_slots, uncached;
    uint64_t chunks, posted, consumed, collected;
    int heard; /* the peers found ready for the chunk that is to be consumed */
    int fetched;
};

struct shm_collective {
    char *memory;
    int me, nranks;
    size_t slot_bytes;
    uint64_t steps, turns; /* the chunks of all earlier calls, and those of them that took slots */
    struct ring_writer writer;
    struct nontemporal *nontemporal; /* by reader; my own is for what all read */
    const void **sources;            /* room for one from each rank */
    struct pass pass;                /* of the call that shm_collective_start was given */
};

size_t shm_collective_bytes(int nranks);
ncclResult_t shm_collective_open(struct host_rank *rank, void *memory);
void shm_collective_close(struct shm_collective *shm);

void shm_collective_start(struct host_rank *rank, const struct call *call);
enum host_progress shm_collective_advance(struct host_rank *rank);

/* Both in one, for a thread that has nothing else to advance. False if the team has failed. */
bool shm_collective_run(struct host_rank *rank, const struct call *call);
