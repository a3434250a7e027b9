#include "common/device.h"
#include "common/library.h"
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum device_kind device_kind_here(int *gpus)
{
    struct settings settings;
    must(settings_load(&settings));
    for (enum device_kind vendor = DEVICE_CUDA; vendor <= DEVICE_HIP; vendor++)
        if (settings.device == (int)vendor || settings.device == DEVICE_AUTO)
            if ((*gpus = runtime_count_devices(vendor)) || settings.device == (int)vendor)
                return vendor;
    *gpus = 0;
    return DEVICE_HOST;
}

const char *device_kind_name(enum device_kind kind)
{
    return kind == DEVICE_CUDA ? "cuda" : kind == DEVICE_HIP ? "hip" : "host";
}

void device_open(struct device *device, int index)
{
    int gpus;
    *device = (struct device){.gpu.kind = device_kind_here(&gpus)};
    if (!device_is_gpu(device))
        return;
    must(gpu_find_device(device->gpu.kind, index % MAX(gpus, 1), &device->gpu));
    device_use(device);
    device->staging = device_alloc(device, MEMORY_PINNED, DEVICE_VIEW_BYTES);
}

void device_close(struct device *device)
{
    if (!device_is_gpu(device))
        return;
    device_use(device);
    runtime_stream_destroy(&device->gpu, device->stream);
    device_free(device, MEMORY_PINNED, device->staging);
}

void device_use(const struct device *device)
{
    void *previous;
    if (device_is_gpu(device))
        must(runtime_enter(&device->gpu, &previous));
}

void *device_alloc(const struct device *device, enum memory_kind kind, size_t bytes)
{
    void *memory = NULL;
    if (device_is_gpu(device))
        must(runtime_alloc(&device->gpu, kind, bytes, &memory));
    else if (posix_memalign(&memory, 4096, bytes))
        die("out of host memory, asking for %zu bytes", bytes);
    return memory;
}

void device_free(const struct device *device, enum memory_kind kind, void *memory)
{
    if (device_is_gpu(device))
        runtime_free(&device->gpu, kind, memory);
    else
        free(memory);
}

void device_copy(const struct device *device, void *to, const void *from, size_t bytes)
{
    if (device_is_gpu(device) && bytes)
        must(runtime_copy(&device->gpu, to, from, bytes, device->stream));
    else
        memcpy(to, from, bytes);
}

const char *device_view(const struct device *device, const char *memory, size_t bytes)
{
    if (!device_is_gpu(device))
        return memory;
    device_copy(device, device->staging, memory, bytes);
    must(runtime_stream_synchronize(&device->gpu, device->stream));
    return device->staging;
}

ncclResult_t device_wait(const struct device *device, ncclComm_t comm)
{
    for (bool busy = device_is_gpu(device); busy;) {
        ncclResult_t state = runtime_stream_query(&device->gpu, device->stream);
        if (!(busy = state == ncclInProgress))
            must(state);
        /* Asked after the stream has drained too, since a failed call also ends. */
        state = ncclSuccess;
        if (library.ncclCommGetAsyncError)
            TRY(library.ncclCommGetAsyncError(comm, &state));
        TRY(state);
        if (busy)
            sched_yield();
    }
    return ncclSuccess;
}

int64_t device_memory_left(const struct device *device)
{
    size_t left = 0;
    if (device_is_gpu(device)) {
        must(runtime_memory_left(&device->gpu, &left));
        return (int64_t)left;
    }
    long resident;
    FILE *file = fopen("/proc/self/statm", "re");
    if (!file || fscanf(file, "%*s %ld", &resident) != 1)
        die("cannot read /proc/self/statm");
    fclose(file);
    return -resident * sysconf(_SC_PAGESIZE);
}
