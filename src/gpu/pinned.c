#include "gpu/pinned.h"
#include "gpu/driver/visit.h"
#include <stdlib.h>
#include <sys/mman.h>

struct pinned_entry {
    struct pinned_entry *next;
    struct pinned_range range;
    bool owned, keeps_addresses;
};

static ncclResult_t pin(const struct gpu_device *gpu, struct pinned_range *range)
{
    GPU_VISIT(gpu);
    TRY(visit.result);
    return runtime_register_host(gpu, range->host, range->bytes, (void **)&range->device);
}

ncclResult_t pinned_add(struct pinned *pinned, const struct gpu_device *gpu, struct pinned_range *range)
{
    bool owned = !range->host;
    if (owned) {
        range->host = mmap(NULL, range->bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (range->host == MAP_FAILED)
            return fail_errno("cannot allocate %zu bytes of host memory for a GPU", range->bytes);
        madvise(range->host, range->bytes, MADV_HUGEPAGE);
        /* After a fork, a write would move the parent to a copy that the GPU does not see. */
        madvise(range->host, range->bytes, MADV_DONTFORK);
    }
    struct pinned_entry *entry = malloc(sizeof *entry);
    ncclResult_t result = entry ? pin(gpu, range) : fail_errno("cannot allocate a record of pinned memory");
    if (!entry || result != ncclSuccess) {
        if (owned)
            munmap(range->host, range->bytes);
        free(entry);
        return result;
    }
    *entry = (struct pinned_entry){pinned->entries, *range, owned};
    pinned->entries = entry;
    pinned->bytes += range->bytes;
    return ncclSuccess;
}

ncclResult_t pinned_take(struct pinned *pinned, const struct gpu_device *gpu, size_t bytes, struct pinned_range *range)
{
    struct pinned_range *spare = &pinned->spare;
    bytes = round_up(bytes, CACHE_LINE);
    if (bytes > spare->bytes) {
        struct pinned_range more = {.bytes = round_up(bytes, 4 * (size_t)PINNED_ALIGNMENT)};
        TRY(pinned_add(pinned, gpu, &more));
        *spare = more;
    }
    *range = (struct pinned_range){spare->host, spare->device, bytes};
    *spare = (struct pinned_range){spare->host + bytes, spare->device + bytes, spare->bytes - bytes};
    return ncclSuccess;
}

void pinned_keep_addresses(struct pinned *pinned, const char *inside)
{
    for (struct pinned_entry *entry = pinned->entries; entry; entry = entry->next)
        entry->keeps_addresses |= (uintptr_t)inside - (uintptr_t)entry->range.host < entry->range.bytes;
}

void pinned_close(struct pinned *pinned, const struct gpu_device *gpu)
{
    for (struct pinned_entry *entry; (entry = pinned->entries); free(entry)) {
        pinned->entries = entry->next;
        runtime_unregister_host(gpu, entry->range.host);
        if (entry->keeps_addresses)
            madvise(entry->range.host, entry->range.bytes, MADV_DONTNEED);
        else if (entry->owned)
            munmap(entry->range.host, entry->range.bytes);
    }
    *pinned = (struct pinned){0};
}
