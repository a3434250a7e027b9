/* Windows and one-sided calls, as on a machine with no support for them. */
#include "api/communicator.h"

#define UNSUPPORTED fail(ncclInvalidUsage, "%s: this communicator does not support windows", __func__)

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags)
{
    (void)buffer, (void)bytes, (void)flags;
    HOLD(comm);
    REQUIRE(window);
    *window = NULL;
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window)
{
    HOLD(comm);
    return window ? UNSUPPORTED : ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer)
{
    (void)comm, (void)window, (void)buffer;
    return UNSUPPORTED;
}

ncclResult_t ncclPutSignal(const void *send, size_t count, ncclDataType_t type, int peer, ncclWindow_t window,
                           size_t offset, int signal, int context, unsigned int flags, ncclComm_t comm,
                           tuttiStream_t stream)
{
    (void)send, (void)count, (void)type, (void)window, (void)offset;
    return ncclSignal(peer, signal, context, flags, comm, stream);
}

ncclResult_t ncclSignal(int peer, int signal, int context, unsigned int flags, ncclComm_t comm, tuttiStream_t stream)
{
    (void)peer, (void)signal, (void)context, (void)flags, (void)comm, (void)stream;
    return UNSUPPORTED;
}

ncclResult_t ncclWaitSignal(int nwaits, ncclWaitSignalDesc_t *waits, ncclComm_t comm, tuttiStream_t stream)
{
    (void)nwaits, (void)waits, (void)comm, (void)stream;
    return UNSUPPORTED;
}
