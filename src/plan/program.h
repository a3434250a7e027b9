/* Turns one rank's rounds of a plan into the steps that a kernel runs, and cuts a call into segments for them. */
#pragma once

#include "kernels/program.h"
#include "plan/plan.h"

/* All that a program depends on. */
struct program_key {
    const struct plan *plan;
    struct role role;
    bool packed; /* a transfer is one message, rather than one for each chunk */
    bool scaled; /* the input is multiplied first */
    bool biased;
};

/* Fills in this rank's end of the FIFO to or from a peer. */
typedef ncclResult_t fifo_connector(void *context, int peer, bool sends, struct fifo_end *end);

/* The caller frees *steps. */
ncclResult_t program_compile(const struct program_key *key, fifo_connector *connect, void *context, char **steps,
                             size_t *bytes);

/* These must be the same on all ranks. */
struct program_limits {
    int blocks;
    size_t slot_bytes, scratch_bytes;
    size_t compressed_bytes; /* unless 0, so many bytes of a buffer make one compressed block of a message */
};

struct program_cut {
    bool packed;
    int blocks;
    size_t piece; /* what one block handles of a chunk, in one segment; 0 if the limits leave no room for any */
    size_t nsegments, scratch_chunks;
};

/* `bytes` is call_bytes(). */
struct program_cut program_cut(const struct plan *plan, size_t bytes, bool scaled, struct program_limits limits);
