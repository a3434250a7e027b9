#include "gpu/memory.h"
#include "gpu/driver/visit.h"
#include "topo/identity.h"
#include <sys/queue.h>

/* The mapping keeps the memory alive. Ranks of this process on other GPUs may use it where it is. */
static ncclResult_t back_with_memory(const struct gpu_device *gpu, struct allocation *allocation, bool keeps_handle)
{
    void *address = allocation->base;
    size_t bytes = allocation->bytes;
    physical_handle handle;
    TRY(runtime_virtual_create(gpu, bytes, &handle));
    ncclResult_t result = runtime_virtual_map(gpu, address, bytes, handle);
    if (keeps_handle)
        allocation->physical = handle;
    else
        runtime_virtual_release(gpu, handle);
    TRY(result);
    for (int peer = runtime_count_devices(gpu->kind) - 1; peer >= 0 && result == ncclSuccess; peer--)
        if (peer != gpu->ordinal && runtime_can_access_peer(gpu, peer))
            result = runtime_virtual_allow(gpu, address, bytes, peer);
    if (result != ncclSuccess)
        runtime_virtual_unmap(gpu, address, bytes);
    return result;
}

static ncclResult_t acquire(const struct gpu_device *gpu, struct allocation *allocation)
{
    struct gpu_properties properties;
    TRY(runtime_properties(gpu, &properties));
    if (!properties.virtual_memory)
        return runtime_alloc(gpu, MEMORY_DEVICE, allocation->bytes, (void **)&allocation->base);
    size_t granularity;
    TRY(runtime_virtual_granularity(gpu, &granularity));
    allocation->is_virtual = true;
    allocation->bytes = round_up(allocation->bytes, granularity);
    TRY(runtime_virtual_reserve(gpu, allocation->bytes, granularity, (void **)&allocation->base));
    ncclResult_t result = back_with_memory(gpu, allocation, !properties.virtual_retain);
    if (result != ncclSuccess) {
        runtime_virtual_release(gpu, allocation->physical);
        runtime_virtual_unreserve(gpu, allocation->base, allocation->bytes);
    }
    return result;
}

static void release(const struct allocation *allocation)
{
    struct gpu_device gpu = {allocation->device, allocation->ordinal, allocation->context};
    GPU_VISIT(&gpu);
    if (visit.result != ncclSuccess)
        return;
    if (allocation->is_virtual) {
        runtime_virtual_unmap(&gpu, allocation->base, allocation->bytes);
        runtime_virtual_release(&gpu, allocation->physical);
        runtime_virtual_unreserve(&gpu, allocation->base, allocation->bytes);
    } else {
        runtime_free(&gpu, MEMORY_DEVICE, allocation->base);
    }
}

ncclResult_t gpu_memory_alloc(const struct gpu_device *gpu, size_t bytes, void **memory)
{
    GPU_VISIT(gpu);
    struct allocation made = {.bytes = bytes, .device = gpu->kind, .ordinal = gpu->ordinal, .context = gpu->context};
    TRY(visit.result);
    TRY(acquire(gpu, &made));
    ncclResult_t result = allocation_add(&made);
    if (result == ncclSuccess)
        *memory = made.base;
    else
        release(&made);
    return result;
}

void gpu_memory_free(void *memory)
{
    struct allocation removed;
    if (allocation_remove(memory, &removed))
        release(&removed);
}

static ncclResult_t export(const void *context, void *buffer, size_t bytes, union memory_handle *exported,
                           struct memory_extent *extent)
{
    const struct gpu_device *gpu = context;
    GPU_VISIT(gpu);
    TRY(visit.result);
    TRY(runtime_virtual_granularity(gpu, &extent->granularity));
    struct allocation found;
    if (!allocation_find(buffer, bytes, &found) || found.device != gpu->kind)
        found = (struct allocation){0};
    physical_handle handle = found.physical;
    void *base = found.base;
    extent->bytes = found.bytes;
    bool shared = handle || runtime_virtual_retain(gpu, buffer, &handle, &base, &extent->bytes) == ncclSuccess;
    if (shared) {
        extent->offset = (char *)buffer - (char *)base;
        shared = bytes <= extent->bytes - extent->offset &&
                 runtime_virtual_export(gpu, handle, &exported->descriptor) == ncclSuccess;
        if (!found.physical)
            runtime_virtual_release(gpu, handle);
    }
    if (!shared)
        return fail(ncclInvalidArgument,
                    "A window must lie in one GPU allocation of ncclMemAlloc, or in one piece of virtual memory that "
                    "can be exported as a descriptor. The %zu bytes at %p do not",
                    bytes, buffer);
    return ncclSuccess;
}

static ncclResult_t reserve(const void *gpu, size_t bytes, void **address)
{
    GPU_VISIT(gpu);
    size_t granularity;
    TRY(visit.result);
    TRY(runtime_virtual_granularity(gpu, &granularity));
    return runtime_virtual_reserve(gpu, bytes, granularity, address);
}

static void unreserve(const void *gpu, void *address, size_t bytes)
{
    GPU_VISIT(gpu);
    if (visit.result == ncclSuccess)
        runtime_virtual_unreserve(gpu, address, bytes);
}

