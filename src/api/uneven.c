/* Collectives with a count for each rank. Each becomes a marker and a group of simpler calls. */
#include "api/checks.h"
#include <rccl/rccl.h>
#include <tutti.h>

struct lowering {
    struct ncclComm *comm;
    const char *function;
    struct call common; /* what all the parts share */
};

static ncclResult_t add_part(const struct lowering *lowering, enum call_kind kind, int peer, const void *send,
                             void *recv, size_t count)
{
    struct call call = lowering->common;
    call.kind = kind;
    call.op = kind_reduces(kind) ? call.op : OP_SUM;
    call.peer = peer;
    call.is_part = kind_is_transfer(kind);
    call.send = send;
    call.recv = recv;
    call.count = count;
    TRY(check_call(lowering->comm, &call, lowering->function));
    return group_add(lowering->comm, &call);
}

static ncclResult_t begin(const struct lowering *lowering, enum call_kind marker, bool has_arrays)
{
    TRY(group_enlist(lowering->comm, lowering->function));
    REJECT_FOR(lowering->function, !has_arrays, "an array of counts or offsets is NULL");
    return add_part(lowering, marker, 0, NULL, NULL, 0);
}

static ncclResult_t locate(const struct lowering *lowering, const void *buffer, size_t offset, void **share)
{
    ptrdiff_t bytes;
    REJECT_FOR(lowering->function, __builtin_mul_overflow(offset, element_bytes(lowering->common.type), &bytes),
               "an offset of %zu is more than memory can hold", offset);
    *share = buffer ? (void *)((uintptr_t)buffer + bytes) : NULL;
    return ncclSuccess;
}

static ncclResult_t lower_all_to_all(const struct lowering *lowering, const void *send, const size_t send_counts[],
                                     const size_t send_offsets[], void *recv, const size_t recv_counts[],
                                     const size_t recv_offsets[])
{
    TRY(begin(lowering, CALL_ALL_TO_ALL_V, send_counts && send_offsets && recv_counts && recv_offsets));
    const struct team *team = lowering->comm->team;
    /* Each rank starts with a different peer. Empty shares are sent too, so that unequal counts are noticed. */
    for (int distance = 0; distance < team->nranks; distance++) {
        int to = (team->rank + distance) % team->nranks, from = (team->rank + team->nranks - distance) % team->nranks;
        void *outgoing, *incoming;
        TRY(locate(lowering, send, send_offsets[to], &outgoing));
        TRY(locate(lowering, recv, recv_offsets[from], &incoming));
        TRY(add_part(lowering, CALL_SEND, to, outgoing, NULL, send_counts[to]));
        TRY(add_part(lowering, CALL_RECV, from, NULL, incoming, recv_counts[from]));
    }
    return ncclSuccess;
}

/* Each rank in turn is the root for its share. */
static ncclResult_t lower_rooted(const struct lowering *lowering, enum call_kind marker, const void *send, void *recv,
                                 const size_t counts[], const size_t offsets[])
{
    TRY(begin(lowering, marker, counts));
    bool gathers = marker == CALL_ALL_GATHER_V;
    int self = lowering->comm->team->rank;
    size_t packed = 0;
    for (int root = 0; root < lowering->comm->team->nranks; packed += counts[root++]) {
        void *share;
        TRY(locate(lowering, gathers ? recv : send, offsets ? offsets[root] : packed, &share));
        /* The parts run in this order, so none may write what a later one reads. */
        size_t size = element_bytes(lowering->common.type);
        bool overlaps = ranges_overlap(gathers ? send : recv, counts[self] * size, share, counts[root] * size);
        REJECT_FOR(lowering->function, overlaps && (gathers ? root < self : root > self),
                   "the %s buffer overlaps rank %d's share", gathers ? "send" : "receive", root);
        TRY(gathers ? add_part(lowering, CALL_BROADCAST, root, send, share, counts[root])
                    : add_part(lowering, CALL_REDUCE, root, share, recv, counts[root]));
    }
    return ncclSuccess;
}

ncclResult_t ncclAlltoAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                           const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream)
{
    struct lowering lowering = {comm, __func__, {.type = (enum element)type, .stream = stream}};
    group_start();
    return group_end(lower_all_to_all(&lowering, send, send_counts, send_offsets, recv, recv_counts, recv_offsets));
}

ALIAS(ncclAllToAllv, ncclAlltoAllv);
ALIAS(tuttiAlltoAllv, ncclAlltoAllv);

ncclResult_t tuttiAllGatherv(const void *send, void *recv, const size_t counts[], const size_t offsets[],
                             ncclDataType_t type, ncclComm_t comm, tuttiStream_t stream)
{
    struct lowering lowering = {comm, __func__, {.type = (enum element)type, .stream = stream}};
    group_start();
    return group_end(lower_rooted(&lowering, CALL_ALL_GATHER_V, send, recv, counts, offsets));
}

ncclResult_t tuttiReduceScatterv(const void *send, void *recv, const size_t counts[], const size_t offsets[],
                                 ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, tuttiStream_t stream)
{
    struct lowering lowering = {
        comm, __func__, {.type = (enum element)type, .op = (enum reduce_op)op, .stream = stream}};
    group_start();
    return group_end(lower_rooted(&lowering, CALL_REDUCE_SCATTER_V, send, recv, counts, offsets));
}
