/* A link through shared memory: a ring in each direction. */
#pragma once

#include "link/link.h"
#include "link/ring.h"
#include "link/sleepers.h"

struct pipe_end {
    struct ring *ring;
    uint64_t steps, turns; /* the notices and the slots passed so far */
};

struct pipe {
    struct link link;
    size_t slot_bytes;
    struct pipe_end out, in;
    struct ring_writer writer;
    size_t taken; /* of the step being read */
    struct sleepers *sleepers;
    const struct bell *bell;
    int peer;
};

/* The zeroed shared memory that one pipe between every two of a host's ranks needs. */
size_t pipes_bytes(int nlocal);

/* Sets up this rank's end; the peer need not have. Ranks are local ranks. */
void pipe_open(struct pipe *pipe, void *pipes, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct bell *bell);
