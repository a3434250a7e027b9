/* Regions that span the hosts of one NVLink domain, by CUDA's fabric handles. No real machine has run this yet. */
#pragma once

#include "gpu/region.h"

/* Fails unless this process may export and import such memory, which needs NVIDIA's IMEX service and a channel. */
ncclResult_t fabric_try(const struct gpu_device *gpu, size_t granularity);

/* Collective, and stands in for region_open. It gives every rank's handle, in an array that the caller frees. */
ncclResult_t fabric_region_open(struct region *region, struct team *team, const struct gpu_device *gpu,
                                union memory_handle **handles);
/* Stands in for region_attach_part. */
ncclResult_t fabric_region_attach(struct region *region, const struct gpu_device *gpu,
                                  const union memory_handle *handles, int part);
