/* The stand-in libcuda.so.1. A context is its device's ordinal plus one. */
#include "standin.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default"))) int
#define API(name, need, call, ...) \
    EXPORT name(__VA_ARGS__)       \
    {                              \
        return LOCKED(need, call); \
    }

const char vendor_name[] = "CUDA";
const bool standin_end_publishes = true;
_Thread_local int current_device = -1;

bool vendor_caches_are_coherent(bool for_flags)
{
    (void)for_flags;
    return true;
}

unsigned vendor_wave_lanes(void)
{
    return 32;
}

bool vendor_passes_hdp(int gpu, int owner)
{
    (void)gpu, (void)owner;
    return false;
}

bool vendor_image_is_valid(const void *image)
{
    static const char mark[] = "\n.target sm_";
    const char *target = strstr(image, mark);
    return target && strtol(target + strlen(mark), NULL, 10) <= variable("STANDIN_SM", 80);
}

bool vendor_image_has(const void *image, const char *kernel)
{
    char entry[256];
    snprintf(entry, sizeof entry, ".visible .entry %s(", kernel);
    return strstr(image, entry);
}

/* It takes one PTX text, which must outlive the module, and gives it back as it is. */
struct link {
    const char *ptx;
};

static int link_add(struct link *link, int type, const char *data, size_t bytes)
{
    enum { INPUT_PTX = 1 };
    REQUIRE(!link->ptx && type == INPUT_PTX, NOT_SUPPORTED);
    REQUIRE(bytes && !data[bytes - 1] && vendor_image_is_valid(data), INVALID_IMAGE);
    return ANSWER(&link->ptx, data);
}

static int link_complete(const struct link *link, const void **code, size_t *bytes)
{
    REQUIRE(link->ptx, INVALID_VALUE);
    *bytes = strlen(link->ptx) + 1;
    return ANSWER(code, link->ptx);
}

static int device_attribute(int *value, int attribute, int device)
{
    PASS(device_check(device));
    switch (attribute) {
    case 10:
        return ANSWER(value, vendor_wave_lanes());
    case 16:
        return ANSWER(value, PROCESSORS);
    case 75: /* compute capability */
        return ANSWER(value, variable("STANDIN_SM", 80) / 10);
    case 76:
        return ANSWER(value, variable("STANDIN_SM", 80) % 10);
    case 86: /* atomics with the host */
        return ANSWER(value, 0);
    case 118: /* the order of an adapter's writes */
        return ANSWER(value, variable("STANDIN_SM", 80) >= 90 ? 100 : 0);
    case 102: /* virtual memory, and its descriptors */
    case 103:
        return ANSWER(value, !fails("virtual_memory"));
    case 128: /* fabric handles */
        return ANSWER(value, pose_taken() && pose_taken()->fabric);
    case 133:
        return ANSWER(value, variable("STANDIN_MPS", 0));
    default:
        return broken_rule(INVALID_VALUE, __func__, "a known attribute");
    }
}

/* An unknown pointer is no error. */
static int pointer_attributes(unsigned count, const int *attributes, void **values, void *pointer)
{
    const struct region *region = region_at(pointer);
    const struct region *range = region && region->kind == REGION_MAPPED ? reservation_at(pointer) : region;
    for (unsigned i = 0; i < count && region; i++) {
        switch (attributes[i]) {
        case 2:
            *(unsigned *)values[i] = region->kind == REGION_PINNED || region->kind == REGION_REGISTERED ? 1 : 2;
            break;
        case 3:
            *(void **)values[i] = pointer;
            break;
        case 7:
            *(uint64_t *)values[i] = region->id;
            break;
        case 8:
            *(unsigned *)values[i] = region->kind == REGION_MANAGED;
            break;
        case 9:
            *(int *)values[i] = region->device;
            break;
        case 10:
            *(unsigned *)values[i] = region->kind == REGION_DEVICE;
            break;
        case 11:
            *(void **)values[i] = range->base;
            break;
        case 12:
            *(size_t *)values[i] = range->bytes;
            break;
        default:
            return broken_rule(INVALID_VALUE, __func__, "a known attribute");
        }
    }
    return OK;
}

union batch_entry {
    struct {
        int operation;
        void *address;
        uint64_t value;
        unsigned flags;
    };
    uint64_t padding[6];
};

