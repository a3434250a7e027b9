#include "gpu/region.h"
#include "base/util.h"
#include <unistd.h>

static ncclResult_t map_part(struct region *region, const struct gpu_device *gpu, int part, physical_handle handle)
{
    TRY(runtime_virtual_map(gpu, region->base + part * region->stride, region->part_bytes, handle));
    region->mapped |= UINT64_C(1) << part;
    return ncclSuccess;
}

static ncclResult_t offer_part(const struct region *region, struct team *team, const struct gpu_device *gpu,
                               physical_handle handle)
{
    int fd;
    TRY(runtime_virtual_export(gpu, handle, &fd));
    ncclResult_t result = team_offer_fd(team, region->key, fd);
    close(fd);
    return result;
}

ncclResult_t region_open(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    region->stride = MAX(region->stride, region->part_bytes);
    TRY(runtime_virtual_reserve(gpu, region->nowners * region->stride, 0, (void **)&region->base));
    if (!region_has_owner(region, team->rank))
        return ncclSuccess;
    physical_handle handle;
    ncclResult_t result = runtime_virtual_create_flags(gpu, region->part_bytes, &handle);
    if (result != ncclSuccess)
        return fail(result, "cannot allocate %zu MiB of GPU memory, which TUTTI_GPU_STAGING limits: %s",
                    region->part_bytes / MIB, error_text());
    result = map_part(region, gpu, team->rank - region->first_owner, handle);
    if (result == ncclSuccess && team->nranks > 1)
        result = offer_part(region, team, gpu, handle);
    runtime_virtual_release(gpu, handle);
    return result;
}

ncclResult_t region_attach(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    for (int part = 0; part < region->nowners; part++) {
        if (region->mapped >> part & 1)
            continue;
        int fd;
        physical_handle handle = 0;
        TRY(team_fetch_fd(team, region->first_owner + part, region->key, &fd));
        ncclResult_t result = runtime_virtual_import(gpu, fd, &handle) ?: map_part(region, gpu, part, handle);
        runtime_virtual_release(gpu, handle);
        close(fd);
        TRY(result);
    }
    return ncclSuccess;
}

void region_withdraw(const struct region *region, struct team *team)
{
    if (region_has_owner(region, team->rank))
        team_withdraw_fd(team, region->key);
}

void region_close(struct region *region, const struct gpu_device *gpu)
{
    for (int part = 0; part < region->nowners; part++)
        if (region->mapped >> part & 1)
            runtime_virtual_unmap(gpu, region->base + part * region->stride, region->part_bytes);
    runtime_virtual_unreserve(gpu, region->base, region->nowners * region->stride);
    *region = (struct region){0};
}
