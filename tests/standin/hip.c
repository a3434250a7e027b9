/* The stand-in libamdhip64, compiled against AMD's header. STANDIN_HIP_VERSION chooses whose habits it has. */
#include "standin.h"
#include <elf.h>
#include <hip/hip_runtime_api.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/utsname.h>

#if HIP_VERSION_MAJOR >= 6
#include <hip/hip_deprecated.h>
#undef hipGetDeviceProperties
#undef hipDeviceProp_t
#define hipDeviceProp_t hipDeviceProp_tR0000
#endif

#if HIP_VERSION < 50300000
typedef struct user_object *hipUserObject_t;
#endif

#define EXPORT __attribute__((visibility("default")))
/* HIP starts itself, and remembers a thread's last error. */
#define API(name, need, call, ...)                             \
    EXPORT hipError_t name(__VA_ARGS__)                        \
    {                                                          \
        return remember(device_init(0) ?: LOCKED(need, call)); \
    }

const char vendor_name[] = "HIP";
const bool standin_end_publishes = false;
_Thread_local int current_device;
static _Thread_local int last_error;

static hipError_t remember(int status)
{
    if (status)
        last_error = status;
    return status;
}

/* 701 is HIP 7.1. Anything above 714 is what AMD has merged since 7.14.0. */
static int version(void)
{
    return variable("STANDIN_HIP_VERSION", 714);
}

static const char *architecture(void)
{
    return getenv("STANDIN_ARCHITECTURE") ?: "gfx942";
}

unsigned vendor_wave_lanes(void)
{
    return strncmp(architecture(), "gfx9", 4) == 0 ? 64 : 32;
}

/* Only these have an instruction that writes back the L2 cache. */
bool vendor_caches_are_coherent(bool for_flags)
{
    return !for_flags && strcmp(architecture(), "gfx90a") >= 0;
}

bool vendor_passes_hdp(int gpu, int owner)
{
    return gpu != owner && !vendor_caches_are_coherent(false) && !pose_links(gpu, owner);
}

/* A code object's metadata comes before its section headers, which end the file. */
static bool image_holds(const Elf64_Ehdr *image, const char *prefix, const char *name, const char *suffix)
{
    char text[256];
    return memmem(image, image->e_shoff, text, snprintf(text, sizeof text, "%s%s%s", prefix, name, suffix));
}

bool vendor_image_is_valid(const void *image)
{
    const Elf64_Ehdr *header = image;
    char family[sizeof "gfx11"] = "";
    memcpy(family, architecture(), sizeof family - 1);
    return memcmp(image, ELFMAG, SELFMAG) == 0 && header->e_machine == EM_AMDGPU && header->e_type == ET_DYN &&
           (image_holds(image, "amdgcn-amd-amdhsa--", architecture(), "") ||
            (version() >= 604 && image_holds(image, "amdgcn-amd-amdhsa--", family, "-generic")));
}

bool vendor_image_has(const void *image, const char *kernel)
{
    return image_holds(image, "", kernel, ".kd");
}

static int device_attribute(int *value, hipDeviceAttribute_t attribute, int device)
{
    enum { VIRTUAL_MEMORY_SUPPORTED = 89 };
    PASS(device_check(device));
    if (attribute == hipDeviceAttributeWarpSize)
        return ANSWER(value, vendor_wave_lanes());
    if (attribute == hipDeviceAttributeMultiprocessorCount)
        return ANSWER(value, PROCESSORS);
    if (attribute == hipDeviceAttributeCanUseStreamWaitValue)
        return ANSWER(value, 1);
    /* This one gives a pointer, which is null where the kernel driver maps no registers. */
    if (attribute == hipDeviceAttributeHdpMemFlushCntl)
        return ANSWER((uint32_t **)value, fails("hdp") ? NULL : &hdp_registers[device]);
    REQUIRE((int)attribute == VIRTUAL_MEMORY_SUPPORTED && version() >= 600, INVALID_VALUE);
    return ANSWER(value, version() >= 601 && !fails("virtual_memory"));
}

static int device_properties(hipDeviceProp_t *properties, int device)
{
    memset(properties, 0x55, sizeof *properties);
    snprintf(properties->gcnArchName, sizeof properties->gcnArchName, "%s%s", architecture(),
             vendor_wave_lanes() == 64 ? ":sramecc+:xnack-" : "");
    return device_name(properties->name, sizeof properties->name, device);
}

