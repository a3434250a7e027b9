#include "gpu/fabric.h"
#include "gpu/driver/peer.h"

_Static_assert(FABRIC_HANDLE_BYTES <= sizeof(union memory_handle), "it is the handle's opaque bytes");

ncclResult_t fabric_try(const struct gpu_device *gpu, size_t granularity)
{
    union memory_handle exported;
    physical_handle made, imported = 0;
    TRY(runtime_fabric_create(gpu, granularity, &made, exported.opaque));
    ncclResult_t result = runtime_fabric_import(gpu, exported.opaque, &imported);
    runtime_virtual_release(gpu, imported);
    runtime_virtual_release(gpu, made);
    return result;
}

/* Releases the handle. The mapping keeps the memory, and region_close unmaps it as any virtual memory. */
static ncclResult_t map_part(struct region *region, const struct gpu_device *gpu, int part, physical_handle handle)
{
    ncclResult_t result = runtime_virtual_map(gpu, region_part(region, part), region->part_bytes, handle);
    runtime_virtual_release(gpu, handle);
    if (result == ncclSuccess)
        region->parts[part] = (struct mapping){region_part(region, part), region->part_bytes, .fixed = true};
    return result;
}

ncclResult_t fabric_region_open(struct region *region, struct team *team, const struct gpu_device *gpu,
                                union memory_handle **handles)
{
    union memory_handle exported = {.opaque = ""};
    physical_handle handle;
    region->stride = region->part_bytes;
    TRY(runtime_virtual_reserve(gpu, region->nowners * region->stride, 0, (void **)&region->base));
    TRY(runtime_fabric_create(gpu, region->part_bytes, &handle, exported.opaque));
    TRY(map_part(region, gpu, region_part_of(region, team->rank), handle));
    return memory_exchange(team, &exported, handles);
}

ncclResult_t fabric_region_attach(struct region *region, const struct gpu_device *gpu,
                                  const union memory_handle *handles, int part)
{
    physical_handle handle;
    if (region->parts[part].address)
        return ncclSuccess;
    TRY(runtime_fabric_import(gpu, handles[region_owner(region, part)].opaque, &handle));
    return map_part(region, gpu, part, handle);
}