static int batch(void *stream, unsigned count, const union batch_entry *entries)
{
    enum { WAIT_32 = 1, WRITE_32 = 2, WAIT_64 = 4, WRITE_64 = 5 };
    static const enum comparison by_flags[] = {AT_LEAST_CYCLIC, EQUAL, ANY_BIT};
    REQUIRE(count > 0 && count < 256, INVALID_VALUE);
    for (const union batch_entry *entry = entries; entry < entries + count; entry++) {
        bool waits = entry->operation == WAIT_32 || entry->operation == WAIT_64, wide = entry->operation >= WAIT_64;
        bool writes = entry->operation == WRITE_32 || entry->operation == WRITE_64;
        REQUIRE(waits ? entry->flags < sizeof by_flags / sizeof *by_flags : writes && !entry->flags, INVALID_VALUE);
        PASS(stream_word(stream, waits ? WORK_WAIT : WORK_WRITE, entry->address, wide ? 8 : 4,
                         wide ? entry->value : (uint32_t)entry->value, by_flags[entry->flags]));
    }
    return OK;
}

struct handle {
    char bytes[64];
};

EXPORT cuInit(unsigned flags)
{
    return device_init(flags);
}

EXPORT cuGetErrorString(int status, const char **text)
{
    return ANSWER(text, status_text(status));
}

API(cuDeviceGetCount, THE_DRIVER, ANSWER(count, device_count()), int *count)
API(cuDeviceGetName, THE_DRIVER, device_name(name, bytes, device), char *name, int bytes, int device)
API(cuDeviceGetPCIBusId, THE_DRIVER, device_bus_id(id, bytes, device), char *id, int bytes, int device)
API(cuDeviceGetUuid_v2, THE_DRIVER, device_uuid(uuid, device), char *uuid, int device)
API(cuDeviceTotalMem_v2, THE_DRIVER, device_check(device) ?: ANSWER(bytes, memory_total()), size_t *bytes, int device)
API(cuDeviceGetAttribute, THE_DRIVER, device_attribute(value, which, device), int *value, int which, int device)
API(cuDeviceCanAccessPeer, THE_DRIVER, device_can_access(can, device, peer), int *can, int device, int peer)
/* Attribute 3 is whether the link has atomic operations. */
API(cuDeviceGetP2PAttribute, THE_DRIVER, which == 3 ? device_is_linked(value, device, peer) : INVALID_VALUE, int *value,
    int which, int device, int peer)
API(cuDevicePrimaryCtxRetain, THE_DRIVER, device_check(device) ?: ANSWER(context, device + 1), intptr_t *context,
    int device)
API(cuCtxGetCurrent, THE_DRIVER, ANSWER(context, current_device + 1), intptr_t *context)
API(cuCtxSetCurrent, THE_DRIVER, ANSWER(&current_device, context - 1), intptr_t context)
/* A new context is the device's own again, on a stack that is one deep. */
static _Thread_local int covered_device;
API(cuCtxCreate_v2, THE_DRIVER,
    device_check(device) ?: (covered_device = current_device, current_device = device, ANSWER(context, device + 1)),
    intptr_t *context, __attribute__((unused)) unsigned flags, int device)
API(cuCtxPopCurrent_v2, A_DEVICE, ANSWER(context, current_device + 1) ?: ANSWER(&current_device, covered_device),
    intptr_t *context)
API(cuCtxGetDevice, A_DEVICE, ANSWER(device, current_device), int *device)
API(cuCtxEnablePeerAccess, A_DEVICE, device_enable_peer(peer - 1, flags), intptr_t peer, unsigned flags)

API(cuLinkCreate_v2, A_DEVICE, ((void)count, (void)options, (void)values, ANSWER(link, allocate_zeroed(sizeof **link))),
    unsigned count, const int *options, void **values, struct link **link)
API(cuLinkAddData_v2, A_DEVICE, link_add(link, type, data, bytes), struct link *link, int type, const char *data,
    size_t bytes)
API(cuLinkComplete, A_DEVICE, link_complete(link, code, bytes), struct link *link, const void **code, size_t *bytes)
API(cuLinkDestroy, A_DEVICE, (free(link), OK), struct link *link)
API(cuModuleLoadDataEx, A_DEVICE, module_load(module, image), struct module **module, const void *image)
API(cuModuleGetFunction, A_DEVICE, module_function(function, module, name), struct function **function, void *module,
    const char *name)
