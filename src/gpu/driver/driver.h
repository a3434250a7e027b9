/* The table behind runtime.h. cuda.c and hip.c each fill one. */
#pragma once

#include "gpu/driver/runtime.h"
#include <dlfcn.h>
#include <string.h>

/* An entry point. It is looked up by name, unless the vendor's file gives a function that adapts it. A name that the
 * library lacks is an error only when called. */
#define ENTRY(field, ...)         \
    struct {                      \
        const char *name;         \
        int (*call)(__VA_ARGS__); \
    } field

/* The statuses, flags and structures here are the same for both vendors. */
enum {
    STATUS_OUT_OF_MEMORY = 2,
    STATUS_NOT_FOUND = 500,
    STATUS_NOT_READY = 600,
    STATUS_PEER_ALREADY_ENABLED = 704,
    STATUS_NOT_SUPPORTED = 801,
};

struct virtual_properties {
    int type, handle_types, location_type, ordinal;
    void *windows_only;
    uint8_t flags[8];
};

struct virtual_access {
    int location_type, ordinal, flags;
};

struct driver_entries {
    ENTRY(init, unsigned flags);
    ENTRY(count_devices, int *count);
    ENTRY(device_name, char *name, int bytes, int ordinal);
    ENTRY(device_bus_id, char *id, int bytes, int ordinal);
    ENTRY(device_uuid, uint8_t *uuid, int ordinal);
    ENTRY(device_memory, size_t *bytes, int ordinal);
    ENTRY(describe, struct gpu_properties *the_rest, int ordinal);
    ENTRY(can_access_peer, int *can, int ordinal, int peer);
    ENTRY(device_context, void **context, int ordinal);
    ENTRY(get_context, void **context);
    ENTRY(set_context, void *context);
    ENTRY(context_ordinal, int *ordinal);
    ENTRY(context_id, void *context, uint64_t *id);
    ENTRY(enable_peer, void *context, unsigned flags);

    ENTRY(load_module, void **module, const void *image);
    ENTRY(find_function, void **function, void *module, const char *name);
    ENTRY(function_attribute, int *value, int attribute, void *function);
    ENTRY(occupancy, int *blocks, void *function, int threads, size_t shared_bytes);
    ENTRY(launch, void *function, unsigned blocks, unsigned blocks_y, unsigned blocks_z, unsigned threads,
          unsigned threads_y, unsigned threads_z, unsigned shared_bytes, void *stream, void **arguments, void **extra);

    ENTRY(alloc_device, void **memory, size_t bytes);
    ENTRY(alloc_flags, void **memory, size_t bytes);
    ENTRY(alloc_fine_grained, void **memory, size_t bytes);
    ENTRY(alloc_managed, void **memory, size_t bytes, unsigned flags);
    ENTRY(alloc_pinned, void **memory, size_t bytes, unsigned flags);
    ENTRY(free_device, void *memory);
    ENTRY(free_pinned, void *memory);
    ENTRY(memory_left, size_t *left, size_t *total);
    ENTRY(register_host, void *memory, size_t bytes, unsigned flags);
    ENTRY(unregister_host, void *memory);
    ENTRY(host_device_address, void **address, void *memory, unsigned flags);
    ENTRY(pointer_info, struct pointer_info *info, const void *pointer);
    ENTRY(address_range, void **base, size_t *bytes, const void *pointer);
    ENTRY(ipc_export, struct ipc_handle *handle, void *base);
    ENTRY(ipc_open, void **base, struct ipc_handle handle, unsigned flags);
    ENTRY(ipc_close, void *base);
    ENTRY(copy, void *to, const void *from, size_t bytes, void *stream);
    ENTRY(fill, void *to, unsigned char value, size_t bytes, void *stream);

    ENTRY(virtual_granularity, size_t *bytes, const struct virtual_properties *properties, int option);
    ENTRY(virtual_reserve, void **address, size_t bytes, size_t alignment, void *wanted, uint64_t flags);
    ENTRY(virtual_unreserve, void *address, size_t bytes);
    ENTRY(virtual_create, physical_handle *handle, size_t bytes, const struct virtual_properties *properties,
          uint64_t flags);
    ENTRY(virtual_create_flags, physical_handle *handle, size_t bytes, const struct virtual_properties *properties,
          uint64_t flags);
    ENTRY(virtual_retain, physical_handle *handle, void *address);
    ENTRY(virtual_release, physical_handle handle);
    ENTRY(virtual_export, int *descriptor, physical_handle handle, int type, uint64_t flags);
    ENTRY(virtual_import, physical_handle *handle, void *descriptor, int type);
    ENTRY(virtual_map, void *address, size_t bytes, size_t offset, physical_handle handle, uint64_t flags);
    ENTRY(virtual_allow, void *address, size_t bytes, const struct virtual_access *access, size_t count);
    ENTRY(virtual_unmap, void *address, size_t bytes);

