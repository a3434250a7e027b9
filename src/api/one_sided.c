/* Puts and signals. A group starts its puts before its other calls, and its waits after them. */
#include "api/checks.h"
#include "mem/window.h"

struct one_sided_step {
    struct group_step step;
    struct one_sided call;
};

static ncclResult_t run_step(const struct group_step *step)
{
    return step->comm->engine->one_sided(&step->comm->engine_rank, &((const struct one_sided_step *)step)->call);
}

/* `call` has all but its peer and channel. */
static ncclResult_t add_call(struct ncclComm *comm, struct one_sided call, int peer, int index, int context,
                             unsigned flags, const char *function)
{
    TRY(group_enlist(comm, function));
    REJECT_FOR(function, flags, "the flags are %#x, but must be 0", flags);
    const struct team *team = comm->team;
    REJECT_FOR(function, peer < 0 || peer >= team->nranks, "the peer is %d, but the ranks are 0 to %d", peer,
               team->nranks - 1);
    REJECT_FOR(function, index < 0 || index >= SIGNAL_INDICES || context < 0 || context >= SIGNAL_CONTEXTS,
               "signals are 0 to %d and contexts 0 to %d, not %d and %d", SIGNAL_INDICES - 1, SIGNAL_CONTEXTS - 1,
               index, context);
    REJECT_FOR(function, !windows_signals(team->windows)->memory,
               "one-sided calls need shared memory, which NCCL_SHM_DISABLE forbids");
    REJECT_FOR(function, stream_is_foreign(comm, call.stream),
               "the stream must be NULL or come from tuttiHostStreamCreate");
    call.peer = peer;
    call.channel = context * SIGNAL_INDICES + index;
    TRY(one_sided_begin(team->windows, &call, false));
    if (local_rank_of(team, peer) < 0)
        TRY(windows_serve_queues(comm->team, &windows_signals(team->windows)->queues));
    struct one_sided_step step = {{comm, run_step, .last = call.awaited}, call};
    return group_add_step(&step.step, sizeof step);
}

static ncclResult_t describe_put(struct one_sided *call, size_t count, ncclDataType_t type, const char *function)
{
    REJECT_FOR(function, (unsigned)type >= ncclNumTypes, "%d is not a data type", (int)type);
    REJECT_FOR(function, __builtin_mul_overflow(count, element_bytes((enum element)type), &call->bytes),
               "a count of %zu is more than memory can hold", count);
    REJECT_FOR(function, !call->window || (count && !call->from), "the %s is NULL", call->window ? "buffer" : "window");
    return ncclSuccess;
}

ncclResult_t ncclPutSignal(const void *send, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int signal, int context, unsigned int flags, ncclComm_t comm,
                           tuttiStream_t stream)
{
    struct one_sided call = {.from = send, .window = window, .offset = offset, .stream = stream};
    group_start();
    return group_end(describe_put(&call, count, type, __func__)
                         ?: add_call(comm, call, peer, signal, context, flags, __func__));
}

ncclResult_t ncclSignal(int peer, int signal, int context, unsigned int flags, ncclComm_t comm, tuttiStream_t stream)
{
    group_start();
    return group_end(add_call(comm, (struct one_sided){.stream = stream}, peer, signal, context, flags, __func__));
}

static ncclResult_t add_waits(int nwaits, const ncclWaitSignalDesc_t *waits, struct ncclComm *comm, void *stream,
                              const char *function)
{
    TRY(group_enlist(comm, function));
    REJECT_FOR(function, !waits || nwaits < 1, "it takes one descriptor or more, not %d", waits ? nwaits : 0);
    for (const ncclWaitSignalDesc_t *wait = waits; wait < waits + nwaits; wait++) {
        REJECT_FOR(function, wait->opCnt < 1, "opCnt is %d, but must be 1 or more", wait->opCnt);
        TRY(add_call(comm, (struct one_sided){.awaited = wait->opCnt, .stream = stream}, wait->peer, wait->sigIdx,
                     wait->ctx, 0, function));
    }
    return ncclSuccess;
}

ncclResult_t ncclWaitSignal(int nwaits, ncclWaitSignalDesc_t *waits, ncclComm_t comm, tuttiStream_t stream)
{
    group_start();
    return group_end(add_waits(nwaits, waits, comm, stream, __func__));
}
