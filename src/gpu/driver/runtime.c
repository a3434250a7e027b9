/* runtime.h in terms of a vendor's table. */
#include "gpu/driver/driver.h"

/* Flags that have the same value for both vendors. */
enum {
    ATTACH_GLOBAL = 1,
    PORTABLE_AND_MAPPED = 3,
    ENABLE_PEER_ACCESS = 1,
    ALLOCATION_PINNED = 1,
    HANDLE_DESCRIPTOR = 1,
    HANDLE_DMA_BUF = 1,
    LOCATION_DEVICE = 1,
    GRANULARITY_RECOMMENDED = 1,
    READ_AND_WRITE = 3,
    NON_BLOCKING = 1,
    UNTIMED = 2,
    NO_DESTRUCTOR_SYNC = 1,
    MOVE_REFERENCE = 1,
};

ncclResult_t runtime_properties(const struct gpu_device *gpu, struct gpu_properties *properties)
{
    *properties = (struct gpu_properties){0};
    TRY(CALL(gpu, device_name, properties->name, sizeof properties->name - 1, gpu->ordinal));
    TRY(CALL(gpu, device_bus_id, properties->bus_id, sizeof properties->bus_id - 1, gpu->ordinal));
    TRY(CALL(gpu, device_uuid, properties->uuid, gpu->ordinal));
    TRY(CALL(gpu, device_memory, &properties->memory_bytes, gpu->ordinal));
    return CALL(gpu, describe, properties, gpu->ordinal);
}

bool runtime_can_access_peer(const struct gpu_device *gpu, int peer_ordinal)
{
    int can = 0;
    return peer_ordinal == gpu->ordinal || (!STATUS_OF(gpu, can_access_peer, &can, gpu->ordinal, peer_ordinal) && can);
}

ncclResult_t runtime_enter(const struct gpu_device *gpu, void **previous)
{
    TRY(CALL(gpu, get_context, previous));
    return *previous == gpu->context ? ncclSuccess : CALL(gpu, set_context, gpu->context);
}

void runtime_leave(const struct gpu_device *gpu, void *previous)
{
    if (previous != gpu->context)
        STATUS_OF(gpu, set_context, previous);
}

ncclResult_t runtime_context_create(struct gpu_device *gpu)
{
    void *context;
    if (!driver_of(gpu)->entries.create_context.name)
        return ncclSuccess;
    TRY(CALL(gpu, create_context, &context, 0, gpu->ordinal));
    return CALL(gpu, pop_context, &gpu->context);
}

ncclResult_t runtime_enable_peer(const struct gpu_device *gpu, const struct gpu_device *peer)
{
    int status = peer->ordinal == gpu->ordinal ? 0 : STATUS_OF(gpu, enable_peer, peer->context, 0);
    return CHECKED(gpu, enable_peer, status == STATUS_PEER_ALREADY_ENABLED ? 0 : status);
}

ncclResult_t runtime_launch(const struct gpu_device *gpu, const struct gpu_kernel *kernel, int blocks, int threads,
                            const void *arguments, void *stream)
{
    void *each[] = {(void *)arguments};
    return CALL(gpu, launch, kernel->function, blocks, 1, 1, threads, 1, 1, 0, stream, each, NULL);
}

static ncclResult_t allocate(const struct gpu_device *gpu, enum memory_kind kind, size_t bytes, void **memory)
{
    switch (kind) {
    case MEMORY_DEVICE:
        return CALL(gpu, alloc_device, memory, bytes);
    case MEMORY_FLAGS:
        return CALL(gpu, alloc_flags, memory, bytes);
    case MEMORY_FINE_GRAINED:
        return CALL(gpu, alloc_fine_grained, memory, bytes);
    case MEMORY_MANAGED:
        return CALL(gpu, alloc_managed, memory, bytes, ATTACH_GLOBAL);
    case MEMORY_PINNED:
        return CALL(gpu, alloc_pinned, memory, bytes, PORTABLE_AND_MAPPED);
    default:
        return fail(ncclInternalError, "a GPU's driver allocates no pageable memory");
    }
}

ncclResult_t runtime_alloc(const struct gpu_device *gpu, enum memory_kind kind, size_t bytes, void **memory)
{
    void *allocated = NULL;
    ncclResult_t result = allocate(gpu, kind, bytes, &allocated);
    if (result != ncclSuccess)
        return fail(result, "cannot allocate %zu bytes: %s", bytes, error_text());
    *memory = allocated;
    return ncclSuccess;
}

void runtime_free(const struct gpu_device *gpu, enum memory_kind kind, void *memory)
{
    if (memory && kind == MEMORY_PINNED)
        STATUS_OF(gpu, free_pinned, memory);
    else if (memory)
        STATUS_OF(gpu, free_device, memory);
}

