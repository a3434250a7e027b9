/* The table behind runtime.h. cuda.c and hip.c each fill one. */
#pragma once

#include "gpu/driver/runtime.h"
#include <dlfcn.h>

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
#define DRIVER_ENTRY(field, cuda_name, hip_name, ...) ENTRY(field, __VA_ARGS__);
#include "gpu/driver/entries.h"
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
