/* What the host tells the collective kernel, and the memory through which ranks' kernels synchronise. */
#pragma once

#include "base/call.h"
#include "base/rms_norm.h"
#include "kernels/fifo_layout.h"

enum {
    GPU_MAX_RANKS = 32, /* of a team whose kernels use each other's buffers directly */
    GPU_MAX_NEAR = 128, /* ranks whose memory one rank maps */
    GPU_MAX_BLOCKS = 256,
    GPU_MAX_TRANSFERS = 16384, /* of one rank in one group */
    GRAIN = 512,               /* work is cut at multiples of this many bytes: what 32 lanes move at once */
    LL_BYTES = 4096,           /* of a small collective, that fit an inbox */
    INBOX_BYTES = 2 * LL_BYTES,
    INBOXES = 128, /* in sets of one for every rank, which are dealt out to the blocks */
};

/* How a rank names a buffer to its peers: as STAGED, as a place in a window, or by an address that they can use. */
typedef uint64_t reference;
enum { STAGED = 1, WINDOW_OFFSET_BITS = 43, GPU_MAX_WINDOWS = 4096 };
#define IN_WINDOW (UINT64_C(1) << 55)

/* Where a rank has mapped a window: rank r's part starts at base + r * stride. */
struct window_view {
    char *base;
    size_t stride;
};

/* Of a barrier. Each word is made by flag_word. */
struct flag {
    _Alignas(32) uint64_t signature;
    reference send, recv;
};

/* A failure opens the gates, and a leader may then find a request half written. So a request's signature is offset by
 * this much, and fits only the buffers that it was written with. */
static inline uint64_t request_seal(reference send, reference recv)
{
    return send * UINT64_C(0x9e3779b97f4a7c15) + recv * UINT64_C(0xc2b2ae3d27d4eb4d);
}

enum task {
    TASK_COLLECTIVE, /* any collective */
    TASK_TRANSFERS,  /* a group's sends and receives */
    TASK_PROGRAM,    /* a collective that follows its plan through FIFOs */
    /* The parts of one round of a collective, for ranks that take turns. */
    TASK_STAGE_IN,
    TASK_LEAD,
    TASK_STAGE_OUT,
};

/* The kernels that run work descriptors. They are separate modules so that the driver can compile them side by side. A
 * launch of several descriptors takes the last kernel that any of them needs. */
enum kernel_id {
    KERNEL_LL, /* small collectives */
    KERNEL_LL_NORM,
    KERNEL_TILED_SUMS,
    KERNEL_SUMS,       /* collectives that only copy, and the common sums */
    KERNEL_REDUCTIONS, /* any collective */
    KERNEL_SUMS_NORM,
    KERNEL_PROGRAM_SUMS,
    KERNEL_PROGRAM_REDUCTIONS,
    KERNEL_PROGRAM_INFERENCE, /* with compression or the norm */
    KERNEL_SHORT_TRANSFERS,
    KERNEL_TRANSFERS,
    KERNELS
};

/* One rank's part of a launch. Every word of it adds to a small call's time. */
struct work {
    char *arenas; /* rank r's is at r * arena_stride, as its staging is at r * staging_stride; but see `distances` */
    char *staging;
    size_t arena_stride, staging_stride;
    struct status_page *page;
    uint64_t completes; /* unless 0, what the rank's `completed` becomes */

    const char *send; /* NULL if not read */
    char *recv;       /* NULL if not written */
    const char *bias;
    reference send_as, recv_as;
    struct premultiplier premultiplier;
    size_t bytes, stride; /* as in struct call */
    size_t slice;         /* the bytes that one block handles */
    size_t piece;         /* how many of those fit its staging at once */
    uint64_t signature, index;

    struct {
        const char *steps;
        size_t segment_bytes; /* from one segment to the next, in the application's buffers */
        uint32_t bytes, nsegments, scratch_chunks, headroom;
    } program;

    uint32_t team_size;
    uint16_t blocks;
    uint16_t nchannels;   /* transfers: the first so many head the channels */
    uint8_t rank, nranks; /* among those that share the status page: the whole team, or this rank alone */
    uint8_t task, kind, type, op, root;
    uint8_t inline_transfers; /* how many are in the launch; if none, they are in the arena */
    bool resumes;             /* an earlier launch has begun them */
    bool yields;              /* return rather than wait, and ring the rank's own doorbell if all is done */
    bool is_ll;         /* it suits KERNEL_LL. The others can run it too, since a launch may hold calls that differ. */
    uint8_t inbox_sets; /* of each block */
    bool is_tiled;      /* it suits KERNEL_TILED_SUMS */
    bool prefetches;
    uint16_t rings; /* unless 0, the transfers suit KERNEL_SHORT_TRANSFERS, and each has this many of the blocks */
    uint8_t pieces; /* that a block's staging holds */
    bool stages_in : 1, writes_peers : 1; /* so its first, or its second, barrier has something to publish */
    bool reads_own : 1, writes_own : 1; /* a staged buffer's owner uses it in place, and stages only its peers' parts */
    bool time_sliced;
    bool distant;        /* some rank is in another context */
    bool shares_buffers; /* peers touch buffers that the application may free once this kernel has ended */
    bool compresses;     /* a program's messages */
    bool normalizes;     /* by the launch's epilogue */
};