static int alloc_special(void **memory, size_t bytes, unsigned flags)
{
    enum { UNCACHED = 3 };
    REQUIRE(flags == hipDeviceMallocFinegrained || (flags == UNCACHED && version() >= 507), INVALID_VALUE);
    PASS(memory_alloc(REGION_DEVICE, memory, bytes));
    if (!fails("uncached"))
        memory_make_uncached();
    return OK;
}

static int alloc_pinned(void **memory, size_t bytes, unsigned flags)
{
    REQUIRE(flags == (hipHostMallocPortable | hipHostMallocMapped | hipHostMallocCoherent), INVALID_VALUE);
    return memory_alloc(REGION_PINNED, memory, bytes);
}

/* Version 6 renamed the first field, renumbered its values, and stopped refusing unknown pointers. */
static int pointer_attributes(hipPointerAttribute_t *attributes, const void *pointer)
{
    const struct region *region = region_at(pointer);
    memset(attributes, 0, sizeof *attributes);
    if (!region)
        return version() >= 600 ? OK : INVALID_VALUE;
    int type = (region->kind != REGION_PINNED && region->kind != REGION_REGISTERED) + (version() >= 600);
    memcpy(attributes, &type, sizeof type);
    attributes->device = region->device;
    attributes->devicePointer = (void *)pointer;
    return ANSWER(&attributes->isManaged, region->kind == REGION_MANAGED);
}

static int pointer_attribute(void *value, hipPointer_attribute attribute, const void *pointer)
{
    REQUIRE(attribute == HIP_POINTER_ATTRIBUTE_BUFFER_ID && region_at(pointer), INVALID_VALUE);
    return ANSWER((uint32_t *)value, region_at(pointer)->id);
}

static int open_handle(void **base, const hipIpcMemHandle_t *handle, unsigned flags)
{
    REQUIRE(flags == (version() >= 600), INVALID_VALUE);
    return ipc_open(base, handle->reserved);
}

static int copy(void *to, const void *from, size_t bytes, hipMemcpyKind kind, void *stream)
{
    REQUIRE(kind == hipMemcpyDefault || (kind == hipMemcpyHostToDevice && region_at(to)) ||
                (kind == hipMemcpyDeviceToHost && region_at(from)),
            INVALID_VALUE);
    return stream_copy(to, from, bytes, stream);
}

/* The request has the layout of version 6, whatever the header's. */
static int create_physical(void *physical, size_t bytes, const void *request)
{
    enum { UNCACHED = 0x40000000 };
    struct allocation_request own;
    memcpy(&own, request, sizeof own);
    REQUIRE(version() >= (own.handle_types ? 602 : 601), NOT_SUPPORTED);
    bool uncached = own.type == UNCACHED && version() >= 701;
    own.type = uncached ? hipMemAllocationTypePinned : own.type;
    PASS(virtual_create(physical, bytes, &own));
    if (uncached && version() >= 714)
        memory_make_uncached();
    return OK;
}

/* The real one follows a null pointer for other memory, and for long did not count the new handle. */
static int retain_physical(struct physical **physical, void *address)
{
    if (region_at(address) && region_at(address)->kind != REGION_MAPPED) {
        report_rule(__func__, "virtual memory");
        abort();
    }
    PASS(virtual_retain(physical, address));
    return version() < 714 ? virtual_release(*physical) : OK;
}

static int release_physical(struct physical *physical)
{
    if (virtual_release(physical))
        abort();
    return OK;
}

/* With a Linux before 6.8, sharing virtual memory moves it to the host. Nothing says so. */
static int allow(void *address, size_t bytes, const hipMemAccessDesc *access)
{
    struct utsname system;
    uname(&system);
    bool stays_on_the_gpu = strverscmp(system.release, "6.8") >= 0 || getenv("NCCL_CUMEM_ENABLE");
    REQUIRE(stays_on_the_gpu, NOT_SUPPORTED);
    /* These releases check the size against the reservation's mappings in an order of their own, whatever the address.
     */
    const struct region *range = reservation_at(address);
    for (const struct region *other = first_mapping(address); other && version() >= 700 && version() < 714;
         other = other->next)
        if (other->kind == REGION_MAPPED && reservation_at(other->base) == range)
            REQUIRE(other->bytes == bytes, INVALID_VALUE);
    return virtual_allow(address, bytes,
                         &(struct access_request){access->location.type, access->location.id, access->flags}, 1);
}

