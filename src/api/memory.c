/* Memory for buffers, and its registration. */
#include "core/communicator.h"
#include "gpu/registration.h"
#include "gpu/window.h"
#include "host/window.h"

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    struct settings settings;
    struct gpu_device device;
    REQUIRE(memory);
    *memory = NULL;
    if (!bytes)
        return ncclSuccess;
    if (bytes > PTRDIFF_MAX)
        return fail(ncclInvalidArgument, "%s: %zu bytes is more than memory can hold", __func__, bytes);
    TRY(settings_load(&settings));
    TRY(device_choose(&settings, CURRENT_DEVICE, &device));
    return device.kind == DEVICE_HOST ? host_memory_alloc(bytes, memory) : gpu_memory_alloc(&device, bytes, memory);
}

ncclResult_t ncclMemFree(void *memory)
{
    struct allocation found;
    if (!memory)
        return ncclSuccess;
    if (!allocation_find(memory, 1, &found) || found.base != memory)
        return fail(ncclInvalidArgument, "%s: %p did not come from ncclMemAlloc", __func__, memory);
    if (found.device == DEVICE_HOST)
        host_memory_free(memory);
    else
        gpu_memory_free(memory);
    return ncclSuccess;
}

/* Only memory from ncclMemAlloc gains by it. Any other gets a NULL handle, as it may from NCCL. */
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle)
{
    HOLD(comm);
    REQUIRE(handle);
    *handle = NULL;
    if (comm->obstacles & OBSTACLE_UNBUILT)
        TRY(comm_ready(comm, __func__));
    if (comm->gpu)
        return gpu_register(comm->gpu, buffer, bytes, handle);
    *handle = allocation_register(buffer, bytes, 1) ? buffer : NULL;
    return ncclSuccess;
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    HOLD(comm);
    if (handle && !(comm->gpu ? gpu_deregister(comm->gpu, handle) : allocation_register(handle, 1, -1)))
        return fail(ncclInvalidUsage, "%s: %p is not a registration, or its memory has been freed", __func__, handle);
    return ncclSuccess;
}
