#include "gpu/window.h"
#include "gpu/rank.h"
#include <stdlib.h>

/* The next two are NCCL's layouts, which applications' kernels read. */
struct device_window {
    _Alignas(128) const void *host_window;
    char *flat;
    int local_rank, rank;
    uint32_t stride_4g, multicast_offset_4k, network_offset_4k, flags;
    void *network_windows[4], *network_segments;
    int segments;
};

enum { TABLE_ENTRIES = 32, TABLES = MAX_WINDOWS / TABLE_ENTRIES };

struct device_table {
    struct device_entry {
        void *base;
        size_t bytes;
        ncclWindow_t handle;
    } entries[TABLE_ENTRIES];
    struct device_table *next;
};

struct directory {
    struct device_window windows[MAX_WINDOWS];
    struct device_table tables[TABLES];
};

struct gpu_mapper {
    struct window_mapper methods;
    struct gpu_device gpu;
    struct gpu_rank *const *engine;
    /* Made when first needed. */
    struct directory *directory;
    void *stream;
};

/* 0 if the GPU has no virtual memory. */
static ncclResult_t granularity_of(const struct gpu_device *gpu, size_t *granularity)
{
    struct gpu_properties properties;
    TRY(runtime_properties(gpu, &properties));
    *granularity = 0;
    return properties.virtual_memory ? runtime_virtual_granularity(gpu, granularity) : ncclSuccess;
}

/* The mapping keeps the memory alive. Ranks of this process on other GPUs may use it where it is. */
static ncclResult_t back_with_memory(const struct gpu_device *gpu, void *address, size_t bytes)
{
    physical_handle handle;
    TRY(runtime_virtual_create(gpu, bytes, &handle));
    ncclResult_t result = runtime_virtual_map(gpu, address, bytes, handle);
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
    size_t granularity;
    TRY(granularity_of(gpu, &granularity));
    if (!granularity)
        return runtime_alloc(gpu, MEMORY_DEVICE, allocation->bytes, (void **)&allocation->base);
    allocation->bytes = round_up(allocation->bytes, granularity);
    TRY(runtime_virtual_reserve(gpu, allocation->bytes, granularity, (void **)&allocation->base));
    ncclResult_t result = back_with_memory(gpu, allocation->base, allocation->bytes);
    if (result != ncclSuccess)
        runtime_virtual_unreserve(gpu, allocation->base, allocation->bytes);
    return result;
}