static int access_of(unsigned long long *flags, const hipMemLocation *location, void *address)
{
    const struct region *region = region_at(address);
    REQUIRE(version() >= 601 && (int)location->type == hipMemLocationTypeDevice, INVALID_VALUE);
    if (!region || region->kind != REGION_MAPPED)
        return INVALID_VALUE;
    return ANSWER(flags, region->allowed >> location->id & 1 ? hipMemAccessFlagsProtReadWrite : 0);
}

/* The real one would run it at once, outside the graph. */
static int word(void *stream, enum work_kind kind, void *address, size_t bytes, uint64_t value, unsigned flags,
                uint64_t mask)
{
    int capturing;
    PASS(capture_info(stream, &capturing, NULL, NULL));
    REQUIRE(!capturing, CAPTURE_UNSUPPORTED);
    static const enum comparison by_flags[] = {
        [hipStreamWaitValueGte] = AT_LEAST, [hipStreamWaitValueEq] = EQUAL, [hipStreamWaitValueAnd] = ANY_BIT};
    REQUIRE(kind == WORK_WAIT ? flags < sizeof by_flags / sizeof *by_flags : !flags, INVALID_VALUE);
    REQUIRE(mask == (bytes == 8 ? UINT64_MAX : UINT32_MAX), NOT_SUPPORTED);
    return stream_word(stream, kind, address, bytes, value, by_flags[flags]);
}

/* A capturing stream shows one last node, which is an event that it has just recorded. */
static int capture_state(hipStream_t stream, void *state, void *id, void *graph, const hipGraphNode_t **last,
                         size_t *count)
{
    static _Thread_local hipGraphNode_t node;
    PASS(capture_info(stream, state, id, graph));
    bool capturing = *(int *)state;
    if (count)
        *count = capturing;
    if (!last || !capturing)
        return OK;
    *last = &node;
    node = (hipGraphNode_t)event_new(((struct stream *)stream)->device, false);
    return event_order(stream, WORK_RECORD, (struct event *)node, false);
}

/* The new node joins the lane of the one before it. */
static int add_event_node(hipGraphNode_t *node, void *graph, const hipGraphNode_t *after, size_t count,
                          enum work_kind kind, void *event)
{
    REQUIRE(count == 1, NOT_SUPPORTED);
    struct stream *stream = ((struct event *)after[0])->recorder;
    REQUIRE(stream->capture == graph, NOT_SUPPORTED);
    *node = after[0];
    return event_order(stream, kind, event, true);
}

static int set_last_nodes(void *stream, const hipGraphNode_t *nodes, size_t count, unsigned flags)
{
    REQUIRE(count == 1, NOT_SUPPORTED);
    struct event *node = (struct event *)nodes[0];
    if (flags == hipStreamAddCaptureDependencies)
        return event_order(stream, WORK_AWAIT, node, false);
    REQUIRE(node->recorder == stream && flags == hipStreamSetCaptureDependencies, NOT_SUPPORTED);
    return OK;
}

/* Ending the capture would go from each stream to its children until the stack overflows. Later releases than 6.2
 * guard against some of these cycles. */
static int wait_for_event(void *stream, struct event *event)
{
    struct stream *found;
    PASS(event_order(stream, WORK_AWAIT, event, false));
    PASS(stream_find(stream, &found));
    if (capture_adopt(found, event)) {
        report_rule(__func__, "forked streams of a capture do not wait for each other");
        abort();
    }
    return OK;
}

EXPORT const char *hipGetErrorString(hipError_t status)
{
    return status_text(status);
}

EXPORT hipError_t hipGetLastError(void)
{
    hipError_t status = last_error;
    last_error = OK;
    return status;
}

EXPORT hipError_t hipRuntimeGetVersion(int *number)
{
    return ANSWER(number, version() / 100 * 10000000 + version() % 100 * 100000);
}

static int link_between(int device, int peer, uint32_t *type, uint32_t *hops)
{
    enum { PCIE = 2, XGMI = 4 };
    int linked;
    PASS(device_is_linked(&linked, device, peer));
    *hops = linked ? 1 : 2;
    return ANSWER(type, linked ? XGMI : PCIE);
}

API(hipInit, THE_DRIVER, device_init(flags), unsigned flags)
API(hipGetDeviceCount, THE_DRIVER, ANSWER(count, device_count()), int *count)
API(hipDeviceGetName, THE_DRIVER, device_name(name, bytes, device), char *name, int bytes, hipDevice_t device)
API(hipDeviceGetPCIBusId, THE_DRIVER, device_bus_id(id, bytes, device), char *id, int bytes, int device)
API(hipDeviceGetUuid, THE_DRIVER, device_uuid(uuid->bytes, device), hipUUID *uuid, hipDevice_t device)
API(hipDeviceTotalMem, THE_DRIVER, device_check(device) ?: ANSWER(bytes, memory_total()), size_t *bytes,
    hipDevice_t device)
