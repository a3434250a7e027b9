#include "api/checks.h"
#include "core/operators.h"
#include "kernels/common_sum.h"
#include <tutti.h>

/* Decided here, since an engine may see only a slice of the call. */
static bool setting_compresses(const struct team *team, const struct call *call)
{
    size_t from = team->settings.compress_from, blocks = kind_sends_blocks(call->kind) ? team->nranks : 1;
    return from && is_common_sum(call->type, call->op) && call_bytes(call) * blocks >= from;
}

static ncclResult_t check_operator(const struct ncclComm *comm, struct call *call, const char *function)
{
    unsigned op = call->op;
    if (op >= tuttiBitAnd && op <= tuttiBitXor) {
        call->op = OP_AND + (op - tuttiBitAnd);
        REJECT_FOR(function, !element_is_integer(call->type), "bitwise %s takes integers, not %s", op_name(call->op),
                   element_name(call->type));
    } else if (op == tuttiCompressedSum || op == tuttiCompressedAvg) {
        call->op = op == tuttiCompressedSum ? OP_SUM : OP_AVG;
        call->compresses = true;
        REJECT_FOR(function, !element_is_common_float(call->type),
                   "a compressed %s takes float32, float16 or bfloat16, not %s", op_name(call->op),
                   element_name(call->type));
    } else if (op >= ncclNumOps) {
        TRY(operator_apply(comm, call, function));
    }
    call->compresses |= setting_compresses(comm->team, call);
    REJECT_FOR(function, call->type >= ELEMENT_E4M3 && comm->mixes_fp8,
               "some ranks of this communicator encode fp8 as FNUZ and others as OCP, so it cannot be "
               "reduced. Convert it to a wider type");
    return ncclSuccess;
}

static ncclResult_t check_overlap(const struct team *team, const struct call *call, const char *function)
{
    uintptr_t send = (uintptr_t)call->send, recv = (uintptr_t)call->recv;
    size_t block = call->stride, all = block * team->nranks, own = block * team->rank;
    bool sends_blocks = kind_sends_blocks(call->kind), receives_blocks = kind_receives_blocks(call->kind);
    if (!ranges_overlap(call->send, sends_blocks ? all : block, call->recv, receives_blocks ? all : block))
        return ncclSuccess;
    if (send + (sends_blocks ? own : 0) == recv + (receives_blocks ? own : 0))
        return ncclSuccess;
    /* MPI's form of in place. */
    if (call->kind == CALL_REDUCE_SCATTER && send == recv && team->device == DEVICE_HOST)
        return ncclSuccess;
    return fail(ncclInvalidArgument, "%s: the buffers at %p and %p overlap. In place, %s", function, call->send,
                call->recv,
                sends_blocks == receives_blocks ? "they must be equal"
                : sends_blocks                  ? "recv must be send + rank * count"
                                                : "send must be recv + rank * count");
}

static ncclResult_t check_buffers(const struct team *team, const struct call *call, const char *function)
{
    size_t blocks = kind_sends_blocks(call->kind) || kind_receives_blocks(call->kind) ? team->nranks : 1;
    ptrdiff_t bytes;
    REJECT_FOR(function, __builtin_mul_overflow(call->count, element_bytes(call->type) * blocks, &bytes),
               "a count of %zu is more than memory can hold", call->count);
    bool reads = call_reads(call, team->rank), writes = call_writes(call, team->rank);
    if (reads)
        TRY(check_buffer(call, call->send, "send", function));
    if (writes)
        TRY(check_buffer(call, call->recv, "receive", function));
    if (call->bias)
        TRY(check_buffer(call, call->bias, "bias", function));
    return reads && writes ? check_overlap(team, call, function) : ncclSuccess;
}

ncclResult_t check_call(const struct ncclComm *comm, struct call *call, const char *function)
{
    const struct team *team = comm->team;
    REJECT_FOR(function, (unsigned)call->type >= ncclNumTypes, "%d is not a data type", (int)call->type);
    REJECT_FOR(function, call->peer < 0 || call->peer >= team->nranks, "the %s is %d, but the ranks are 0 to %d",
               kind_is_transfer(call->kind) ? "peer" : "root", call->peer, team->nranks - 1);
    if (kind_reduces(call->kind))
        TRY(check_operator(comm, call, function));
    if (call->type >= ELEMENT_E4M3 && comm->device.fnuz)
        call->type += ELEMENT_E4M3_FNUZ - ELEMENT_E4M3;
    call->stride = call_bytes(call);
    call_assign(call, &comm->engine_rank);
    REJECT_FOR(function, stream_is_foreign(comm, call->stream),
               "the communicator is on the host, so its stream must be NULL or come from tuttiHostStreamCreate");
    return call->count ? check_buffers(team, call, function) : ncclSuccess;
}

static ncclResult_t check_and_count(const struct ncclComm *comm, struct call *call, const char *function)
{
    ncclResult_t result = check_call(comm, call, function);
    if (__builtin_expect(result != ncclSuccess, 0))
        counter_add(&comm->team->recorder->counters.refused_calls, 1);
    return result;
}

/* Flattened, since calls between its parts would be a good share of a small collective's time. */
__attribute__((flatten)) ncclResult_t issue_call(struct ncclComm *comm, struct call *call, const char *function)
{
    struct group *group = group_if_open();
    if (group) {
        ncclResult_t result = group_enlist_in(group, comm, function) ?: check_and_count(comm, call, function) ?: group_add(comm, call);
        return result ? group_note(result) : ncclSuccess;
    }
    TRY(comm_hold(comm, HOLD_ISSUER, function));
    ncclResult_t result = comm_ready(comm, function) ?: check_and_count(comm, call, function) ?: group_run_alone(comm, call);
    comm_release(comm, HOLD_ISSUER);
    return result;
}
