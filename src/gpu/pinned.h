/* The host memory that a rank pins as it needs it. Unpinning waits for the whole GPU, so all of it goes at the end. The
 * memory is the library's own, and stays readable if the GPU is reset or its runtime shuts down. */
#pragma once

#include "gpu/driver/runtime.h"

/* The largest page of any host. */
enum { PINNED_ALIGNMENT = 64 * KIB };

struct pinned_range {
    char *host, *device; /* its addresses for each */
    size_t bytes;
};

/* It starts as zeros. */
struct pinned {
    struct pinned_entry *entries;
    struct pinned_range spare;
    size_t bytes;
};

/* Pins whole pages, which are new and zeroed unless the range has a host address. */
ncclResult_t pinned_add(struct pinned *pinned, const struct gpu_device *gpu, struct pinned_range *range);
/* For small things, which share pages. */
ncclResult_t pinned_take(struct pinned *pinned, const struct gpu_device *gpu, size_t bytes, struct pinned_range *range);
/* Has pinned_close free only the pages of the range that holds this byte. */
void pinned_keep_addresses(struct pinned *pinned, const char *inside);
/* With the GPU current, once no kernel can use the memory. */
void pinned_close(struct pinned *pinned, const struct gpu_device *gpu);