API(cuFuncGetAttribute, A_DEVICE, function_attribute(value, which, function), int *value, int which, void *function)
API(cuOccupancyMaxActiveBlocksPerMultiprocessor, A_DEVICE, function_occupancy(blocks, function, threads), int *blocks,
    void *function, int threads)
API(cuLaunchKernel, A_DEVICE,
    shared ? NOT_SUPPORTED
           : function_launch(function, (unsigned[]){gx, gy, gz}, (unsigned[]){bx, by, bz}, stream, arguments),
    void *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz, unsigned shared,
    void *stream, void **arguments)

API(cuMemAlloc_v2, AN_UNSAFE_CALL, memory_alloc(REGION_DEVICE, memory, bytes), void **memory, size_t bytes)
API(cuMemAllocManaged, AN_UNSAFE_CALL, memory_alloc(REGION_MANAGED, memory, bytes), void **memory, size_t bytes)
API(cuMemHostAlloc, AN_UNSAFE_CALL, memory_alloc(REGION_PINNED, memory, bytes), void **memory, size_t bytes)
API(cuMemFree_v2, AN_UNSAFE_CALL, memory_free(REGION_DEVICE, memory), void *memory)
API(cuMemFreeHost, AN_UNSAFE_CALL, memory_free(REGION_PINNED, memory), void *memory)
API(cuMemGetInfo_v2, A_DEVICE, memory_info(left, total), size_t *left, size_t *total)
API(cuMemHostRegister_v2, AN_UNSAFE_CALL, memory_register(memory, bytes), void *memory, size_t bytes)
API(cuMemHostUnregister, AN_UNSAFE_CALL, memory_free(REGION_REGISTERED, memory), void *memory)
API(cuMemHostGetDevicePointer_v2, A_DEVICE, memory_device_address(address, memory), void **address, void *memory)
API(cuPointerGetAttributes, THE_DRIVER, pointer_attributes(count, which, values, pointer), unsigned count,
    const int *which, void **values, void *pointer)
API(cuMemGetAddressRange_v2, A_DEVICE, memory_range(base, bytes, address), void **base, size_t *bytes, void *address)
API(cuIpcGetMemHandle, A_DEVICE, ipc_export(handle->bytes, base), struct handle *handle, void *base)
API(cuIpcOpenMemHandle_v2, AN_UNSAFE_CALL, ipc_open(base, handle.bytes), void **base, struct handle handle)
API(cuIpcCloseMemHandle, AN_UNSAFE_CALL, memory_free(REGION_OPENED, base), void *base)
API(cuMemGetHandleForAddressRange, A_DEVICE, dma_buf_export(descriptor, base, bytes, type, flags), int *descriptor,
    void *base, size_t bytes, int type, uint64_t flags)
API(cuMemcpyAsync, A_DEVICE, stream_copy(to, from, bytes, stream), void *to, const void *from, size_t bytes,
    void *stream)
API(cuMemsetD8Async, A_DEVICE, stream_fill(to, value, bytes, stream), void *to, unsigned char value, size_t bytes,
    void *stream)

API(cuMemGetAllocationGranularity, THE_DRIVER, ANSWER(bytes, GRANULARITY), size_t *bytes)
API(cuMemAddressReserve, THE_DRIVER, virtual_reserve(address, bytes, alignment), void **address, size_t bytes,
    size_t alignment)
API(cuMemAddressFree, THE_DRIVER, virtual_unreserve(address, bytes), void *address, size_t bytes)
API(cuMemCreate, THE_DRIVER, virtual_create(physical, bytes, request), struct physical **physical, size_t bytes,
    const struct allocation_request *request)
API(cuMemRetainAllocationHandle, THE_DRIVER, virtual_retain(physical, address), struct physical **physical,
    void *address)
API(cuMemRelease, THE_DRIVER, virtual_release(physical), void *physical)
API(cuMemExportToShareableHandle, THE_DRIVER,
    type == FABRIC_HANDLE ? fabric_export(handle, physical) : virtual_export(handle, physical, type), void *handle,
    void *physical, int type)
