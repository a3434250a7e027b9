/* A link through shared memory: a ring of cells in each direction. */
#pragma once

#include "link/link.h"
#include "link/sleepers.h"

struct pipe_end {
    struct pipe_ring *ring;
    uint64_t cells; /* filled, or emptied, so far */
};

struct pipe {
    struct link link;
    size_t cell_bytes;
    struct pipe_end out, in;
    uint64_t emptied_by_peer; /* as last seen */
    size_t taken;             /* from the cell being emptied */
    struct sleepers *sleepers;
    const struct bell *bell;
    int peer;
};

/* The zeroed shared memory that one pipe between every two of a host's ranks needs. */
size_t pipes_bytes(int nlocal);

/* Sets up this rank's end; the peer need not have. Ranks are local ranks. */
void pipe_open(struct pipe *pipe, void *pipes, int nlocal, int rank, int peer, struct sleepers *sleepers,
               const struct bell *bell);