API(hipDeviceGetAttribute, THE_DRIVER, device_attribute(value, which, device), int *value, hipDeviceAttribute_t which,
    int device)
API(hipGetDeviceProperties, THE_DRIVER, device_properties(properties, device), hipDeviceProp_t *properties, int device)
API(hipExtGetLinkTypeAndHopCount, THE_DRIVER, link_between(device, peer, type, hops), int device, int peer,
    uint32_t *type, uint32_t *hops)
API(hipDeviceCanAccessPeer, THE_DRIVER, device_can_access(can, device, peer), int *can, int device, int peer)
API(hipGetDevice, THE_DRIVER, ANSWER(device, current_device), int *device)
API(hipSetDevice, THE_DRIVER, device_check(device) ?: ANSWER(&current_device, device), int device)
API(hipDeviceEnablePeerAccess, A_DEVICE, device_enable_peer(peer, flags), int peer, unsigned flags)

API(hipModuleLoadData, A_DEVICE, module_load((void *)module, image), hipModule_t *module, const void *image)
API(hipModuleGetFunction, A_DEVICE, module_function((void *)function, (void *)module, name), hipFunction_t *function,
    hipModule_t module, const char *name)
API(hipFuncGetAttribute, A_DEVICE, function_attribute(value, which, (void *)function), int *value,
    hipFunction_attribute which, hipFunction_t function)
API(hipModuleOccupancyMaxActiveBlocksPerMultiprocessor, A_DEVICE,
    shared ? NOT_SUPPORTED : function_occupancy(blocks, (void *)function, threads), int *blocks, hipFunction_t function,
    int threads, size_t shared)
API(hipModuleLaunchKernel, A_DEVICE,
    shared || extra
        ? NOT_SUPPORTED
        : function_launch((void *)function, (unsigned[]){gx, gy, gz}, (unsigned[]){bx, by, bz}, stream, arguments),
    hipFunction_t function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by, unsigned bz,
    unsigned shared, hipStream_t stream, void **arguments, void **extra)

API(hipMalloc, AN_UNSAFE_CALL, memory_alloc(REGION_DEVICE, memory, bytes), void **memory, size_t bytes)
API(hipExtMallocWithFlags, AN_UNSAFE_CALL, alloc_special(memory, bytes, flags), void **memory, size_t bytes,
    unsigned flags)
API(hipMallocManaged, AN_UNSAFE_CALL,
    flags != hipMemAttachGlobal ? INVALID_VALUE : memory_alloc(REGION_MANAGED, memory, bytes), void **memory,
    size_t bytes, unsigned flags)
API(hipHostMalloc, AN_UNSAFE_CALL, alloc_pinned(memory, bytes, flags), void **memory, size_t bytes, unsigned flags)
API(hipFree, AN_UNSAFE_CALL, memory_free(REGION_DEVICE, memory), void *memory)
API(hipHostFree, AN_UNSAFE_CALL, memory_free(REGION_PINNED, memory), void *memory)
API(hipMemGetInfo, A_DEVICE, memory_info(left, total), size_t *left, size_t *total)
API(hipHostRegister, AN_UNSAFE_CALL,
    flags != (hipHostRegisterPortable | hipHostRegisterMapped) ? INVALID_VALUE : memory_register(memory, bytes),
    void *memory, size_t bytes, unsigned flags)
API(hipHostUnregister, AN_UNSAFE_CALL, memory_free(REGION_REGISTERED, memory), void *memory)
API(hipHostGetDevicePointer, A_DEVICE, flags ? INVALID_VALUE : memory_device_address(address, memory), void **address,
    void *memory, unsigned flags)
API(hipPointerGetAttributes, A_DEVICE, pointer_attributes(attributes, pointer), hipPointerAttribute_t *attributes,
    const void *pointer)
API(hipPointerGetAttribute, A_DEVICE, pointer_attribute(value, which, pointer), void *value, hipPointer_attribute which,
    hipDeviceptr_t pointer)
API(hipMemGetAddressRange, A_DEVICE, memory_range(base, bytes, address), hipDeviceptr_t *base, size_t *bytes,
    hipDeviceptr_t address)
