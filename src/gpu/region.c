#include "gpu/region.h"
#include "base/util.h"
#include "gpu/ipc_part.h"
#include <unistd.h>

static ncclResult_t map_part(struct region *region, const struct gpu_device *gpu, int part, physical_handle handle)
{
    TRY(runtime_virtual_map(gpu, region_part(region, part), region->part_bytes, handle));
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

static ncclResult_t open_scattered(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    int fd;
    TRY(ipc_part_create(gpu, region->part_bytes, &region->parts[team->rank], &fd));
    region->base = region->parts[team->rank];
    ncclResult_t result = team_offer_fd(team, region->key, fd);
    close(fd);
    return result;
}

static ncclResult_t import_part(struct region *region, const struct team *team, const struct gpu_device *gpu, int part,
                                int fd)
{
    if (region->scattered)
        return ipc_part_open(gpu, fd, team->members[part].process == team->members[team->rank].process,
                             &region->parts[part]);
    physical_handle handle = 0;
    ncclResult_t result = runtime_virtual_import(gpu, fd, &handle) ?: map_part(region, gpu, part, handle);
    runtime_virtual_release(gpu, handle);
    return result;
}

ncclResult_t region_open(struct region *region, struct team *team, const struct gpu_device *gpu)
{
    if (region->scattered)
        return open_scattered(region, team, gpu);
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
        if (region->mapped >> part & 1 || region->parts[part])
            continue;
        int fd;
        TRY(team_fetch_fd(team, region->first_owner + part, region->key, &fd));
        ncclResult_t result = import_part(region, team, gpu, part, fd);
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
        if (region->scattered)
            ipc_part_close(gpu, region->parts[part]);
        else if (region->mapped >> part & 1)
            runtime_virtual_unmap(gpu, region_part(region, part), region->part_bytes);
    if (!region->scattered)
        runtime_virtual_unreserve(gpu, region->base, region->nowners * region->stride);
    *region = (struct region){0};
}
