/* Memory for buffers, and its registration. */
#include "api/checks.h"
#include "core/init.h"
#include "mem/allocation.h"

ncclResult_t ncclMemAlloc(void **memory, size_t bytes)
{
    struct settings settings;
    struct gpu_device device;
    REQUIRE(memory);
    *memory = NULL;
    if (!bytes)
        return ncclSuccess;
    REJECT(bytes > PTRDIFF_MAX, "%zu bytes is more than memory can hold", bytes);
    TRY(settings_load(&settings));
    TRY(device_choose(&settings, CURRENT_DEVICE, &device));
    return engine_for(device.kind)->memory_alloc(&device, bytes, memory);
}

ncclResult_t ncclMemFree(void *memory)
{
    struct allocation found;
    if (!memory)
        return ncclSuccess;
    REJECT(!allocation_find(memory, 1, &found) || found.base != memory, "%p did not come from ncclMemAlloc", memory);
    engine_for(found.device)->memory_free(memory);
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
    return comm->engine->memory_register(&comm->engine_rank, buffer, bytes, handle);
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle)
{
    HOLD(comm);
    if (handle && !comm->engine->memory_deregister(&comm->engine_rank, handle))
        return fail(ncclInvalidUsage, "%s: %p is not a registration, or its memory has been freed", __func__, handle);
    return ncclSuccess;
}
