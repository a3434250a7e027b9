#include "host/swaps.h"
#include "base/util.h"

static intptr_t buffer_of(const struct call *call)
{
    return (intptr_t)(call->kind == CALL_SEND ? call->send : call->recv);
}

/* Spares most short groups the sort. */
static bool may_have_swaps(const struct call *calls, size_t ncalls)
{
    uint64_t hashes[2] = {0};
    for (const struct call *call = calls; call < calls + ncalls; call++)
        if (kind_is_transfer(call->kind))
            hashes[call->kind == CALL_SEND] |= 1ull << (hash_mix(0, buffer_of(call)) >> 58);
    return hashes[0] & hashes[1];
}

static int compare_buffers(const struct call *a, const struct call *b)
{
    if (a->host != b->host)
        return compare_integers((intptr_t)a->host, (intptr_t)b->host);
    return compare_integers(a->peer, b->peer) ?: compare_integers(call_lane(a), call_lane(b)) ?: compare_integers(buffer_of(a), buffer_of(b));
}

static int compare_transfers(const void *left, const void *right)
{
    const struct call *a = *(struct call *const *)left, *b = *(struct call *const *)right;
    return compare_buffers(a, b) ?: compare_integers((intptr_t)a, (intptr_t)b);
}

ncclResult_t swaps_pair(struct call *calls, size_t ncalls)
{
    if (!may_have_swaps(calls, ncalls))
        return ncclSuccess;
    struct call **sorted = (struct call **)malloc(ncalls * sizeof(struct call *));
    if (!sorted)
        return fail_errno("cannot allocate a group of %zu calls", ncalls);
    size_t count = 0;
    for (struct call *call = calls; call < calls + ncalls; call++)
        if (kind_is_transfer(call->kind))
            sorted[count++] = call;
    qsort((void *)sorted, count, sizeof(struct call *), compare_transfers);

    for (size_t i = 0, send = 0; i < count; i++) {
        if (compare_buffers(sorted[send], sorted[i]))
            send = i;
        if (sorted[i]->kind != CALL_RECV || sorted[send]->kind != CALL_SEND)
            continue;
        sorted[i]->swaps_with = sorted[send];
        sorted[send]->swaps_with = sorted[i];
    }
    free((void *)sorted);
    return ncclSuccess;
}
