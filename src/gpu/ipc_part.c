#include "gpu/ipc_part.h"
#include "base/util.h"
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct ticket {
    uint64_t serial, exported;
    struct ipc_handle handle;
};

static struct allocation {
    struct allocation *next;
    struct gpu_device gpu;
    void *memory;
    uint64_t serial;
    int users;
} *allocations;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

ncclResult_t ipc_part_create(const struct gpu_device *gpu, size_t bytes, char **part, int *descriptor)
{
    static _Atomic uint64_t serials;
    struct allocation *allocation = malloc(sizeof *allocation);
    if (!allocation)
        return fail_errno("cannot allocate a record of GPU memory");
    struct ticket ticket = {++serials};
    *allocation = (struct allocation){.gpu = *gpu, .serial = ticket.serial, .users = 1};
    ncclResult_t result = runtime_alloc(gpu, MEMORY_FLAGS, bytes, &allocation->memory);
    if (result != ncclSuccess) {
        free(allocation);
        return result;
    }
    *part = allocation->memory;
    pthread_mutex_lock(&lock);
    allocation->next = allocations;
    allocations = allocation;
    pthread_mutex_unlock(&lock);

    /* Only other processes mind if this fails, and they then fall back to host memory. */
    ticket.exported = runtime_ipc_export(gpu, *part, &ticket.handle) == ncclSuccess;
    int file = memfd_create("tutti-ipc", MFD_CLOEXEC);
    if (file >= 0 && write(file, &ticket, sizeof ticket) == sizeof ticket) {
        *descriptor = file;
        return ncclSuccess;
    }
    result = fail_errno("cannot pass on a handle to GPU memory");
    close(file);
    return result;
}

ncclResult_t ipc_part_open(const struct gpu_device *gpu, int descriptor, bool own_process, char **part)
{
    struct ticket ticket;
    if (pread(descriptor, &ticket, sizeof ticket, 0) != sizeof ticket)
        return fail_errno("cannot read a peer's handle to GPU memory");
    if (!own_process)
        return ticket.exported ? runtime_ipc_open(gpu, &ticket.handle, (void **)part)
                               : fail(ncclRemoteError, "a peer cannot export its GPU memory");
    pthread_mutex_lock(&lock);
    struct allocation *allocation = allocations;
    while (allocation && allocation->serial != ticket.serial)
        allocation = allocation->next;
    if (allocation)
        allocation->users++;
    pthread_mutex_unlock(&lock);
    if (!allocation)
        return fail(ncclRemoteError, "a peer has freed its GPU memory");
    *part = allocation->memory;
    return runtime_enable_peer(gpu, &allocation->gpu);
}

void ipc_part_close(const struct gpu_device *gpu, char *part)
{
    pthread_mutex_lock(&lock);
    struct allocation **link = &allocations, *allocation;
    while ((allocation = *link) && allocation->memory != part)
        link = &allocation->next;
    bool last = allocation && --allocation->users == 0;
    if (last)
        *link = allocation->next;
    pthread_mutex_unlock(&lock);
    if (!allocation)
        runtime_ipc_close(gpu, part);
    if (last) {
        runtime_free(gpu, MEMORY_FLAGS, part);
        free(allocation);
    }
}
