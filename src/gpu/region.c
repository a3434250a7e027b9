#include "gpu/region.h"

static struct mapper mapper_for(const struct region *region, const struct gpu_device *gpu)
{
    return (struct mapper){region->scattered ? &gpu_ipc_memory : &gpu_virtual_memory, gpu};
}

/* Exports the part too, unless `exported` is NULL. */
static ncclResult_t create_part(struct region *region, const struct gpu_device *gpu, int part,
                                union memory_handle *exported)
{
    physical_handle handle;
    ncclResult_t result = runtime_virtual_create_flags(gpu, region->part_bytes, &handle);
    if (result != ncclSuccess)
        return fail(result, "cannot allocate %zu MiB of GPU memory, which TUTTI_GPU_STAGING limits: %s",
                    region->part_bytes / MIB, error_text());
    result = runtime_virtual_map(gpu, region_part(region, part), region->part_bytes, handle);
    if (result == ncclSuccess)
        region->parts[part] = (struct mapping){region_part(region, part), region->part_bytes, .fixed = true};
    if (result == ncclSuccess && exported)
        result = runtime_virtual_export(gpu, handle, &exported->descriptor);
    runtime_virtual_release(gpu, handle);
    return result;
}

ncclResult_t region_open(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    union memory_handle handle;
    int part = region_part_of(region, team->rank);
    if (region->scattered) {
        TRY(gpu_ipc_create(gpu, region->part_bytes, &region->parts[part], &handle));
        region->base = region->parts[part].address;
    } else {
        region->stride = MAX(region->stride, region->part_bytes);
        TRY(runtime_virtual_reserve(gpu, region->nowners * region->stride, 0, (void **)&region->base));
        if (!region_has_owner(region, team->rank))
            return ncclSuccess;
        TRY(create_part(region, gpu, part, team->nranks > 1 ? &handle : NULL));
    }
    if (team->nranks == 1)
        return ncclSuccess;
    ncclResult_t result = memory_offer(mapper_for(region, gpu), team, region->key, &handle);
    memory_handle_close(mapper_for(region, gpu), &handle);
    return result;
}

ncclResult_t region_attach_part(struct region *region, struct team *team, const struct gpu_device *gpu, int part)
{
    if (region->parts[part].address)
        return ncclSuccess;
    return memory_import(mapper_for(region, gpu), team, region_owner(region, part), region->key,
                         region_part(region, part), region->part_bytes, &region->parts[part]);
}

ncclResult_t region_attach(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    for (int part = 0; part < region->nowners; part++)
        TRY(region_attach_part(region, team, gpu, part));
    return ncclSuccess;
}

void region_withdraw(const struct region *region, struct team *team)
{
    if (region_has_owner(region, team->rank))
        memory_withdraw(team, region->key);
}

void region_close(struct region *region, const struct gpu_device *gpu)
{
    for (int part = 0; part < region->nowners; part++)
        memory_unmap(mapper_for(region, gpu), &region->parts[part]);
    if (!region->scattered)
        runtime_virtual_unreserve(gpu, region->base, region->nowners * region->stride);
    *region = (struct region){0};
}
