/* One operation that a rank asked for, after the argument checks. */
#pragma once

#include "base/element.h"
#include <stdint.h>

enum call_kind {
    CALL_ALL_REDUCE,
    CALL_ALL_GATHER,
    CALL_REDUCE_SCATTER,
    CALL_BROADCAST,
    CALL_REDUCE,
    CALL_ALL_TO_ALL,
    CALL_GATHER,
    CALL_SCATTER,
    CALL_BARRIER,
    /* These three move nothing: they mark in the recorder that sends and receives, broadcasts or reductions follow. */
    CALL_ALL_TO_ALL_V,
    CALL_ALL_GATHER_V,
    CALL_REDUCE_SCATTER_V,
    CALL_SEND,
    CALL_RECV,
    CALL_KINDS
};

/* Each pair of ranks has an ordered path for each lane. Calls of different lanes never match, nor queue behind each
 * other. The sends and receives that make up an all-to-all-v have the last one. */
enum lane { LANE_COLLECTIVE, LANE_TRANSFER, LANE_ALL_TO_ALL, LANES };
enum { TRANSFER_LANES = LANES - LANE_TRANSFER };

/* The factor of a PreMulSum: a rank multiplies its input by it, rounding to the element type, before an OP_SUM. */
struct premultiplier {
    bool present;
    const void *address; /* read when the call runs; NULL if the value is in `bits` */
    uint64_t bits;       /* one element, in the low bytes */
};

struct call {
    enum call_kind kind;
    enum element type;
    enum reduce_op op;   /* OP_SUM where nothing is reduced */
    int peer;            /* the root, the other end of a send or receive, or 0 */
    bool is_part;        /* a send or receive within the all-to-all-v whose marker came before it */
    bool compresses;     /* a sum or an average whose values may travel as 8 bits */
    bool is_overwritten; /* a send, or a bias; see base/overlap.h */
    size_t count;        /* elements, as NCCL counts them: one rank's block where a buffer holds one for each rank */
    size_t stride;       /* bytes from one rank's block to the next: call_bytes(), but in a slice of a larger call */
    const void *send;
    void *recv;
    struct premultiplier premultiplier;
    const void *bias;            /* all-reduce only: this rank adds it to its rounded result */
    const struct rms_norm *norm; /* the engine's rms_norm will follow with this, which lasts until then */

    void *stream;
    struct host_rank *host; /* who runs it: one of these two, or both once a GPU has passed it to its proxy */
    struct gpu_rank *gpu;

    /* Set by recorder_add. */
    uint64_t index;     /* among all of this rank's calls, from 1 */
    uint64_t signature; /* equal on two ranks if the calls match */
};

static inline size_t call_bytes(const struct call *call)
{
    return call->count * element_bytes(call->type);
}

static inline bool kind_is_transfer(enum call_kind kind)
{
    return kind == CALL_SEND || kind == CALL_RECV;
}

static inline enum lane call_lane(const struct call *call)
{
    return !kind_is_transfer(call->kind) ? LANE_COLLECTIVE : call->is_part ? LANE_ALL_TO_ALL : LANE_TRANSFER;
}

/* A rank's calls of one channel run in order. Channel 0 has its collectives. The rest are in pairs: the sends to a
 * peer on one lane, and then the receives. */
static inline int call_channel(const struct call *call)
{
    if (!kind_is_transfer(call->kind))
        return 0;
    return 1 + 2 * (TRANSFER_LANES * call->peer + call->is_part) + (call->kind == CALL_RECV);
}

static inline bool kind_reduces(enum call_kind kind)
{
    return kind == CALL_ALL_REDUCE || kind == CALL_REDUCE_SCATTER || kind == CALL_REDUCE;
}

static inline bool kind_is_from_root(enum call_kind kind)
{
    return kind == CALL_BROADCAST || kind == CALL_SCATTER;
}

static inline bool kind_is_to_root(enum call_kind kind)
{
    return kind == CALL_REDUCE || kind == CALL_GATHER;
}

static inline bool kind_has_root(enum call_kind kind)
{
    return kind_is_from_root(kind) || kind_is_to_root(kind);
}

/* Whether the send buffer, or the receive buffer, holds a block for each rank. */
static inline bool kind_sends_blocks(enum call_kind kind)
{
    return kind == CALL_REDUCE_SCATTER || kind == CALL_ALL_TO_ALL || kind == CALL_SCATTER;
}

static inline bool kind_receives_blocks(enum call_kind kind)
{
    return kind == CALL_ALL_GATHER || kind == CALL_ALL_TO_ALL || kind == CALL_GATHER;
}

/* Whether this rank's send buffer is read, or its receive buffer written. Otherwise it may be NULL. */
static inline bool call_reads(const struct call *call, int rank)
{
    if (kind_is_from_root(call->kind))
        return rank == call->peer;
    return call->kind != CALL_RECV;
}

static inline bool call_writes(const struct call *call, int rank)
{
    if (kind_is_to_root(call->kind))
        return rank == call->peer;
    return call->kind != CALL_SEND;
}

/* An empty collective is recorded, but neither moves data nor waits. Empty sends and receives do meet. */
static inline bool call_is_empty(const struct call *call)
{
    return call->count == 0 && call->kind != CALL_BARRIER && !kind_is_transfer(call->kind);
}

const char *kind_name(enum call_kind kind);
const char *element_name(enum element type);
const char *op_name(enum reduce_op op);