API(hipIpcGetMemHandle, A_DEVICE, ipc_export(handle->reserved, base), hipIpcMemHandle_t *handle, void *base)
API(hipIpcOpenMemHandle, AN_UNSAFE_CALL, open_handle(base, &handle, flags), void **base, hipIpcMemHandle_t handle,
    unsigned flags)
API(hipIpcCloseMemHandle, AN_UNSAFE_CALL, memory_free(REGION_OPENED, base), void *base)
API(hipMemcpy, AN_UNSAFE_CALL, copy(to, from, bytes, kind, NULL) ?: stream_finish(NULL, true), void *to,
    const void *from, size_t bytes, hipMemcpyKind kind)
API(hipMemcpyAsync, A_DEVICE, copy(to, from, bytes, kind, stream), void *to, const void *from, size_t bytes,
    hipMemcpyKind kind, hipStream_t stream)
API(hipMemsetD8Async, A_DEVICE, stream_fill(to, value, bytes, stream), hipDeviceptr_t to, unsigned char value,
    size_t bytes, hipStream_t stream)

API(hipMemGetAllocationGranularity, A_DEVICE,
    !request || option != hipMemAllocationGranularityRecommended ? INVALID_VALUE : ANSWER(bytes, GRANULARITY),
    size_t *bytes, const hipMemAllocationProp *request, hipMemAllocationGranularity_flags option)
API(hipMemAddressReserve, A_DEVICE, wanted || flags ? INVALID_VALUE : virtual_reserve(address, bytes, alignment),
    void **address, size_t bytes, size_t alignment, void *wanted, unsigned long long flags)
API(hipMemAddressFree, A_DEVICE, virtual_unreserve(address, bytes), void *address, size_t bytes)
API(hipMemCreate, A_DEVICE, flags ? INVALID_VALUE : create_physical(physical, bytes, request),
    hipMemGenericAllocationHandle_t *physical, size_t bytes, const hipMemAllocationProp *request,
    unsigned long long flags)
API(hipMemRetainAllocationHandle, A_DEVICE, retain_physical((void *)physical, address),
    hipMemGenericAllocationHandle_t *physical, void *address)
API(hipMemRelease, A_DEVICE, release_physical((void *)physical), hipMemGenericAllocationHandle_t physical)
API(hipMemExportToShareableHandle, A_DEVICE,
    flags ? INVALID_VALUE : (version() == 714 ? virtual_lend : virtual_export)(descriptor, (void *)physical, type),
    void *descriptor, hipMemGenericAllocationHandle_t physical, hipMemAllocationHandleType type,
    unsigned long long flags)
API(hipMemImportFromShareableHandle, A_DEVICE,
    virtual_import((void *)physical, version() >= 701 ? (intptr_t)descriptor : *(int *)descriptor, type),
    hipMemGenericAllocationHandle_t *physical, void *descriptor, hipMemAllocationHandleType type)
API(hipMemMap, A_DEVICE, flags ? INVALID_VALUE : virtual_map(address, bytes, offset, (void *)physical), void *address,
    size_t bytes, size_t offset, hipMemGenericAllocationHandle_t physical, unsigned long long flags)
API(hipMemSetAccess, A_DEVICE, count != 1 ? NOT_SUPPORTED : allow(address, bytes, access), void *address, size_t bytes,
    const hipMemAccessDesc *access, size_t count)
API(hipMemGetAccess, A_DEVICE, access_of(flags, location, address), unsigned long long *flags,
    const hipMemLocation *location, void *address)
API(hipMemUnmap, A_DEVICE, device_synchronize() ?: virtual_unmap(address, bytes), void *address, size_t bytes)

API(hipStreamCreate, A_DEVICE, stream_create((void *)stream, 0), hipStream_t *stream)
API(hipStreamCreateWithFlags, A_DEVICE, stream_create((void *)stream, flags), hipStream_t *stream, unsigned flags)
API(hipExtStreamCreateWithCUMask, A_DEVICE, !words || !mask ? INVALID_VALUE : stream_create((void *)stream, 0),
    hipStream_t *stream, uint32_t words, const uint32_t *mask)
API(hipStreamDestroy, A_DEVICE, stream_destroy(stream), hipStream_t stream)
API(hipStreamSynchronize, AN_UNSAFE_CALL, stream_finish(stream, true), hipStream_t stream)
API(hipStreamQuery, AN_UNSAFE_CALL, stream_finish(stream, false), hipStream_t stream)
API(hipStreamWaitValue32, A_DEVICE, word(stream, WORK_WAIT, address, 4, value, flags, mask), hipStream_t stream,
    void *address, uint32_t value, unsigned flags, uint32_t mask)
