/* Where a rank's buffers live, and a stream there. On the host every call is complete when it returns. */
#pragma once

#include "common/tool.h"
#include "gpu/driver/runtime.h"

struct device {
    struct gpu_device gpu;
    void *stream;
    char *staging; /* pinned, for device_view */
};

enum { DEVICE_VIEW_BYTES = 4 << 20 };

static inline bool device_is_gpu(const struct device *device)
{
    return device->gpu.kind != DEVICE_HOST;
}

/* The kind that TUTTI_DEVICE and this machine give a communicator, and how many such GPUs there are. */
enum device_kind device_kind_here(int *gpus);
const char *device_kind_name(enum device_kind kind);

/* Takes GPU `index` modulo their number, or the host, and makes it current. The stream starts as NULL. */
void device_open(struct device *device, int index);
void device_close(struct device *device);
void device_use(const struct device *device);

/* These need the device to be current. */
void *device_alloc(const struct device *device, enum memory_kind kind, size_t bytes);
void device_free(const struct device *device, enum memory_kind kind, void *memory);
void device_copy(const struct device *device, void *to, const void *from, size_t bytes);
/* Up to DEVICE_VIEW_BYTES of its memory, as the host can read them until the next call. */
const char *device_view(const struct device *device, const char *memory, size_t bytes);
/* Waits for the stream. Ends early with the communicator's error. */
ncclResult_t device_wait(const struct device *device, ncclComm_t comm);
/* Falls as memory is taken: on a GPU by anyone, on the host by this process. */
int64_t device_memory_left(const struct device *device);