static void release(const struct allocation *allocation)
{
    struct gpu_device gpu = {allocation->device, allocation->ordinal, allocation->context};
    GPU_VISIT(&gpu);
    size_t granularity;
    if (visit.result != ncclSuccess || granularity_of(&gpu, &granularity) != ncclSuccess)
        return;
    if (granularity) {
        runtime_virtual_unmap(&gpu, allocation->base, allocation->bytes);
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

static const struct gpu_device *gpu_of(struct window_mapper *mapper)
{
    return &((struct gpu_mapper *)mapper)->gpu;
}

static ncclResult_t share(struct window_mapper *mapper, void *buffer, size_t bytes, struct window_piece *piece)
{
    const struct gpu_device *gpu = gpu_of(mapper);
    GPU_VISIT(gpu);
    TRY(visit.result);
    TRY(runtime_virtual_granularity(gpu, &piece->granularity));
    struct allocation found;
    physical_handle handle;
    void *base;
    /* HIP may crash when asked about memory of another kind. */
    bool safe_to_ask =
        gpu->kind == DEVICE_CUDA || (allocation_find(buffer, bytes, &found) && found.device == gpu->kind);
    bool shared = safe_to_ask && runtime_virtual_retain(gpu, buffer, &handle, &base, &piece->bytes) == ncclSuccess;
    if (shared) {
        piece->offset = (char *)buffer - (char *)base;
        shared = bytes <= piece->bytes - piece->offset &&
                 runtime_virtual_export(gpu, handle, &piece->descriptor) == ncclSuccess;
        runtime_virtual_release(gpu, handle);
    }
    if (!shared)
        return fail(ncclInvalidArgument,
                    "A window must lie in one GPU allocation of ncclMemAlloc, or in one piece of virtual memory that "
                    "can be exported as a descriptor. The %zu bytes at %p do not",
                    bytes, buffer);
    return ncclSuccess;
}

static ncclResult_t reserve(struct window_mapper *mapper, size_t bytes, void **address)
{
    GPU_VISIT(gpu_of(mapper));
    size_t granularity;
    TRY(visit.result);
    TRY(runtime_virtual_granularity(visit.gpu, &granularity));
    return runtime_virtual_reserve(visit.gpu, bytes, granularity, address);
}

static void unreserve(struct window_mapper *mapper, void *address, size_t bytes)
{
    GPU_VISIT(gpu_of(mapper));
    if (visit.result == ncclSuccess)
        runtime_virtual_unreserve(visit.gpu, address, bytes);
}

static ncclResult_t map(struct window_mapper *mapper, void *address, size_t bytes, int descriptor)
{
    GPU_VISIT(gpu_of(mapper));
    physical_handle handle;
    TRY(visit.result);
    TRY(runtime_virtual_import(visit.gpu, descriptor, &handle));
    ncclResult_t result = runtime_virtual_map(visit.gpu, address, bytes, handle);
    runtime_virtual_release(visit.gpu, handle);
    return result;
}

static void unmap(struct window_mapper *mapper, void *address, size_t bytes)
{
    GPU_VISIT(gpu_of(mapper));
    if (visit.result == ncclSuccess)
        runtime_virtual_unmap(visit.gpu, address, bytes);
}

/* All of them are written afresh, which also drops the windows that have been deregistered since. */
static ncclResult_t write_tables(const struct gpu_mapper *mapper, const struct team *team, const struct window *added)
{
    struct device_table *tables = calloc(TABLES, sizeof *tables);
    if (!tables)
        return fail_errno("cannot allocate a table of windows");
    int last = 0;
    for (int slot = 0; slot < MAX_WINDOWS; slot++) {
        const struct window *window = slot == added->slot ? added : window_at(team, slot);
        if (!window)
            continue;
        for (; last < slot / TABLE_ENTRIES; last++)
            tables[last].next = &mapper->directory->tables[last + 1];
        tables[last].entries[slot % TABLE_ENTRIES] = (struct device_entry){window->base, window->bytes, window->handle};
    }
    ncclResult_t result =
        runtime_copy(&mapper->gpu, mapper->directory->tables, tables, (last + 1) * sizeof *tables, mapper->stream)
            ?: runtime_stream_synchronize(&mapper->gpu, mapper->stream);
    free(tables);
    return result;
}

static ncclResult_t open_directory(struct gpu_mapper *mapper)
{
    GPU_VISIT(&mapper->gpu);
    TRY(visit.result);
    if (!mapper->stream)
        TRY(runtime_stream_create(visit.gpu, &mapper->stream));
    if (!mapper->directory)
        TRY(gpu_memory_alloc(visit.gpu, sizeof *mapper->directory, (void **)&mapper->directory));
    return ncclSuccess;
}

static ncclResult_t publish(struct window_mapper *methods, struct team *team, struct window *window)
{
    struct gpu_mapper *mapper = (struct gpu_mapper *)methods;
    GPU_VISIT(&mapper->gpu);
    TRY(visit.result);
    TRY(open_directory(mapper));

    struct device_window described = {window,       window->flat,         team->local_rank,
                                      team->rank,   window->stride >> 32, .flags = window->flags,
                                      .segments = 1};
    window->handle = (ncclWindow_t)&mapper->directory->windows[window->slot];
    TRY(runtime_copy(visit.gpu, window->handle, &described, sizeof described, mapper->stream));
    const struct gpu_rank *engine = *mapper->engine;
    struct window_view view = {window->flat, window->stride};
    if (!engine->proxy)
        TRY(runtime_copy(visit.gpu, &rank_arena(engine, team->rank)->windows[window->slot], &view, sizeof view,
                         mapper->stream));
    return write_tables(mapper, team, window);
}

static void close_mapper(struct window_mapper *methods)
{
    struct gpu_mapper *mapper = (struct gpu_mapper *)methods;
    if (mapper->stream) {
        GPU_VISIT(&mapper->gpu);
        if (visit.result == ncclSuccess)
            runtime_stream_destroy(visit.gpu, mapper->stream);
        gpu_memory_free(mapper->directory);
    }
    free(mapper);
}

ncclResult_t gpu_window_mapper(const struct gpu_device *gpu, const struct settings *settings,
                               struct gpu_rank *const *engine, struct window_mapper **made)
{
    struct gpu_properties properties;
    TRY(runtime_properties(gpu, &properties));
    *made = NULL;
    if (!properties.virtual_memory || settings->p2p_disable)
        return ncclSuccess;
    struct gpu_mapper *mapper = malloc(sizeof *mapper);
    if (!mapper)
        return fail_errno("cannot allocate a rank's windows");
    *mapper = (struct gpu_mapper){{share, NULL, reserve, unreserve, map, unmap, publish, close_mapper}, *gpu, engine};
    *made = &mapper->methods;
    return ncclSuccess;
}

void *gpu_window_table(const struct team *team)
{
    struct gpu_mapper *mapper = (struct gpu_mapper *)windows_mapper(team);
    return mapper && open_directory(mapper) == ncclSuccess ? mapper->directory->tables : NULL;
}
