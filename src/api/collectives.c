/* The collectives, sends and receives that are one call each, and their groups and operators. */
#include "api/checks.h"
#include "core/operators.h"
#include <rccl/rccl.h>
#include <tutti.h>

static const struct call blank;

static inline struct call describe(enum call_kind kind, const void *send, void *recv, size_t count, ncclDataType_t type,
                                   ncclRedOp_t op, int peer, void *stream)
{
    /* GCC copies with plain stores, where it would clear an initializer with a slow string instruction. */
    struct call call = blank;
    call.kind = kind;
    call.type = (enum element)type;
    call.op = (enum reduce_op)op;
    call.peer = peer;
    call.count = count;
    call.send = send;
    call.recv = recv;
    call.stream = stream;
    return call;
}

static ncclResult_t apply_config(ncclComm_t comm, const ncclCollConfig_t *given, void *stream, const char *function)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    TRY(group_enlist(comm, function));
    TRY(versioned_read(given, &config, "NCCL_COLLCONFIG_INITIALIZER"));
    REJECT_FOR(function, config.algSelection && *config.algSelection && config.forceAlgSelection,
               "algSelection \"%s\" cannot be forced on one call. Set TUTTI_ALGO, or forceAlgSelection = 0",
               config.algSelection);
    if (!config.launchCompletionEvent)
        return ncclSuccess;
    REJECT_FOR(function, !comm->engine->record_event, "a communicator on the host takes no launchCompletionEvent");
    return group_add_launch_event(comm, config.launchCompletionEvent, stream, function);
}

static inline ncclResult_t issue(ncclComm_t comm, struct call call, const ncclCollConfig_t *config,
                                 const char *function)
{
    if (!config)
        return issue_call(comm, &call, function);
    group_start();
    return group_end(apply_config(comm, config, call.stream, function) ?: issue_call(comm, &call, function));
}

/* Each collective also has a form that takes a config. The last arguments are its parameters after the count. */
#define COLLECTIVE(name, name_with_config, kind, op, root, ...)                                                       \
    ncclResult_t name(const void *send, void *recv, size_t count, __VA_ARGS__, ncclComm_t comm, tuttiStream_t stream) \
    {                                                                                                                 \
        return issue(comm, describe(kind, send, recv, count, type, op, root, stream), NULL, __func__);                \
    }                                                                                                                 \
    ncclResult_t name_with_config(const void *send, void *recv, size_t count, __VA_ARGS__, ncclComm_t comm,           \
                                  tuttiStream_t stream, const ncclCollConfig_t *config)                               \
    {                                                                                                                 \
        return issue(comm, describe(kind, send, recv, count, type, op, root, stream), config, __func__);              \
    }

COLLECTIVE(ncclAllReduce, ncclAllReduceConfig, CALL_ALL_REDUCE, op, 0, ncclDataType_t type, ncclRedOp_t op)
COLLECTIVE(ncclAllGather, ncclAllGatherConfig, CALL_ALL_GATHER, ncclSum, 0, ncclDataType_t type)
COLLECTIVE(ncclReduceScatter, ncclReduceScatterConfig, CALL_REDUCE_SCATTER, op, 0, ncclDataType_t type, ncclRedOp_t op)
COLLECTIVE(ncclBroadcast, ncclBroadcastConfig, CALL_BROADCAST, ncclSum, root, ncclDataType_t type, int root)
COLLECTIVE(ncclReduce, ncclReduceConfig, CALL_REDUCE, op, root, ncclDataType_t type, ncclRedOp_t op, int root)
COLLECTIVE(ncclAlltoAll, ncclAlltoAllConfig, CALL_ALL_TO_ALL, ncclSum, 0, ncclDataType_t type)
COLLECTIVE(ncclGather, ncclGatherConfig, CALL_GATHER, ncclSum, root, ncclDataType_t type, int root)
COLLECTIVE(ncclScatter, ncclScatterConfig, CALL_SCATTER, ncclSum, root, ncclDataType_t type, int root)
ALIAS(ncclAllToAll, ncclAlltoAll);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, tuttiStream_t stream)
{
    return issue(comm, describe(CALL_BROADCAST, buffer, buffer, count, type, ncclSum, root, stream), NULL, __func__);
}

ncclResult_t ncclAllReduceWithBias(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                   ncclComm_t comm, hipStream_t stream, const void *bias)
{
    struct call call = describe(CALL_ALL_REDUCE, send, recv, count, type, op, 0, stream);
    call.bias = bias;
    if (count && !bias)
        return group_note(fail(ncclInvalidArgument, "%s: the bias is NULL", __func__));
    return issue_call(comm, &call, __func__);
}

ncclResult_t tuttiBarrier(ncclComm_t comm, tuttiStream_t stream)
{
    return issue(comm, describe(CALL_BARRIER, NULL, NULL, 0, ncclInt8, ncclSum, 0, stream), NULL, __func__);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      tuttiStream_t stream)
{
    return issue(comm, describe(CALL_SEND, send, NULL, count, type, ncclSum, peer, stream), NULL, __func__);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, tuttiStream_t stream)
{
    return issue(comm, describe(CALL_RECV, NULL, recv, count, type, ncclSum, peer, stream), NULL, __func__);
}

ncclResult_t ncclGroupStart(void)
{
    group_start();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
    return group_end(ncclSuccess);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm)
{
    HOLD(comm);
    REQUIRE(op);
    REQUIRE(scalar);
    REJECT((unsigned)type >= ncclNumTypes, "%d is not a data type", (int)type);
    REJECT(residence != ncclScalarHostImmediate && residence != ncclScalarDevice, "%d is not a scalar residence",
           (int)residence);
    struct premultiplier factor = {true, residence == ncclScalarDevice ? scalar : NULL};
    if (!factor.address)
        memcpy(&factor.bits, scalar, element_bytes((enum element)type));
    return operator_create(comm, (enum element)type, factor, op);
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm)
{
    HOLD(comm);
    REJECT(!operator_destroy(comm, op), "%d is not an operator made for this communicator", (int)op);
    return ncclSuccess;
}
