#include "gpu/window.h"
#include "gpu/rank.h"
#include "topo/pair.h"
#include <tutti_device.h>

enum { TABLE_ENTRIES = COUNT_OF((struct ncclDevCommWindowTable){0}.entries), TABLES = MAX_WINDOWS / TABLE_ENTRIES };

struct directory {
    ncclWindow_vidmem windows[MAX_WINDOWS];
    struct ncclDevCommWindowTable tables[TABLES];
};

struct gpu_mapper {
    struct window_mapper methods;
    struct mapper memory;
    struct gpu_device gpu;
    struct gpu_rank *const *engine;
    /* Made when first needed. */
    struct directory *directory;
    void *stream;
};

/* All of them are written afresh, which also drops the windows that have been deregistered since. */
static ncclResult_t write_tables(const struct gpu_mapper *mapper, const struct team *team, const struct window *added)
{
    struct ncclDevCommWindowTable *tables = TRY_ALLOC(calloc(TABLES, sizeof *tables), "a table of windows");
    int last = 0;
    for (int slot = 0; slot < MAX_WINDOWS; slot++) {
        const struct window *window = slot == added->slot ? added : window_at(team, slot);
        if (!window)
            continue;
        for (; last < slot / TABLE_ENTRIES; last++)
            tables[last].next = &mapper->directory->tables[last + 1];
        tables[last].entries[slot % TABLE_ENTRIES] =
            (typeof(*tables->entries)){(uintptr_t)window->base, window->bytes, window->handle};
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
    if ((*mapper->engine)->always_stages)
        return fail(ncclUnhandledCudaError, "These GPUs' caches would hide what peers write to a window");
    TRY(open_directory(mapper));

    uint64_t key = window->region.key;
    ncclWindow_vidmem described = {window,
                                   window->flat,
                                   team->local_rank,
                                   team->rank,
                                   window->stride >> 32,
                                   .winFlags = window->flags,
                                   .ginWins = {key, key, key, key},
                                   .numSegments = 1};
    window->handle = &mapper->directory->windows[window->slot];
    TRY(runtime_copy(visit.gpu, window->handle, &described, sizeof described, mapper->stream));
    const struct gpu_rank *engine = *mapper->engine;
    struct window_view view = {window->flat, window->stride};
    if (engine->peers.direct)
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
    if (!properties.virtual_memory || p2p_is_disabled(settings))
        return ncclSuccess;
    struct gpu_mapper *mapper = TRY_ALLOC(malloc(sizeof *mapper), "a rank's windows");
    *mapper = (struct gpu_mapper){{&mapper->memory, publish, close_mapper, properties.virtual_one_size},
                                  {&gpu_virtual_memory, &mapper->gpu},
                                  *gpu,
                                  engine};
    *made = &mapper->methods;
    return ncclSuccess;
}

void *gpu_window_table(const struct team *team)
{
    struct gpu_mapper *mapper = (struct gpu_mapper *)windows_mapper(team);
    return mapper && open_directory(mapper) == ncclSuccess ? mapper->directory->tables : NULL;
}
