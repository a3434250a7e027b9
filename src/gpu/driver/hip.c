/* AMD's HIP runtime, versions 5 to 7. The numbers and structures are those of hip_runtime_api.h.
 * HIP has a current device where CUDA has a context, so a context here is the ordinal plus one. */
#include "gpu/driver/driver.h"
#include <fcntl.h>
#include <sys/utsname.h>
#include <unistd.h>

#define VERSION(major, minor) ((major) * 10000000 + (minor) * 100000)

/* hipDeviceProp_t as it was before version 6, which keeps that form under the old symbol. */
struct device_properties {
    char before[396];
    char architecture[256]; /* such as "gfx942:sramecc+:xnack-" */
    _Alignas(8) char after[368];
};

struct pointer_attributes {
    int type, ordinal;
    void *device_address, *host_address;
    int managed;
    unsigned flags;
};

typedef int add_event_node(void **node, void *graph, void **after, size_t count, void *event);

static int version;

static struct {
    ENTRY(version, int *version);
    ENTRY(properties, void *properties, int ordinal);
    ENTRY(attribute, int *value, int attribute, int ordinal);
    ENTRY(uuid, uint8_t *uuid, int ordinal);
    ENTRY(link_type, int ordinal, int peer, uint32_t *type, uint32_t *hops);
    ENTRY(set_device, int ordinal);
    ENTRY(enable_peer, int ordinal, unsigned flags);
    ENTRY(alloc_special, void **memory, size_t bytes, unsigned flags);
    ENTRY(alloc_pinned, void **memory, size_t bytes, unsigned flags);
    ENTRY(pointer_attributes, struct pointer_attributes *attributes, const void *pointer);
    ENTRY(pointer_attribute, void *value, int attribute, const void *pointer);
    ENTRY(ipc_open, void **base, struct ipc_handle handle, unsigned flags);
    ENTRY(copy, void *to, const void *from, size_t bytes, int direction, void *stream);
    ENTRY(virtual_access, uint64_t *flags, const struct virtual_access *location, const void *address);
    ENTRY(virtual_export, int *descriptor, physical_handle handle, int type, uint64_t flags);
    ENTRY(virtual_import, physical_handle *handle, void *descriptor, int type);
    ENTRY(wait_64, void *stream, void *address, uint64_t value, unsigned flags, uint64_t mask);
    ENTRY(write_64, void *stream, void *address, uint64_t value, unsigned flags);
    ENTRY(wait_32, void *stream, void *address, uint32_t value, unsigned flags, uint32_t mask);
    ENTRY(write_32, void *stream, void *address, uint32_t value, unsigned flags);
    ENTRY(event_destroy, void *event);
    ENTRY(event_record, void *event, void *stream);
    ENTRY(event_wait, void *stream, void *event, unsigned flags);
    ENTRY(add_record_node, void **node, void *graph, void **after, size_t count, void *event);
    ENTRY(add_wait_node, void **node, void *graph, void **after, size_t count, void *event);
    ENTRY(set_last_nodes, void *stream, void **nodes, size_t count, unsigned flags);
} hip = {
    .version = {"hipRuntimeGetVersion"},
    .properties = {"hipGetDeviceProperties"},
    .attribute = {"hipDeviceGetAttribute"},
    .uuid = {"hipDeviceGetUuid"},
    .link_type = {"hipExtGetLinkTypeAndHopCount"},
    .set_device = {"hipSetDevice"},
    .enable_peer = {"hipDeviceEnablePeerAccess"},
    .alloc_special = {"hipExtMallocWithFlags"},
    .alloc_pinned = {"hipHostMalloc"},
    .pointer_attributes = {"hipPointerGetAttributes"},
    .pointer_attribute = {"hipPointerGetAttribute"},
    .ipc_open = {"hipIpcOpenMemHandle"},
    .copy = {"hipMemcpyAsync"},
    .virtual_access = {"hipMemGetAccess"},
    .virtual_export = {"hipMemExportToShareableHandle"},
    .virtual_import = {"hipMemImportFromShareableHandle"},
    .wait_64 = {"hipStreamWaitValue64"},
    .write_64 = {"hipStreamWriteValue64"},
    .wait_32 = {"hipStreamWaitValue32"},
    .write_32 = {"hipStreamWriteValue32"},
    .event_destroy = {"hipEventDestroy"},
    .event_record = {"hipEventRecord"},
    .event_wait = {"hipStreamWaitEvent"},
    .add_record_node = {"hipGraphAddEventRecordNode"},
    .add_wait_node = {"hipGraphAddEventWaitNode"},
    .set_last_nodes = {"hipStreamUpdateCaptureDependencies"},
};