API(hipStreamWaitValue64, A_DEVICE, word(stream, WORK_WAIT, address, 8, value, flags, mask), hipStream_t stream,
    void *address, uint64_t value, unsigned flags, uint64_t mask)
API(hipStreamWriteValue32, A_DEVICE, word(stream, WORK_WRITE, address, 4, value, flags, UINT32_MAX), hipStream_t stream,
    void *address, uint32_t value, unsigned flags)
API(hipStreamWriteValue64, A_DEVICE, word(stream, WORK_WRITE, address, 8, value, flags, UINT64_MAX), hipStream_t stream,
    void *address, uint64_t value, unsigned flags)
API(hipLaunchHostFunc, A_DEVICE, stream_call(stream, function, argument), hipStream_t stream, hipHostFn_t function,
    void *argument)
API(hipEventCreateWithFlags, A_DEVICE,
    flags & ~hipEventDisableTiming ? INVALID_VALUE : event_create((void *)event, flags), hipEvent_t *event,
    unsigned flags)
API(hipEventDestroy, A_DEVICE, event_destroy((void *)event), hipEvent_t event)
API(hipEventRecord, A_DEVICE, event_order(stream, WORK_RECORD, (void *)event, false), hipEvent_t event,
    hipStream_t stream)
API(hipStreamWaitEvent, A_DEVICE, flags ? INVALID_VALUE : wait_for_event(stream, (void *)event), hipStream_t stream,
    hipEvent_t event, unsigned flags)
API(hipEventQuery, AN_UNSAFE_CALL, event_finish((void *)event, false), hipEvent_t event)
API(hipEventSynchronize, AN_UNSAFE_CALL, event_finish((void *)event, true), hipEvent_t event)
API(hipEventElapsedTime, A_DEVICE, event_elapsed(time, (void *)start, (void *)end), float *time, hipEvent_t start,
    hipEvent_t end)

API(hipStreamGetCaptureInfo_v2, A_DEVICE, capture_state(stream, state, id, graph, last, count), hipStream_t stream,
    hipStreamCaptureStatus *state, unsigned long long *id, hipGraph_t *graph, const hipGraphNode_t **last,
    size_t *count)
API(hipThreadExchangeStreamCaptureMode, A_DEVICE, capture_swap_mode((int *)mode), hipStreamCaptureMode *mode)
API(hipStreamBeginCapture, A_DEVICE, capture_begin(stream, mode), hipStream_t stream, hipStreamCaptureMode mode)
API(hipStreamEndCapture, A_DEVICE, capture_end(stream, (void *)graph), hipStream_t stream, hipGraph_t *graph)
API(hipGraphAddEventRecordNode, A_DEVICE, add_event_node(node, graph, after, count, WORK_RECORD, event),
    hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, hipEvent_t event)
API(hipGraphAddEventWaitNode, A_DEVICE, add_event_node(node, graph, after, count, WORK_AWAIT, event),
    hipGraphNode_t *node, hipGraph_t graph, const hipGraphNode_t *after, size_t count, hipEvent_t event)
API(hipStreamUpdateCaptureDependencies, A_DEVICE, set_last_nodes(stream, nodes, count, flags), hipStream_t stream,
    hipGraphNode_t *nodes, size_t count, unsigned flags)
API(hipUserObjectCreate, A_DEVICE, object_create((void *)object, argument, release, count, flags),
    hipUserObject_t *object, void *argument, hipHostFn_t release, unsigned count, unsigned flags)
API(hipGraphRetainUserObject, A_DEVICE, graph_retain((void *)graph, (void *)object, count, flags), hipGraph_t graph,
    hipUserObject_t object, unsigned count, unsigned flags)
API(hipGraphInstantiateWithFlags, A_DEVICE,
    flags ? INVALID_VALUE : graph_instantiate((void *)executable, (void *)graph), hipGraphExec_t *executable,
    hipGraph_t graph, unsigned long long flags)
API(hipGraphDestroy, A_DEVICE, graph_release((void *)graph), hipGraph_t graph)
API(hipGraphLaunch, A_DEVICE, graph_launch((void *)executable, stream), hipGraphExec_t executable, hipStream_t stream)
API(hipGraphExecDestroy, A_DEVICE, graph_release((void *)executable), hipGraphExec_t executable)