    ENTRY(stream_create, void **stream, unsigned flags);
    ENTRY(stream_create_masked, void **stream, uint32_t words, const uint32_t *mask);
    ENTRY(stream_destroy, void *stream);
    ENTRY(stream_synchronize, void *stream);
    ENTRY(stream_query, void *stream);
    ENTRY(stream_values, void *stream, const struct stream_value *values, size_t count);
    ENTRY(stream_call, void *stream, void (*function)(void *), void *argument);
    ENTRY(event_create, void **event, unsigned flags);
    ENTRY(event_destroy, void *event);
    ENTRY(event_record, void *event, void *stream, unsigned external);
    ENTRY(event_wait, void *stream, void *event, unsigned external);
    ENTRY(event_query, void *event);
    ENTRY(event_synchronize, void *event);
    ENTRY(event_elapsed, float *milliseconds, void *start, void *end);

    ENTRY(capture_info, void *stream, int *status, uint64_t *id, void **graph, void ***last_nodes, size_t *count);
    ENTRY(event_trail, void *event, void *stream, struct trail *trail);
    ENTRY(swap_capture_mode, enum capture_mode *mode);
    ENTRY(capture_begin, void *stream, enum capture_mode mode);
    ENTRY(capture_end, void *stream, void **graph);
    ENTRY(object_create, void **object, void *argument, void (*release)(void *), unsigned references, unsigned flags);
    ENTRY(graph_retain, void *graph, void *object, unsigned references, unsigned flags);
    ENTRY(graph_instantiate, void **executable, void *graph, uint64_t flags);
    ENTRY(graph_destroy, void *graph);
    ENTRY(graph_launch, void *executable, void *stream);
    ENTRY(executable_destroy, void *executable);
};

struct driver {
    const char *vendor;
    const char *libraries[5]; /* in order of preference, ending with NULL */
    /* Looks up what the adapters need, before any entry is called. */
    void (*prepare)(void *library);
    const char *(*explain)(int status);
    /* Keeps a failure that we have handled from showing as the application's last error. May be NULL. */
    int (*forget_error)(void);
    struct driver_entries entries;
};

extern struct driver cuda_driver, hip_driver;

/* `entries` is a struct of ENTRY fields. */
static inline void driver_resolve(void *library, void *entries, size_t bytes)
{
    struct {
        const char *name;
        void *call;
    } entry;
    for (char *at = entries; at < (char *)entries + bytes; at += sizeof entry) {
        memcpy(&entry, at, sizeof entry);
        if (entry.name && !entry.call)
            entry.call = dlsym(library, entry.name);
        memcpy(at, &entry, sizeof entry);
    }
}

#define INVOKE(entry, ...) ((entry).call ? (entry).call(__VA_ARGS__) : STATUS_NOT_FOUND)

#define TRY_STATUS(call)      \
    do {                      \
        int status_ = (call); \
        if (status_)          \
            return status_;   \
    } while (0)

static inline const struct driver *driver_of(const struct gpu_device *gpu)
{
    return gpu->kind == DEVICE_HIP ? &hip_driver : &cuda_driver;
}

__attribute__((cold)) void driver_failed(const struct gpu_device *gpu, const char *name, int status);

static inline ncclResult_t driver_checked(const struct gpu_device *gpu, const char *name, int status)
{
    return status ? (driver_failed(gpu, name, status), ncclUnhandledCudaError) : ncclSuccess;
}

static inline int driver_handled(const struct gpu_device *gpu, int status)
{
    if (status && driver_of(gpu)->forget_error)
        driver_of(gpu)->forget_error();
    return status;
}

/* An entry's status, for a caller that expects failures. */
#define STATUS_OF(gpu, field, ...) driver_handled(gpu, INVOKE(driver_of(gpu)->entries.field, __VA_ARGS__))
#define CHECKED(gpu, field, status) driver_checked(gpu, driver_of(gpu)->entries.field.name, status)
#define CALL(gpu, field, ...) CHECKED(gpu, field, STATUS_OF(gpu, field, __VA_ARGS__))
