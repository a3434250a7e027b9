/* Where a rank's FIFOs lie. Those between GPUs are part of its home. Those in host memory are pinned at first use.
 * Those to other hosts are made at first use too, where proxy/net_memory.h says. */
#pragma once

#include "gpu/peers.h"
#include "gpu/pinned.h"
#include "gpu/proxy/net_memory.h"

/* A send or a root's message of up to this size needs no receiver to be there yet, as programs written for NCCL expect.
 */
enum { RUN_AHEAD_BYTES = 256 * KIB };

static inline bool root_runs_ahead(const struct call *call)
{
    return kind_is_from_root(call->kind) && call->count && call_bytes(call) <= RUN_AHEAD_BYTES;
}

struct fifos {
    /* The same on all ranks. */
    int blocks;
    uint32_t slot_bytes[PAIR_PATHS][LANES];
    size_t cursors_at, words_at, slots_at[LANES]; /* within a home */

    char *shared; /* the memory of a host's PAIR_HOST FIFOs, or NULL */
    size_t shared_bytes;
    struct fifo_end **pinned; /* by rank, lane and direction; NULL until the first is used */
    struct net_proxy *proxy;  /* NULL unless the team uses the network */
    struct net_memory net;
};

/* Lays out the part of a home that follows `start`, with slots in about `budget` bytes, and returns its end. What lies
 * before slots_at[0] must start as zeros. */
size_t fifos_lay_out(struct gpu_rank *rank, size_t start, size_t budget, bool runs_programs);
/* Collective, after peers_map. */
ncclResult_t fifos_open(struct gpu_rank *rank);
/* Before the rank leaves its team. */
void fifos_stop(struct gpu_rank *rank);
/* After pinned_close. */
void fifos_close(struct fifos *fifos);

/* The words that one near rank reads of its FIFOs with another. */
struct fifo_words *fifo_words_of(const struct gpu_rank *rank, size_t reader, size_t other, enum lane lane);
/* Waits for no peer. */
ncclResult_t fifo_connect(struct gpu_rank *rank, int peer, enum lane lane, bool sends, struct fifo_end *end);
/* The shortest slot of any pair of the team. */
size_t fifos_shortest_slot(const struct gpu_rank *rank, enum lane lane);