static void prepare(void *library)
{
    driver_resolve(library, &hip, sizeof hip);
    hip_driver.explain = dlsym(library, "hipGetErrorString");
    hip_driver.forget_error = dlsym(library, "hipGetLastError");
    INVOKE(hip.version, &version);
}

/* Consumer GPUs have no serial number, and the partitions of a GPU share one. Their bus addresses differ. */
static int device_uuid(uint8_t *uuid, int ordinal)
{
    char bus_id[17] = "";
    TRY_STATUS(INVOKE(hip.uuid, uuid, ordinal));
    TRY_STATUS(INVOKE(hip_driver.entries.device_bus_id, bus_id, sizeof bus_id - 1, ordinal));
    uint64_t halves[2];
    memcpy(halves, uuid, sizeof halves);
    for (const char *letter = bus_id; *letter; letter++)
        halves[1] = hash_mix(halves[1], *letter);
    memcpy(uuid, halves, sizeof halves);
    return 0;
}

/* Before 6.2 it cannot be exported. Many kernels before Linux 6.8 move it to the host once another GPU has access. */
static bool virtual_memory_serves(void)
{
    const char *wanted = getenv("NCCL_CUMEM_ENABLE");
    struct utsname system;
    if (version < VERSION(6, 2))
        return false;
    if (wanted && *wanted && *wanted != '-')
        return strcmp(wanted, "0") != 0;
    return uname(&system) == 0 && strverscmp(system.release, "6.8") >= 0;
}

static int describe(struct gpu_properties *properties, int ordinal)
{
    enum { PROCESSORS = 63, WAVE_LANES = 87, VIRTUAL_MEMORY = 89, HDP_FLUSH_REGISTER = 10005, STREAM_VALUES = 10013 };
    struct device_properties all = {0};
    int virtual_memory = 0, stream_values = 0;
    TRY_STATUS(INVOKE(hip.properties, &all, ordinal));
    TRY_STATUS(INVOKE(hip.attribute, &properties->processors, PROCESSORS, ordinal));
    TRY_STATUS(INVOKE(hip.attribute, &properties->wave_lanes, WAVE_LANES, ordinal));
    TRY_STATUS(INVOKE(hip.attribute, &stream_values, STREAM_VALUES, ordinal));
    if (virtual_memory_serves())
        TRY_STATUS(INVOKE(hip.attribute, &virtual_memory, VIRTUAL_MEMORY, ordinal));
    const char *name = all.architecture;
    snprintf(properties->architecture, sizeof properties->architecture, "%.*s", (int)strcspn(name, ":"), name);
    properties->virtual_memory = virtual_memory;
    /* From 7.1, hipMemCreate accepts a request for uncached memory, but it gives cached memory until 7.14. */
    properties->virtual_flags = virtual_memory && version >= VERSION(7, 14);
    /* hipMemRetainAllocationHandle crashes on other memory, and in most releases does not count the new handle. */
    properties->virtual_retain = false;
    /* hipMemSetAccess compares its size with those of the reservation's mappings, whichever the address names. */
    properties->virtual_one_size = version >= VERSION(7, 0) && version < VERSION(7, 14);
    properties->prefers_ipc = true;
    properties->generic_targets = version >= VERSION(6, 4);
    /* Only gfx90a and the later gfx9 have a fence that writes back the L2 cache. */
    properties->incoherent = strcmp(name, "gfx90a") < 0;
    if (properties->incoherent)
        TRY_STATUS(INVOKE(hip.attribute, (int *)&properties->hdp, HDP_FLUSH_REGISTER, ordinal));
    /* hipExtMallocWithFlags falls back to ordinary memory where a GPU has no other pool, as gfx120x may not. */
    properties->may_cache_flags = true;
    properties->stream_values = stream_values;
    properties->captures_stream_values = false;
    return 0;
}

static int are_linked(int *linked, int ordinal, int peer)
{
    enum { XGMI = 4 }; /* of hsa_ext_amd.h */
    uint32_t type = 0, hops;
    TRY_STATUS(INVOKE(hip.link_type, ordinal, peer, &type, &hops));
    *linked = type == XGMI;
    return 0;
}

static int device_context(void **context, int ordinal)
{
    *context = (void *)((intptr_t)ordinal + 1);
    return 0;
}

static int get_context(void **context)
{
    int ordinal = 0;
    TRY_STATUS(INVOKE(hip_driver.entries.context_ordinal, &ordinal));
    return device_context(context, ordinal);
}

static int set_context(void *context)
{
    return INVOKE(hip.set_device, (intptr_t)context - 1);
}

static int enable_peer(void *context, unsigned flags)
{
    return INVOKE(hip.enable_peer, (intptr_t)context - 1, flags);
}

enum { FINE_GRAINED = 1, UNCACHED = 3 };