API(cuMemImportFromShareableHandle, A_DEVICE,
    type == FABRIC_HANDLE ? fabric_import(physical, handle) : virtual_import(physical, (intptr_t)handle, type),
    struct physical **physical, void *handle, int type)
API(cuMemMap, THE_DRIVER, virtual_map(address, bytes, offset, physical), void *address, size_t bytes, size_t offset,
    void *physical)
API(cuMemSetAccess, THE_DRIVER, virtual_allow(address, bytes, access, count), void *address, size_t bytes,
    const struct access_request *access, size_t count)
API(cuMemUnmap, THE_DRIVER, virtual_unmap(address, bytes), void *address, size_t bytes)

API(cuStreamCreate, A_DEVICE, stream_create(stream, flags), void **stream, unsigned flags)
API(cuStreamDestroy_v2, THE_DRIVER, stream_destroy(stream), void *stream)
API(cuStreamSynchronize, AN_UNSAFE_CALL, stream_finish(stream, true), void *stream)
API(cuStreamQuery, AN_UNSAFE_CALL, stream_finish(stream, false), void *stream)
API(cuStreamBatchMemOp_v2, A_DEVICE, batch(stream, count, entries), void *stream, unsigned count,
    const union batch_entry *entries)
API(cuLaunchHostFunc, A_DEVICE, stream_call(stream, function, argument), void *stream, void (*function)(void *),
    void *argument)
API(cuEventCreate, A_DEVICE, event_create(event, flags), struct event **event, unsigned flags)
API(cuEventDestroy_v2, THE_DRIVER, event_destroy(event), void *event)
API(cuEventRecordWithFlags, THE_DRIVER, event_order(stream, WORK_RECORD, event, flags), void *event, void *stream,
    unsigned flags)
API(cuStreamWaitEvent, THE_DRIVER, event_order(stream, WORK_AWAIT, event, flags), void *stream, void *event,
    unsigned flags)
API(cuEventQuery, THE_DRIVER, capture_check_unsafe_call() ?: event_finish(event, false), void *event)
API(cuEventSynchronize, THE_DRIVER, capture_check_unsafe_call() ?: event_finish(event, true), void *event)
API(cuEventElapsedTime, THE_DRIVER, event_elapsed(time, start, end), float *time, void *start, void *end)

API(cuStreamGetCaptureInfo_v2, THE_DRIVER,
    capture_info(stream, state, id, graph)
        ?: last ? capture_last_node(stream, last, count)
                : OK,
    void *stream, int *state, uint64_t *id, struct graph **graph, struct work ***last, size_t *count)
API(cuGraphAddEventRecordNode, THE_DRIVER, graph_add_record(node, graph, after, count, event), struct work **node,
    struct graph *graph, struct work **after, size_t count, struct event *event)
API(cuGraphAddDependencies, THE_DRIVER, graph_add_edge(graph, from, to, count), struct graph *graph, struct work **from,
    struct work **to, size_t count)
/* As for a graph that allocates memory. */
API(cuGraphRemoveDependencies, THE_DRIVER, INVALID_VALUE, void)
API(cuThreadExchangeStreamCaptureMode, THE_DRIVER, capture_swap_mode(mode), int *mode)
API(cuStreamBeginCapture_v2, A_DEVICE, capture_begin(stream, mode), void *stream, int mode)
API(cuStreamEndCapture, A_DEVICE, capture_end(stream, graph), void *stream, struct graph **graph)
API(cuUserObjectCreate, THE_DRIVER, object_create(object, argument, release, count, flags), struct user_object **object,
    void *argument, void (*release)(void *), unsigned count, unsigned flags)
API(cuGraphRetainUserObject, THE_DRIVER, graph_retain(graph, object, count, flags), void *graph, void *object,
    unsigned count, unsigned flags)
API(cuGraphInstantiateWithFlags, A_DEVICE, graph_instantiate(executable, graph), struct graph **executable, void *graph)
API(cuGraphDestroy, THE_DRIVER, graph_release(graph), void *graph)
API(cuGraphLaunch, A_DEVICE, graph_launch(executable, stream), void *executable, void *stream)
API(cuGraphExecDestroy, THE_DRIVER, graph_release(executable), void *executable)
