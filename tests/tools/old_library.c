/* A few of NCCL 2.7's functions, passed on to the library at REAL_LIBRARY. */
#include <dlfcn.h>
#include <nccl.h>
#include <stdlib.h>

static void *real;

__attribute__((constructor)) static void open_real(void)
{
    real = dlopen(getenv("REAL_LIBRARY"), RTLD_NOW);
}

#define REAL(name) ((__typeof__(name) *)dlsym(real, #name))

ncclResult_t ncclGetVersion(int *version)
{
    *version = NCCL_VERSION(2, 7, 8);
    return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    /* A preloaded library answers this call unless the binding is deep. */
    int version;
    if (getenv("LD_PRELOAD") && (ncclGetVersion(&version) != ncclSuccess || version != NCCL_VERSION(2, 7, 8)))
        return ncclInternalError;
    return REAL(ncclGetUniqueId)(id);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return REAL(ncclCommInitRank)(comm, nranks, id, rank);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
    return REAL(ncclCommDestroy)(comm);
}

ncclResult_t ncclGroupStart(void)
{
    return REAL(ncclGroupStart)();
}

ncclResult_t ncclGroupEnd(void)
{
    return REAL(ncclGroupEnd)();
}

ncclResult_t ncclAllReduce(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                           ncclComm_t comm, tuttiStream_t stream)
{
    return REAL(ncclAllReduce)(send, recv, count, type, op, comm, stream);
}

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      tuttiStream_t stream)
{
    return REAL(ncclSend)(send, count, type, peer, comm, stream);
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, ncclComm_t comm, tuttiStream_t stream)
{
    return REAL(ncclRecv)(recv, count, type, peer, comm, stream);
}
