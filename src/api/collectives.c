/* The collectives, sends and receives that are one call each. */
#include "core/group.h"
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
    if (config.algSelection && *config.algSelection && config.forceAlgSelection)
        return fail(ncclInvalidArgument,
                    "%s: algSelection \"%s\" cannot be forced on one call. Set TUTTI_ALGO, or forceAlgSelection = 0",
                    function, config.algSelection);
    if (!config.launchCompletionEvent)
        return ncclSuccess;
    if (!comm->gpu)
        return fail(ncclInvalidArgument, "%s: a communicator on the host takes no launchCompletionEvent", function);
    if (comm->launch_event)
        return fail(ncclInvalidUsage, "%s: a group takes one launchCompletionEvent for each communicator", function);
    comm->launch_event = config.launchCompletionEvent;
    comm->launch_stream = stream;
    return ncclSuccess;
}

static ncclResult_t call_with_config(ncclComm_t comm, struct call *call, const ncclCollConfig_t *config,
                                     const char *function)
{
    if (!config)
        return group_call(comm, call, function);
    ncclGroupStart();
    return group_leave(apply_config(comm, config, call->stream, function) ?: group_call(comm, call, function));
}

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream)
{
    struct call call = describe(CALL_ALL_REDUCE, send, recv, count, type, op, 0, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclAllReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                 ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_ALL_REDUCE, send, recv, count, type, op, 0, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclAllGather(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                           tuttiStream_t stream)
{
    struct call call = describe(CALL_ALL_GATHER, send, recv, count, type, ncclSum, 0, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclAllGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                 tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_ALL_GATHER, send, recv, count, type, ncclSum, 0, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, tuttiStream_t stream)
{
    struct call call = describe(CALL_REDUCE_SCATTER, send, recv, count, type, op, 0, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclReduceScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                     ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_REDUCE_SCATTER, send, recv, count, type, op, 0, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclBroadcast(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                           tuttiStream_t stream)
{
    struct call call = describe(CALL_BROADCAST, send, recv, count, type, ncclSum, root, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclBroadcastConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                                 ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_BROADCAST, send, recv, count, type, ncclSum, root, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, tuttiStream_t stream)
{
    struct call call = describe(CALL_REDUCE, send, recv, count, type, op, root, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclReduceConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                              ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_REDUCE, send, recv, count, type, op, root, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclAlltoAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          tuttiStream_t stream)
{
    struct call call = describe(CALL_ALL_TO_ALL, send, recv, count, type, ncclSum, 0, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclAlltoAllConfig(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                                tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_ALL_TO_ALL, send, recv, count, type, ncclSum, 0, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclGather(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        tuttiStream_t stream)
{
    struct call call = describe(CALL_GATHER, send, recv, count, type, ncclSum, root, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclGatherConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                              ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_GATHER, send, recv, count, type, ncclSum, root, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclScatter(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                         tuttiStream_t stream)
{
    struct call call = describe(CALL_SCATTER, send, recv, count, type, ncclSum, root, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclScatterConfig(const void *send, void *recv, size_t count, ncclDataType_t type, int root,
                               ncclComm_t comm, tuttiStream_t stream, const ncclCollConfig_t *config)
{
    struct call call = describe(CALL_SCATTER, send, recv, count, type, ncclSum, root, stream);
    return call_with_config(comm, &call, config, __func__);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm, tuttiStream_t stream)
{
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclAllToAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          hipStream_t stream)
{
    return ncclAlltoAll(send, recv, count, type, comm, stream);
}

ncclResult_t ncclAllReduceWithBias(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                   ncclComm_t comm, hipStream_t stream, const void *bias)
{
    struct call call = describe(CALL_ALL_REDUCE, send, recv, count, type, op, 0, stream);
    call.bias = bias;
    if (count && !bias)
        return group_note(fail(ncclInvalidArgument, "%s: the bias is NULL", __func__));
    return group_call(comm, &call, __func__);
}

ncclResult_t tuttiBarrier(ncclComm_t comm, tuttiStream_t stream)
{
    struct call call = describe(CALL_BARRIER, NULL, NULL, 0, ncclInt8, ncclSum, 0, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      tuttiStream_t stream)
{
    struct call call = describe(CALL_SEND, send, NULL, count, type, ncclSum, peer, stream);
    return group_call(comm, &call, __func__);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, tuttiStream_t stream)
{
    struct call call = describe(CALL_RECV, NULL, recv, count, type, ncclSum, peer, stream);
    return group_call(comm, &call, __func__);
}