/* A channel is the chain of a group's sends to, or receives from, one peer on one lane. */
struct p2p_work {
    struct fifo_end fifo;
    char *buffer;
    reference as; /* of a send, or the address that a receive copies from without a message */
    size_t bytes, slice;
    uint64_t signature, index;
    uint16_t blocks;
    uint16_t next;      /* 0 ends the channel */
    bool needs_receipt; /* the slots may be gone once the sender's kernel has ended */
};

enum { INLINE_TRANSFERS = 8 };

struct launch {
    struct work work;
    uint64_t nworks; /* if more than 1, they are at `works` and take blocks in rotation */
    const struct work *works;
};

struct p2p_launch {
    struct launch launch;
    struct p2p_work transfers[INLINE_TRANSFERS]; /* or a short program, which saves it a read across PCIe */
};

/* Only the kernels that can end with the norm take this, so that other launches stay short. */
struct epilogue {
    struct rms_norm norm;
    const struct rms_norm *norms; /* unless NULL, one for each of the launch's works */
};

struct norm_launch {
    struct epilogue epilogue;
    struct launch launch;
};

struct norm_p2p_launch {
    struct epilogue epilogue;
    struct p2p_launch p2p;
};

/* Carries to device memory what does not fit a launch. Unlike a copy from the host, a graph keeps its own. */
enum { UPLOAD_RUNS = 32, UPLOAD_WORDS = 440 };
struct upload {
    struct {
        uint64_t *to;
        uint32_t first, count;
    } runs[UPLOAD_RUNS];
    uint64_t words[UPLOAD_WORDS];
};

/* A block deals only with the same block of its peers. */
struct block_state {
    _Alignas(128) uint64_t epoch; /* barriers so far; kept here so that graphs and eager calls count alike */
    uint64_t using_peers;         /* it may be using peers' buffers */
    /* Written by peers. */
    struct flag barrier_flags[2][GPU_MAX_RANKS]; /* by the epoch's parity, since a peer may be one barrier ahead */
};

/* The start of a rank's device memory, which all its peers map. */
struct arena {
    struct p2p_work transfers[GPU_MAX_TRANSFERS];
    struct window_view windows[GPU_MAX_WINDOWS];
    int64_t distances[GPU_MAX_RANKS]; /* where the strides are 0, from `arenas` to each rank's */
    struct work works[GPU_MAX_RANKS];
    /* The rest starts as zeros. */
    uint64_t trial[GPU_MAX_NEAR];
    struct flag requests[GPU_MAX_RANKS];                 /* to the rank that leads a round */
    uint32_t failed;                                     /* some rank's kernel has given up */
    uint64_t completed;                                  /* the index of the last eager call to end */
    uint32_t departures;                                 /* of this launch's blocks */
    uint32_t arrivals;                                   /* of blocks at the epilogue */
    _Alignas(128) char inboxes[2][INBOXES][INBOX_BYTES]; /* by the parity of the block's epoch */
    struct block_state states[GPU_MAX_BLOCKS];
    struct rms_norm norms[GPU_MAX_RANKS]; /* beside `works` */
};

/* A stream waits until a gate is open to it. Ranks write the low half; a failure opens the high half to all, for good.
 */
union gate {
    uint64_t whole;
    struct {
        uint32_t open, broken;
    };
};
enum { SHUT = 0, OPEN_TO_OWNER = 1, OPEN_TO_LEADER = 2, BEING_SERVED = 4 };

/* A rank's state, where hosts can see it. A peer is in the low PEER_BITS, plus 1. */
struct rank_status {
    _Alignas(64) uint64_t completed; /* as in the arena, when a kernel or stream last said so */
    uint64_t fetched;                /* the same, when the host last asked */
    uint64_t waiting;                /* for that peer; the rest changes as the rank moves */
    uint64_t mismatch;               /* with that peer; the rest is the call's index */
    union gate turn; /* a rank opens it to the leader on arriving, and the leader to the rank when done */
    union gate doorbell;
};
enum { PEER_BITS = 24, SOME_PEER = (1 << PEER_BITS) - 2 };

/* Pinned host memory that all ranks share. */
struct status_page {
    uint32_t stopped;
    uint64_t last_round; /* when ranks that take turns last moved */
    struct rank_status ranks[GPU_MAX_RANKS];
};

static inline uint64_t with_peer(uint64_t rest, int peer)
{
    return rest << PEER_BITS | (uint64_t)(peer + 1);
}

static inline int peer_in(uint64_t word)
{
    return (int)(word % (1 << PEER_BITS)) - 1;
}

/* The most pieces that a block's staging holds for a collective. Input and output share theirs, but in an all-to-all.
 */
static inline int staged_pieces(enum call_kind kind, int nranks)
{
    int blocked = kind_sends_blocks(kind) + kind_receives_blocks(kind);
    return blocked ? blocked * nranks : 1;
}
