/* Memory for buffers, and its registration. */
#include "api/communicator.h"
#include "gpu/runtime.h"
#include <search.h>
#include <stdlib.h>

struct allocation {
    void *memory;
    struct gpu_device device;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *allocations;

static int by_address(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const struct allocation *)left)->memory;
    uintptr_t b = (uintptr_t)((const struct allocation *)right)->memory;
    return (a > b) - (a < b);
}

static ncclResult_t acquire(struct allocation *allocation, size_t bytes)
{
    if (allocation->device.kind == DEVICE_HOST)
        return posix_memalign(&allocation->memory, NCCL_WIN_REQUIRED_ALIGNMENT, bytes)
                   ? fail(ncclSystemError, "ncclMemAlloc: out of host memory for %zu bytes", bytes)
                   : ncclSuccess;
    void *previous;
    TRY(runtime_enter(&allocation->device, &previous));
    ncclResult_t result = runtime_alloc(&allocation->device, MEMORY_DEVICE, bytes, &allocation->memory);
    runtime_leave(&allocation->device, previous);
    return result;
}

static void release(struct allocation *allocation)
{
    void *previous;
    if (allocation->device.kind == DEVICE_HOST) {
        free(allocation->memory);
    } else if (runtime_enter(&allocation->device, &previous) == ncclSuccess) {
        runtime_free(&allocation->device, MEMORY_DEVICE, allocation->memory);
        runtime_leave(&allocation->device, previous);
    }
}

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    struct settings settings;
    struct allocation made = {0};
    REQUIRE(memory);
    *memory = NULL;
    if (!bytes)
        return ncclSuccess;
    TRY(settings_load(&settings));
    TRY(device_choose(&settings, CURRENT_DEVICE, &made.device));
    TRY(acquire(&made, bytes));
    struct allocation *kept = malloc(sizeof *kept);
    pthread_mutex_lock(&lock);
    bool listed = kept && (*kept = made, tsearch(kept, &allocations, by_address));
    pthread_mutex_unlock(&lock);
    if (!listed) {
        release(&made);
        free(kept);
        return fail(ncclSystemError, "%s: out of host memory", __func__);
    }
    *memory = made.memory;
    return ncclSuccess;
}

ncclResult_t ncclMemFree(void *memory)
{
    if (!memory)
        return ncclSuccess;
    struct allocation key = {memory};
    pthread_mutex_lock(&lock);
    struct allocation **node = tfind(&key, &allocations, by_address), *found = node ? *node : NULL;
    tdelete(&key, &allocations, by_address);
    pthread_mutex_unlock(&lock);
    if (!found)
        return fail(ncclInvalidArgument, "%s: %p did not come from ncclMemAlloc", __func__, memory);
    release(found);
    free(found);
    return ncclSuccess;
}

/* Registration is a hint, which NCCL too may answer with a NULL handle. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle)
{
    (void)buffer, (void)bytes;
    HOLD(comm);
    REQUIRE(handle);
    *handle = NULL;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    HOLD(comm);
    return handle ? fail(ncclInvalidUsage, "%s: %p is not a registration", __func__, handle) : ncclSuccess;
}