/* Ordinary device memory is coherent with other GPUs only between kernels. */
static int alloc_flags(void **memory, size_t bytes)
{
    return INVOKE(hip.alloc_special, memory, bytes, version >= VERSION(5, 7) ? UNCACHED : FINE_GRAINED);
}

static int alloc_fine_grained(void **memory, size_t bytes)
{
    return INVOKE(hip.alloc_special, memory, bytes, FINE_GRAINED);
}

static int alloc_pinned(void **memory, size_t bytes, unsigned flags)
{
    enum { COHERENT = 0x40000000 };
    return INVOKE(hip.alloc_pinned, memory, bytes, flags | COHERENT);
}

static bool is_virtual(const void *pointer, int ordinal)
{
    enum { ON_DEVICE = 1 };
    uint64_t flags;
    if (version < VERSION(6, 1))
        return false;
    int status = INVOKE(hip.virtual_access, &flags, &(struct virtual_access){ON_DEVICE, ordinal}, pointer);
    if (status)
        hip_driver.forget_error();
    return !status;
}

/* An unknown pointer is an error before version 6, and has no device address from then on. */
static int pointer_info(struct pointer_info *info, const void *pointer)
{
    enum { BUFFER_ID = 7 };
    struct pointer_attributes attributes = {0};
    if (INVOKE(hip.pointer_attributes, &attributes, pointer) || !attributes.device_address) {
        hip_driver.forget_error();
        return 0;
    }
    bool on_host = attributes.type == (version >= VERSION(6, 0) ? 1 : 0);
    info->kind = attributes.managed ? MEMORY_MANAGED : on_host ? MEMORY_PINNED : MEMORY_DEVICE;
    info->ordinal = attributes.ordinal;
    info->device_address = attributes.device_address;
    info->exportable = info->kind == MEMORY_DEVICE && !is_virtual(pointer, info->ordinal);
    TRY_STATUS(INVOKE(hip_driver.entries.address_range, &info->base, &info->bytes, info->device_address));
    return INVOKE(hip.pointer_attribute, &info->id, BUFFER_ID, pointer);
}

/* The one flag that is accepted changed its value. */
static int ipc_open(void **base, struct ipc_handle handle, unsigned flags)
{
    return INVOKE(hip.ipc_open, base, handle, version >= VERSION(6, 0) ? flags : 0);
}

static int copy(void *to, const void *from, size_t bytes, void *stream)
{
    enum { ANY_DIRECTION = 4 };
    return INVOKE(hip.copy, to, from, bytes, ANY_DIRECTION, stream);
}

static int virtual_create_flags(physical_handle *handle, size_t bytes, const struct virtual_properties *properties,
                                uint64_t flags)
{
    enum { TYPE_UNCACHED = 0x40000000 };
    struct virtual_properties uncached = *properties;
    uncached.type = TYPE_UNCACHED;
    return INVOKE(hip_driver.entries.virtual_create, handle, bytes, &uncached, flags);
}

/* Release 7.14.0 gives out a descriptor that it goes on using, and so gives the same one twice. */
static int virtual_export(int *descriptor, physical_handle handle, int type, uint64_t flags)
{
    int again;
    TRY_STATUS(INVOKE(hip.virtual_export, descriptor, handle, type, flags));
    if (INVOKE(hip.virtual_export, &again, handle, type, flags))
        hip_driver.forget_error();
    else if (again != *descriptor)
        close(again);
    else if ((*descriptor = fcntl(again, F_DUPFD_CLOEXEC, 0)) < 0)
        return STATUS_OUT_OF_MEMORY;
    return 0;
}

/* Before 7.1, the argument points to the descriptor. */
static int virtual_import(physical_handle *handle, void *descriptor, int type)
{
    int number = (intptr_t)descriptor;
    return INVOKE(hip.virtual_import, handle, version >= VERSION(7, 1) ? descriptor : &number, type);
}

static int stream_value(void *stream, const struct stream_value *value)
{
    void *address = value->device_address;
    if (value->action == VALUE_WRITE)
        return value->wide ? INVOKE(hip.write_64, stream, address, value->value, 0)
                           : INVOKE(hip.write_32, stream, address, value->value, 0);
    return value->wide ? INVOKE(hip.wait_64, stream, address, value->value, value->action, UINT64_MAX)
                       : INVOKE(hip.wait_32, stream, address, value->value, value->action, UINT32_MAX);
}

/* HIP would run these at once on a capturing stream, and leave them out of the graph. */
static int stream_values(void *stream, const struct stream_value *values, size_t count)
{
    int capturing = 0;
    TRY_STATUS(INVOKE(hip_driver.entries.capture_info, stream, &capturing, NULL, NULL, NULL, NULL));
    if (capturing)
        return STATUS_NOT_SUPPORTED;
    for (size_t i = 0; i < count; i++)
        TRY_STATUS(stream_value(stream, &values[i]));
    return 0;
}