ncclResult_t runtime_memory_left(const struct gpu_device *gpu, size_t *bytes)
{
    size_t total;
    return CALL(gpu, memory_left, bytes, &total);
}

ncclResult_t runtime_register_host(const struct gpu_device *gpu, void *memory, size_t bytes, void **device_address)
{
    TRY(CALL(gpu, register_host, memory, bytes, PORTABLE_AND_MAPPED));
    ncclResult_t result = CALL(gpu, host_device_address, device_address, memory, 0);
    if (result != ncclSuccess)
        runtime_unregister_host(gpu, memory);
    return result;
}

ncclResult_t runtime_pointer_info(const struct gpu_device *gpu, const void *pointer, struct pointer_info *info)
{
    *info = (struct pointer_info){.kind = MEMORY_PAGEABLE};
    return CALL(gpu, pointer_info, info, pointer);
}

int runtime_dma_buf(const struct gpu_device *gpu, void *memory, size_t bytes)
{
    int descriptor = -1;
    return STATUS_OF(gpu, export_range, &descriptor, memory, bytes, HANDLE_DMA_BUF, 0) ? -1 : descriptor;
}

ncclResult_t runtime_copy(const struct gpu_device *gpu, void *to, const void *from, size_t bytes, void *stream)
{
    return bytes ? CALL(gpu, copy, to, from, bytes, stream) : ncclSuccess;
}

ncclResult_t runtime_fill(const struct gpu_device *gpu, void *to, uint8_t value, size_t bytes, void *stream)
{
    return bytes ? CALL(gpu, fill, to, value, bytes, stream) : ncclSuccess;
}

ncclResult_t runtime_virtual_retain(const struct gpu_device *gpu, void *address, physical_handle *handle, void **base,
                                    size_t *bytes)
{
    TRY(CALL(gpu, address_range, base, bytes, address));
    return CALL(gpu, virtual_retain, handle, address);
}

ncclResult_t runtime_virtual_map(const struct gpu_device *gpu, void *address, size_t bytes, physical_handle handle)
{
    TRY(CALL(gpu, virtual_map, address, bytes, 0, handle, 0));
    ncclResult_t result = runtime_virtual_allow(gpu, address, bytes, gpu->ordinal);
    if (result != ncclSuccess)
        runtime_virtual_unmap(gpu, address, bytes);
    return result;
}

ncclResult_t runtime_virtual_allow(const struct gpu_device *gpu, void *address, size_t bytes, int peer_ordinal)
{
    struct virtual_access access = {LOCATION_DEVICE, peer_ordinal, READ_AND_WRITE};
    return CALL(gpu, virtual_allow, address, bytes, &access, 1);
}

ncclResult_t runtime_stream_query(const struct gpu_device *gpu, void *stream)
{
    int status = STATUS_OF(gpu, stream_query, stream);
    return status == STATUS_NOT_READY ? ncclInProgress : CHECKED(gpu, stream_query, status);
}

ncclResult_t runtime_event_query(const struct gpu_device *gpu, void *event)
{
    int status = STATUS_OF(gpu, event_query, event);
    return status == STATUS_NOT_READY ? ncclInProgress : CHECKED(gpu, event_query, status);
}

ncclResult_t runtime_capture_info(const struct gpu_device *gpu, void *stream, struct capture *capture)
{
    enum { NONE, ACTIVE, INVALIDATED };
    int status = NONE;
    struct capture found = {0};
    TRY(CALL(gpu, capture_info, stream, &status, &found.id, &found.graph, NULL, NULL));
    if (status == INVALIDATED)
        return fail(ncclInvalidUsage, "an earlier error has ended this stream's graph capture");
    *capture = status == ACTIVE ? found : (struct capture){0};
    return ncclSuccess;
}

enum capture_mode runtime_swap_capture_mode(const struct gpu_device *gpu, enum capture_mode mode)
{
    STATUS_OF(gpu, swap_capture_mode, &mode);
    return mode;
}

ncclResult_t runtime_graph_attach(const struct gpu_device *gpu, void *graph, void (*release)(void *), void *argument)
{
    void *object = NULL;
    TRY(CALL(gpu, object_create, &object, argument, release, 1, NO_DESTRUCTOR_SYNC));
    return CALL(gpu, graph_retain, graph, object, 1, MOVE_REFERENCE);
}

