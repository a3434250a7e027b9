/* The argument of the kernel in handshake.c. */
#pragma once

#include "kernels/work.h"

enum { HANDSHAKE_ROUNDS = 2 };

/* What one peer writes. It needs no clearing, since no other team has the same token. */
struct handshake_box {
    _Alignas(64) uint64_t data[HANDSHAKE_ROUNDS], flags[HANDSHAKE_ROUNDS];
};

/* Both by the peers' places among the near ranks. */
struct handshake_memory {
    struct handshake_box boxes[GPU_MAX_NEAR];
    bool answered[GPU_MAX_NEAR];
};

struct handshake_arguments {
    struct handshake_memory *own;
    uint64_t token, patience_ns;
    struct handshake_peer {
        struct handshake_box *box; /* this rank's, in the peer's memory; NULL to leave the peer out */
        uint32_t *hdp;
    } peers[GPU_MAX_NEAR];
};
