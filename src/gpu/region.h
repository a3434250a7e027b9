/* GPU memory that some ranks each own an equal part of, and that a rank maps side by side. */
#pragma once

#include "gpu/memory.h"
#include "kernels/work.h"

struct region {
    char *base; /* NULL until opened */
    size_t part_bytes;
    size_t stride;     /* from one part to the next; if 0, opening makes it part_bytes */
    const int *owners; /* if NULL, they are the ranks from `first_owner` on */
    int first_owner, nowners;
    uint64_t key; /* names the region within its team */
    /* Then the parts lie anywhere: every rank has one, `base` is this rank's, and `stride` stays 0. */
    bool scattered;
    struct mapping parts[GPU_MAX_NEAR];
};

/* Allocates this rank's part, if it has one, and offers it to the others. Waits for nobody. */
ncclResult_t region_open(struct region *region, struct team *team, const struct gpu_device *gpu);
/* Maps the other parts, waiting for their owners to open the region. */
ncclResult_t region_attach(struct region *region, struct team *team, const struct gpu_device *gpu);
ncclResult_t region_attach_part(struct region *region, struct team *team, const struct gpu_device *gpu, int part);
/* For when everyone has attached, or nobody will. */
void region_withdraw(const struct region *region, struct team *team);
/* A part lives on until every rank has closed the region. */
void region_close(struct region *region, const struct gpu_device *gpu);

static inline char *region_part(const struct region *region, int part)
{
    return region->scattered ? region->parts[part].address : region->base + part * region->stride;
}

static inline int region_owner(const struct region *region, int part)
{
    return region->owners ? region->owners[part] : region->first_owner + part;
}

/* The part that a rank owns, or -1. */
static inline int region_part_of(const struct region *region, int rank)
{
    int part = region->nowners - 1;
    while (part >= 0 && region_owner(region, part) != rank)
        part--;
    return part;
}

static inline bool region_has_owner(const struct region *region, int rank)
{
    return region->base && region_part_of(region, rank) >= 0;
}