ncclResult_t runtime_capture_end(const struct gpu_device *gpu, void *stream, void **executable)
{
    void *graph = NULL;
    TRY(CALL(gpu, capture_end, stream, &graph));
    ncclResult_t result = CALL(gpu, graph_instantiate, executable, graph, 0);
    STATUS_OF(gpu, graph_destroy, graph);
    return result;
}

#define EXPORTABLE ((struct virtual_properties){ALLOCATION_PINNED, HANDLE_DESCRIPTOR, LOCATION_DEVICE, gpu->ordinal})
#define AFTER_GPU(...) (const struct gpu_device *gpu, __VA_ARGS__)

/* A function that is one call of an entry. */
#define FORWARD(function, parameters, entry, ...) \
    ncclResult_t function AFTER_GPU parameters    \
    {                                             \
        return CALL(gpu, entry, __VA_ARGS__);     \
    }

FORWARD(runtime_occupancy, (const struct gpu_kernel *kernel, int threads, int *blocks), occupancy, blocks,
        kernel->function, threads, 0)
FORWARD(runtime_ipc_export, (void *base, struct ipc_handle *handle), ipc_export, handle, base)
FORWARD(runtime_ipc_open, (const struct ipc_handle *handle, void **base), ipc_open, base, *handle, ENABLE_PEER_ACCESS)
FORWARD(runtime_virtual_granularity, (size_t *bytes), virtual_granularity, bytes, &EXPORTABLE, GRANULARITY_RECOMMENDED)
FORWARD(runtime_virtual_create, (size_t bytes, physical_handle *handle), virtual_create, handle, bytes, &EXPORTABLE, 0)
FORWARD(runtime_virtual_create_flags, (size_t bytes, physical_handle *handle), virtual_create_flags, handle, bytes,
        &EXPORTABLE, 0)
FORWARD(runtime_virtual_reserve, (size_t bytes, size_t alignment, void **address), virtual_reserve, address, bytes,
        alignment, NULL, 0)
FORWARD(runtime_virtual_export, (physical_handle handle, int *descriptor), virtual_export, descriptor, handle,
        HANDLE_DESCRIPTOR, 0)
FORWARD(runtime_virtual_import, (int descriptor, physical_handle *handle), virtual_import, handle,
        (void *)(intptr_t)descriptor, HANDLE_DESCRIPTOR)
FORWARD(runtime_stream_create, (void **stream), stream_create, stream, NON_BLOCKING)
FORWARD(runtime_stream_create_masked, (const uint32_t *mask, unsigned words, void **stream), stream_create_masked,
        stream, words, mask)
FORWARD(runtime_stream_synchronize, (void *stream), stream_synchronize, stream)
FORWARD(runtime_stream_values, (void *stream, const struct stream_value *values, size_t count), stream_values, stream,
        values, count)
FORWARD(runtime_stream_call, (void *stream, void (*function)(void *), void *argument), stream_call, stream, function,
        argument)
FORWARD(runtime_event_create, (bool timed, void **event), event_create, event, timed ? 0 : UNTIMED)
FORWARD(runtime_event_record, (void *event, void *stream, bool external), event_record, event, stream, external)
FORWARD(runtime_event_wait, (void *event, void *stream, bool external), event_wait, stream, event, external)
FORWARD(runtime_event_synchronize, (void *event), event_synchronize, event)
FORWARD(runtime_event_elapsed, (void *start, void *end, float *milliseconds), event_elapsed, milliseconds, start, end)
FORWARD(runtime_event_trail, (void *event, void *stream, struct trail *trail), event_trail, event, stream, trail)
FORWARD(runtime_capture_begin, (void *stream, enum capture_mode mode), capture_begin, stream, mode)
FORWARD(runtime_graph_launch, (void *executable, void *stream), graph_launch, executable, stream)

/* One that frees `object`, unless that is null. */
#define RELEASE(function, parameters, entry, object, ...) \
    void function AFTER_GPU parameters                    \
    {                                                     \
        if (object)                                       \
            STATUS_OF(gpu, entry, object, ##__VA_ARGS__); \
    }

RELEASE(runtime_unregister_host, (void *memory), unregister_host, memory)
RELEASE(runtime_ipc_close, (void *base), ipc_close, base)
RELEASE(runtime_virtual_unreserve, (void *address, size_t bytes), virtual_unreserve, address, bytes)
RELEASE(runtime_virtual_release, (physical_handle handle), virtual_release, handle)
RELEASE(runtime_virtual_unmap, (void *address, size_t bytes), virtual_unmap, address, bytes)
RELEASE(runtime_stream_destroy, (void *stream), stream_destroy, stream)
RELEASE(runtime_event_destroy, (void *event), event_destroy, event)
RELEASE(runtime_graph_destroy, (void *executable), executable_destroy, executable)