/* Most versions have no flag for an external event, so its node is added to the capture by hand. */
static int capture_event_node(void *stream, add_event_node *add, void *event)
{
    enum { REPLACE = 1 };
    int capturing = 0;
    void *graph = NULL, **last = NULL, *node = NULL;
    size_t count = 0;
    TRY_STATUS(INVOKE(hip_driver.entries.capture_info, stream, &capturing, NULL, &graph, &last, &count));
    TRY_STATUS(add && capturing ? add(&node, graph, last, count, event) : STATUS_NOT_SUPPORTED);
    return INVOKE(hip.set_last_nodes, stream, &node, 1, REPLACE);
}

/* In a capture, hipStreamWaitEvent makes the stream a child of the event's. Two forks that wait for each other then
 * send hipStreamEndCapture into an endless recursion. So a stream that is capturing already takes over the nodes that
 * the event follows, which are noted here. */
struct captured_event {
    struct captured_event *next;
    void *event;
    uint64_t capture;
    size_t count;
    void *nodes[];
};

static struct captured_event *captured_events;
static pthread_mutex_t captured_lock = PTHREAD_MUTEX_INITIALIZER;

static struct captured_event **find_captured(const void *event)
{
    struct captured_event **link = &captured_events;
    while (*link && (*link)->event != event)
        link = &(*link)->next;
    return link;
}

static void replace_captured(const void *event, struct captured_event *note)
{
    pthread_mutex_lock(&captured_lock);
    struct captured_event **link = find_captured(event), *old = *link, *rest = old ? old->next : NULL;
    if (note)
        note->next = rest;
    *link = note ?: rest;
    pthread_mutex_unlock(&captured_lock);
    free(old);
}

static int event_destroy(void *event)
{
    replace_captured(event, NULL);
    return INVOKE(hip.event_destroy, event);
}

static int event_record(void *event, void *stream, unsigned external)
{
    if (external)
        return capture_event_node(stream, hip.add_record_node.call, event);
    int capturing = 0;
    struct captured_event found = {.event = event};
    void **last = NULL;
    TRY_STATUS(INVOKE(hip.event_record, event, stream));
    TRY_STATUS(INVOKE(hip_driver.entries.capture_info, stream, &capturing, &found.capture, NULL, &last, &found.count));
    if (!capturing)
        return 0;
    struct captured_event *note = malloc(sizeof *note + found.count * sizeof *last);
    if (!note)
        return STATUS_OUT_OF_MEMORY;
    *note = found;
    for (size_t i = 0; i < found.count; i++)
        note->nodes[i] = last[i];
    replace_captured(event, note);
    return 0;
}

static int event_trail(void *event, void *stream, struct trail *trail)
{
    (void)trail;
    return event_record(event, stream, true);
}

static int event_wait(void *stream, void *event, unsigned external)
{
    enum { ADD };
    if (external)
        return capture_event_node(stream, hip.add_wait_node.call, event);
    int capturing = 0;
    uint64_t capture = 0;
    TRY_STATUS(INVOKE(hip_driver.entries.capture_info, stream, &capturing, &capture, NULL, NULL, NULL));
    if (!capturing)
        return INVOKE(hip.event_wait, stream, event, 0);
    pthread_mutex_lock(&captured_lock);
    struct captured_event *note = *find_captured(event);
    int status = !note || note->capture != capture ? INVOKE(hip.event_wait, stream, event, 0)
                 : note->count                     ? INVOKE(hip.set_last_nodes, stream, note->nodes, note->count, ADD)
                                                   : 0;
    pthread_mutex_unlock(&captured_lock);
    return status;
}

struct driver hip_driver = {
    .vendor = "HIP",
    .libraries = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so"},
    .prepare = prepare,
    .entries =
        {
#define DRIVER_ENTRY(field, cuda_name, hip_name, ...) .field.name = hip_name,
#include "gpu/driver/entries.h"
            .device_uuid.call = device_uuid,
            .describe.call = describe,
            .are_linked.call = are_linked,
            .device_context.call = device_context,
            .get_context.call = get_context,
            .set_context.call = set_context,
            .enable_peer.call = enable_peer,
            .alloc_flags.call = alloc_flags,
            .alloc_fine_grained.call = alloc_fine_grained,
            .alloc_pinned.call = alloc_pinned,
            .pointer_info.call = pointer_info,
            .ipc_open.call = ipc_open,
            .copy.call = copy,
            .virtual_create_flags.call = virtual_create_flags,
            .virtual_export.call = virtual_export,
            .virtual_import.call = virtual_import,
            .stream_values.call = stream_values,
            .event_destroy.call = event_destroy,
            .event_record.call = event_record,
            .event_wait.call = event_wait,
            .event_trail.call = event_trail,
        },
};