static ncclResult_t map(const void *gpu, const union memory_handle *exported, void *at, size_t bytes,
                        struct mapping *mapping)
{
    GPU_VISIT(gpu);
    void *address = at;
    TRY(visit.result);
    if (!at)
        TRY(reserve(gpu, bytes, &address));
    physical_handle handle = 0;
    ncclResult_t result =
        runtime_virtual_import(gpu, exported->descriptor, &handle) ?: runtime_virtual_map(gpu, address, bytes, handle);
    runtime_virtual_release(gpu, handle);
    if (result == ncclSuccess)
        *mapping = (struct mapping){address, bytes, at != NULL};
    else if (!at)
        runtime_virtual_unreserve(gpu, address, bytes);
    return result;
}

static void unmap(const void *gpu, const struct mapping *mapping)
{
    GPU_VISIT(gpu);
    if (visit.result != ncclSuccess)
        return;
    runtime_virtual_unmap(gpu, mapping->address, mapping->bytes);
    if (!mapping->fixed)
        runtime_virtual_unreserve(gpu, mapping->address, mapping->bytes);
}

const struct memory_methods gpu_virtual_memory = {0, export, reserve, unreserve, map, unmap};

struct ipc_name {
    uint64_t process, serial, exported;
    struct ipc_handle handle;
};
_Static_assert(sizeof(struct ipc_name) <= sizeof(union memory_handle), "it is the handle's opaque bytes");

struct ipc_allocation {
    LIST_ENTRY(ipc_allocation) entry;
    struct gpu_device gpu;
    void *memory;
    uint64_t serial;
    int users;
};

static LIST_HEAD(, ipc_allocation) ipc_allocations;
static pthread_mutex_t ipc_lock = PTHREAD_MUTEX_INITIALIZER;

ncclResult_t gpu_ipc_create(const struct gpu_device *gpu, size_t bytes, struct mapping *mapping,
                            union memory_handle *handle)
{
    static _Atomic uint64_t serials;
    struct ipc_allocation *allocation = TRY_ALLOC(malloc(sizeof *allocation), "a record of GPU memory");
    struct ipc_name name = {identity_of_process(), ++serials};
    *allocation = (struct ipc_allocation){.gpu = *gpu, .serial = name.serial, .users = 1};
    ncclResult_t result = runtime_alloc(gpu, MEMORY_FLAGS, bytes, &allocation->memory);
    if (result != ncclSuccess) {
        free(allocation);
        return result;
    }
    *mapping = (struct mapping){allocation->memory, bytes};
    pthread_mutex_lock(&ipc_lock);
    LIST_INSERT_HEAD(&ipc_allocations, allocation, entry);
    pthread_mutex_unlock(&ipc_lock);

    /* Only other processes mind if this fails, and they then fall back to host memory. */
    name.exported = runtime_ipc_export(gpu, mapping->address, &name.handle) == ncclSuccess;
    memcpy(handle->opaque, &name, sizeof name);
    return ncclSuccess;
}

static void ipc_unmap(const void *gpu, const struct mapping *mapping)
{
    pthread_mutex_lock(&ipc_lock);
    struct ipc_allocation *allocation = LIST_FIRST(&ipc_allocations);
    while (allocation && allocation->memory != mapping->address)
        allocation = LIST_NEXT(allocation, entry);
    bool last = allocation && --allocation->users == 0;
    if (last)
        LIST_REMOVE(allocation, entry);
    pthread_mutex_unlock(&ipc_lock);
    if (!allocation)
        runtime_ipc_close(gpu, mapping->address);
    if (last) {
        runtime_free(gpu, MEMORY_FLAGS, mapping->address);
        free(allocation);
    }
}

static ncclResult_t ipc_map(const void *gpu, const union memory_handle *handle, void *at, size_t bytes,
                            struct mapping *mapping)
{
    struct ipc_name name;
    memcpy(&name, handle->opaque, sizeof name);
    if (name.process != identity_of_process()) {
        TRY(name.exported ? runtime_ipc_open(gpu, &name.handle, &at)
                          : fail(ncclRemoteError, "a peer cannot export its GPU memory"));
        *mapping = (struct mapping){at, bytes};
        return ncclSuccess;
    }
    pthread_mutex_lock(&ipc_lock);
    struct ipc_allocation *allocation = LIST_FIRST(&ipc_allocations);
    while (allocation && allocation->serial != name.serial)
        allocation = LIST_NEXT(allocation, entry);
    if (allocation)
        allocation->users++;
    pthread_mutex_unlock(&ipc_lock);
    if (!allocation)
        return fail(ncclRemoteError, "a peer has freed its GPU memory");
    struct mapping shared = {allocation->memory, bytes};
    ncclResult_t result = runtime_enable_peer(gpu, &allocation->gpu);
    if (result == ncclSuccess)
        *mapping = shared;
    else
        ipc_unmap(gpu, &shared);
    return result;
}

const struct memory_methods gpu_ipc_memory = {sizeof(struct ipc_name), .map = ipc_map, .unmap = ipc_unmap};
