/* runtime.h in terms of a vendor's table. */
#include "gpu/driver/driver.h"

/* Flags that have the same value for both vendors. */
enum {
    ATTACH_GLOBAL = 1,
    PORTABLE_AND_MAPPED = 3,
    ENABLE_PEER_ACCESS = 1,
    ALLOCATION_PINNED = 1,
    HANDLE_DESCRIPTOR = 1,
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

ncclResult_t runtime_enable_peer(const struct gpu_device *gpu, const struct gpu_device *peer)
{
    int status = peer->ordinal == gpu->ordinal ? 0 : STATUS_OF(gpu, enable_peer, peer->context, 0);
    return CHECKED(gpu, enable_peer, status == STATUS_PEER_ALREADY_ENABLED ? 0 : status);
}

ncclResult_t runtime_occupancy(const struct gpu_device *gpu, const struct gpu_kernel *kernel, int threads, int *blocks)
{
    return CALL(gpu, occupancy, blocks, kernel->function, threads, 0);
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

void runtime_unregister_host(const struct gpu_device *gpu, void *memory)
{
    if (memory)
        STATUS_OF(gpu, unregister_host, memory);
}

ncclResult_t runtime_pointer_info(const struct gpu_device *gpu, const void *pointer, struct pointer_info *info)
{
    *info = (struct pointer_info){.kind = MEMORY_PAGEABLE};
    return CALL(gpu, pointer_info, info, pointer);
}

ncclResult_t runtime_ipc_export(const struct gpu_device *gpu, void *base, struct ipc_handle *handle)
{
    return CALL(gpu, ipc_export, handle, base);
}

ncclResult_t runtime_ipc_open(const struct gpu_device *gpu, const struct ipc_handle *handle, void **base)
{
    return CALL(gpu, ipc_open, base, *handle, ENABLE_PEER_ACCESS);
}

void runtime_ipc_close(const struct gpu_device *gpu, void *base)
{
    if (base)
        STATUS_OF(gpu, ipc_close, base);
}

ncclResult_t runtime_copy(const struct gpu_device *gpu, void *to, const void *from, size_t bytes, void *stream)
{
    return bytes ? CALL(gpu, copy, to, from, bytes, stream) : ncclSuccess;
}

ncclResult_t runtime_fill(const struct gpu_device *gpu, void *to, uint8_t value, size_t bytes, void *stream)
{
    return bytes ? CALL(gpu, fill, to, value, bytes, stream) : ncclSuccess;
}

static struct virtual_properties exportable(const struct gpu_device *gpu)
{
    return (struct virtual_properties){ALLOCATION_PINNED, HANDLE_DESCRIPTOR, LOCATION_DEVICE, gpu->ordinal};
}

ncclResult_t runtime_virtual_granularity(const struct gpu_device *gpu, size_t *bytes)
{
    struct virtual_properties properties = exportable(gpu);
    return CALL(gpu, virtual_granularity, bytes, &properties, GRANULARITY_RECOMMENDED);
}

ncclResult_t runtime_virtual_reserve(const struct gpu_device *gpu, size_t bytes, size_t alignment, void **address)
{
    return CALL(gpu, virtual_reserve, address, bytes, alignment, NULL, 0);
}

void runtime_virtual_unreserve(const struct gpu_device *gpu, void *address, size_t bytes)
{
    if (address)
        STATUS_OF(gpu, virtual_unreserve, address, bytes);
}

ncclResult_t runtime_virtual_create(const struct gpu_device *gpu, size_t bytes, physical_handle *handle)
{
    struct virtual_properties properties = exportable(gpu);
    return CALL(gpu, virtual_create, handle, bytes, &properties, 0);
}

ncclResult_t runtime_virtual_create_flags(const struct gpu_device *gpu, size_t bytes, physical_handle *handle)
{
    struct virtual_properties properties = exportable(gpu);
    return CALL(gpu, virtual_create_flags, handle, bytes, &properties, 0);
}

ncclResult_t runtime_virtual_retain(const struct gpu_device *gpu, void *address, physical_handle *handle, void **base,
                                    size_t *bytes)
{
    TRY(CALL(gpu, address_range, base, bytes, address));
    return CALL(gpu, virtual_retain, handle, address);
}

void runtime_virtual_release(const struct gpu_device *gpu, physical_handle handle)
{
    if (handle)
        STATUS_OF(gpu, virtual_release, handle);
}

ncclResult_t runtime_virtual_export(const struct gpu_device *gpu, physical_handle handle, int *descriptor)
{
    return CALL(gpu, virtual_export, descriptor, handle, HANDLE_DESCRIPTOR, 0);
}

ncclResult_t runtime_virtual_import(const struct gpu_device *gpu, int descriptor, physical_handle *handle)
{
    return CALL(gpu, virtual_import, handle, (void *)(intptr_t)descriptor, HANDLE_DESCRIPTOR);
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

void runtime_virtual_unmap(const struct gpu_device *gpu, void *address, size_t bytes)
{
    if (address)
        STATUS_OF(gpu, virtual_unmap, address, bytes);
}

ncclResult_t runtime_stream_create(const struct gpu_device *gpu, void **stream)
{
    return CALL(gpu, stream_create, stream, NON_BLOCKING);
}

ncclResult_t runtime_stream_create_masked(const struct gpu_device *gpu, const uint32_t *mask, unsigned words,
                                          void **stream)
{
    return CALL(gpu, stream_create_masked, stream, words, mask);
}

void runtime_stream_destroy(const struct gpu_device *gpu, void *stream)
{
    if (stream)
        STATUS_OF(gpu, stream_destroy, stream);
}

ncclResult_t runtime_stream_synchronize(const struct gpu_device *gpu, void *stream)
{
    return CALL(gpu, stream_synchronize, stream);
}

ncclResult_t runtime_stream_query(const struct gpu_device *gpu, void *stream)
{
    int status = STATUS_OF(gpu, stream_query, stream);
    return status == STATUS_NOT_READY ? ncclInProgress : CHECKED(gpu, stream_query, status);
}

ncclResult_t runtime_stream_values(const struct gpu_device *gpu, void *stream, const struct stream_value *values,
                                   size_t count)
{
    return CALL(gpu, stream_values, stream, values, count);
}

ncclResult_t runtime_stream_call(const struct gpu_device *gpu, void *stream, void (*function)(void *), void *argument)
{
    return CALL(gpu, stream_call, stream, function, argument);
}

ncclResult_t runtime_event_create(const struct gpu_device *gpu, bool timed, void **event)
{
    return CALL(gpu, event_create, event, timed ? 0 : UNTIMED);
}

void runtime_event_destroy(const struct gpu_device *gpu, void *event)
{
    if (event)
        STATUS_OF(gpu, event_destroy, event);
}

ncclResult_t runtime_event_record(const struct gpu_device *gpu, void *event, void *stream, bool external)
{
    return CALL(gpu, event_record, event, stream, external);
}

ncclResult_t runtime_event_wait(const struct gpu_device *gpu, void *event, void *stream, bool external)
{
    return CALL(gpu, event_wait, stream, event, external);
}

ncclResult_t runtime_event_query(const struct gpu_device *gpu, void *event)
{
    int status = STATUS_OF(gpu, event_query, event);
    return status == STATUS_NOT_READY ? ncclInProgress : CHECKED(gpu, event_query, status);
}

ncclResult_t runtime_event_synchronize(const struct gpu_device *gpu, void *event)
{
    return CALL(gpu, event_synchronize, event);
}

ncclResult_t runtime_event_elapsed(const struct gpu_device *gpu, void *start, void *end, float *milliseconds)
{
    return CALL(gpu, event_elapsed, milliseconds, start, end);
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

ncclResult_t runtime_event_trail(const struct gpu_device *gpu, void *event, void *stream, struct trail *trail)
{
    return CALL(gpu, event_trail, event, stream, trail);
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

ncclResult_t runtime_capture_begin(const struct gpu_device *gpu, void *stream, enum capture_mode mode)
{
    return CALL(gpu, capture_begin, stream, mode);
}

ncclResult_t runtime_capture_end(const struct gpu_device *gpu, void *stream, void **executable)
{
    void *graph = NULL;
    TRY(CALL(gpu, capture_end, stream, &graph));
    ncclResult_t result = CALL(gpu, graph_instantiate, executable, graph, 0);
    STATUS_OF(gpu, graph_destroy, graph);
    return result;
}

ncclResult_t runtime_graph_launch(const struct gpu_device *gpu, void *executable, void *stream)
{
    return CALL(gpu, graph_launch, executable, stream);
}

void runtime_graph_destroy(const struct gpu_device *gpu, void *executable)
{
    if (executable)
        STATUS_OF(gpu, executable_destroy, executable);
}
