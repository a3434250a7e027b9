/* Tutti with a fault, for host buffers. FAULT names it:
 *   flip      one bit of the last element that a call writes on rank 1
 *   overrun   the byte after a result
 *   rotate    a result shifted by half its length
 *   operator  a maximum in place of a sum
 *   skip      an all-reduce that succeeds and does nothing
 *   residual  one bit of the fused call's last residual on rank 1
 *   stall     an all-reduce that never ends
 * Calls on bytes, in which the perf programs only meet, are left alone. */
#include "base/element.h"
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <tutti.h>
#include <unistd.h>

static _Thread_local int depth;
static _Thread_local struct {
    char *start;
    size_t bytes, element;
} victim;

static bool fault_is(const char *name)
{
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

static ncclResult_t strike(ncclResult_t result)
{
    if (depth || !victim.bytes)
        return result;
    if (fault_is("flip") || fault_is("residual"))
        victim.start[victim.bytes - victim.element] ^= 1;
    if (fault_is("overrun"))
        victim.start[victim.bytes] ^= 1;
    for (size_t i = 0, half = victim.bytes / 2; fault_is("rotate") && i < half; i++) {
        char kept = victim.start[i];
        victim.start[i] = victim.start[half + i];
        victim.start[half + i] = kept;
    }
    victim.bytes = 0;
    return result;
}

static ncclResult_t wrote(ncclResult_t result, void *start, size_t count, ncclDataType_t type, ncclComm_t comm)
{
    int rank;
    if (type != ncclUint8 && pncclCommUserRank(comm, &rank) == ncclSuccess && rank == 1) {
        victim.start = start;
        victim.element = element_bytes((enum element)type);
        victim.bytes = count * victim.element;
    }
    return strike(result);
}

ncclResult_t ncclGroupStart(void)
{
    depth++;
    return pncclGroupStart();
}

ncclResult_t ncclGroupEnd(void)
{
    depth--;
    return strike(pncclGroupEnd());
}

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream)
{
    if (type != ncclUint8 && fault_is("skip"))
        return ncclSuccess;
    while (type != ncclUint8 && fault_is("stall"))
        pause();
    op = fault_is("operator") ? ncclMax : op;
    return wrote(pncclAllReduce(send, recv, count, type, op, comm, stream), recv, count, type, comm);
}

ncclResult_t tuttiAllReduceAddRMSNorm(const void *send, void *recv, void *residual, const void *weight, size_t rows,
                                      size_t width, float epsilon, ncclDataType_t type, ncclComm_t comm,
                                      tuttiStream_t stream)
{
    typeof(tuttiAllReduceAddRMSNorm) *sound = dlsym(RTLD_NEXT, __func__);
    return wrote(sound(send, recv, residual, weight, rows, width, epsilon, type, comm, stream),
                 fault_is("residual") ? residual : recv, rows * width, type, comm);
}

ncclResult_t ncclReduceScatter(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                               ncclComm_t comm, tuttiStream_t stream)
{
    return wrote(pncclReduceScatter(send, recv, count, type, op, comm, stream), recv, count, type, comm);
}

ncclResult_t ncclReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op, int root,
                        ncclComm_t comm, tuttiStream_t stream)
{
    return wrote(pncclReduce(send, recv, count, type, op, root, comm, stream), recv, count, type, comm);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, tuttiStream_t stream)
{
    return wrote(pncclRecv(recv, count, type, peer, comm, stream), recv, count, type, comm);
}

#define FAULTY_COPY(name)                                                                               \
    ncclResult_t name(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm, \
                      tuttiStream_t stream)                                                             \
    {                                                                                                   \
        return wrote(p##name(send, recv, count, type, comm, stream), recv, count, type, comm);          \
    }
#define FAULTY_ROOTED_COPY(name)                                                                                  \
    ncclResult_t name(const void *send, void *recv, size_t count, ncclDataType_t type, int root, ncclComm_t comm, \
                      tuttiStream_t stream)                                                                       \
    {                                                                                                             \
        return wrote(p##name(send, recv, count, type, root, comm, stream), recv, count, type, comm);              \
    }

FAULTY_COPY(ncclAllGather)
FAULTY_COPY(ncclAlltoAll)
FAULTY_ROOTED_COPY(ncclBroadcast)
FAULTY_ROOTED_COPY(ncclGather)
FAULTY_ROOTED_COPY(ncclScatter)
