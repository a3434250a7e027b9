#include "base/overlap.h"

static uintptr_t start_of(const struct call *call)
{
    return (uintptr_t)(call->kind == CALL_SEND ? call->send : call->recv);
}

static uintptr_t end_of(const struct call *call)
{
    return start_of(call) + call_bytes(call);
}

static bool has_data(const struct call *call)
{
    return kind_is_transfer(call->kind) && call->count;
}

/* Spares most groups the sort. */
static bool sends_lie_apart(const struct call *calls, size_t ncalls)
{
    uintptr_t starts[2] = {UINTPTR_MAX, UINTPTR_MAX}, ends[2] = {0};
    for (const struct call *call = calls; call < calls + ncalls; call++) {
        if (!has_data(call))
            continue;
        int side = call->kind == CALL_SEND;
        starts[side] = MIN(starts[side], start_of(call));
        ends[side] = MAX(ends[side], end_of(call));
    }
    return ends[0] <= starts[1] || ends[1] <= starts[0];
}

static int compare_starts(const void *left, const void *right)
{
    return compare_integers((int64_t)start_of(*(struct call *const *)left),
                            (int64_t)start_of(*(struct call *const *)right));
}

ncclResult_t overlaps_mark(struct call *calls, size_t ncalls, size_t *room)
{
    *room = 0;
    for (struct call *call = calls; call < calls + ncalls; *room += overlap_room(call++))
        call->is_overwritten = call->bias && ranges_overlap(call->bias, call_bytes(call), call->recv, call_bytes(call));
    if (sends_lie_apart(calls, ncalls))
        return ncclSuccess;
    struct call **sorted =
        (struct call **)TRY_ALLOC((void *)malloc(ncalls * sizeof(struct call *)), "a group of %zu calls", ncalls);
    size_t count = 0;
    for (struct call *call = calls; call < calls + ncalls; call++)
        if (has_data(call))
            sorted[count++] = call;
    qsort((void *)sorted, count, sizeof(struct call *), compare_starts);

    uintptr_t earlier_end = 0;
    for (size_t i = 0, next_receive = 0; i < count; i++) {
        struct call *call = sorted[i];
        if (call->kind == CALL_RECV) {
            earlier_end = MAX(earlier_end, end_of(call));
            continue;
        }
        while (next_receive < count && (next_receive < i || sorted[next_receive]->kind != CALL_RECV))
            next_receive++;
        call->is_overwritten =
            start_of(call) < earlier_end || (next_receive < count && start_of(sorted[next_receive]) < end_of(call));
        *room += overlap_room(call);
    }
    free((void *)sorted);
    return ncclSuccess;
}
