#include "mem/shared.h"
#include "mem/allocation.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#define SHARED_KEY (UINT64_C(1) << 63)

static ncclResult_t export(const void *protection, void *buffer, size_t bytes, union memory_handle *handle,
                           struct memory_extent *extent)
{
    (void)protection;
    struct allocation found;
    if (!allocation_find(buffer, bytes, &found) || found.device != DEVICE_HOST)
        return fail(ncclInvalidArgument,
                    "A window must lie in one host allocation of ncclMemAlloc, and the %zu bytes at %p do not", bytes,
                    buffer);
    *extent = (struct memory_extent){found.bytes, getpagesize(), (char *)buffer - found.base};
    handle->descriptor = fcntl(found.descriptor, F_DUPFD_CLOEXEC, 0);
    return handle->descriptor < 0 ? fail_errno("cannot share a buffer") : ncclSuccess;
}

static void *map_nothing(void *address, size_t bytes)
{
    return mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1,
                0);
}

static ncclResult_t reserve(const void *protection, size_t bytes, void **address)
{
    (void)protection;
    *address = map_nothing(NULL, bytes);
    return *address == MAP_FAILED ? fail_errno("cannot reserve %zu GiB of addresses for windows", bytes / GIB)
                                  : ncclSuccess;
}

static void unreserve(const void *protection, void *address, size_t bytes)
{
    (void)protection;
    munmap(address, bytes);
}

static ncclResult_t map(const void *protection, const union memory_handle *handle, void *at, size_t bytes,
                        struct mapping *mapping)
{
    struct stat file = {.st_size = (off_t)bytes};
    if (!bytes && fstat(handle->descriptor, &file) != 0)
        return fail_errno("cannot find the size of shared memory");
    bytes = file.st_size;
    void *address = mmap(at, bytes, *(const int *)protection, MAP_SHARED | (at ? MAP_FIXED : 0), handle->descriptor, 0);
    if (address == MAP_FAILED)
        return fail_errno("cannot map %zu bytes of shared memory", bytes);
    *mapping = (struct mapping){address, bytes, at != NULL};
    return ncclSuccess;
}

static void unmap(const void *protection, const struct mapping *mapping)
{
    (void)protection;
    if (mapping->fixed)
        map_nothing(mapping->address, mapping->bytes);
    else
        munmap(mapping->address, mapping->bytes);
}

static const struct memory_methods memfd_memory = {0, export, reserve, unreserve, map, unmap};
const struct mapper host_memory = {&memfd_memory, &(const int){PROT_READ | PROT_WRITE}};
const struct mapper host_memory_read_only = {&memfd_memory, &(const int){PROT_READ}};

/* The kernel charges a memfd's pages as they are touched, and would kill the process rather than refuse. */
static bool could_ever_fit(size_t bytes)
{
    struct sysinfo machine;
    return sysinfo(&machine) != 0 || bytes / machine.mem_unit <= machine.totalram + machine.totalswap;
}

ncclResult_t host_memory_alloc(size_t bytes, void **memory)
{
    if (!could_ever_fit(bytes))
        return fail(ncclSystemError, "Cannot allocate %zu bytes, which is more memory than this machine has", bytes);
    union memory_handle handle;
    struct mapping mapping = {0};
    TRY(memory_file_create("tutti-buffer", round_up(bytes, getpagesize()), &handle.descriptor));
    ncclResult_t result = map(host_memory.context, &handle, NULL, 0, &mapping)
                              ?: allocation_add(&(struct allocation){mapping.address, mapping.bytes, DEVICE_HOST,
                                                                     .descriptor = handle.descriptor});
    if (result == ncclSuccess) {
        *memory = mapping.address;
    } else {
        memory_unmap(host_memory, &mapping);
        close(handle.descriptor);
    }
    return result;
}

void host_memory_free(void *memory)
{
    struct allocation removed;
    if (!allocation_remove(memory, &removed))
        return;
    /* The pages go now, though peers may keep the file mapped. A forked child leaves its parent's alone. */
    if (removed.pid == getpid())
        madvise(memory, removed.bytes, MADV_REMOVE);
    munmap(memory, removed.bytes);
    close(removed.descriptor);
}

/* A host's first rank makes the memory. It offers it before one barrier, and may withdraw it after a second. */
static ncclResult_t share(struct team *team, const char *name, size_t bytes, union memory_handle *handle,
                          struct mapping *mapping)
{
    if (team->local_rank == 0)
        TRY(memory_file_create(name, bytes, &handle->descriptor));
    if (team->local_rank == 0 && team->nlocal > 1)
        TRY(memory_offer(host_memory, team, SHARED_KEY, handle));
    TRY(bootstrap_allgather(team, NULL, NULL, 0));
    if (team->local_rank != 0)
        TRY(memory_fetch(host_memory, team, team->local_ranks[0], SHARED_KEY, handle));
    TRY(map(host_memory.context, handle, NULL, 0, mapping));
    if (mapping->bytes != bytes)
        return fail(ncclInvalidUsage, "the ranks of a host disagree on the size of the shared memory \"%s\"", name);
    return bootstrap_allgather(team, NULL, NULL, 0);
}

ncclResult_t shared_memory_map(struct team *team, const char *name, size_t bytes, void **memory, int *descriptor)
{
    union memory_handle handle = {.descriptor = -1};
    struct mapping mapping = {0};
    ncclResult_t result = share(team, name, MAX(bytes, 1), &handle, &mapping);
    memory_withdraw(team, SHARED_KEY);
    if (descriptor)
        *descriptor = handle.descriptor;
    else if (handle.descriptor >= 0)
        close(handle.descriptor);
    if (result != ncclSuccess) {
        memory_unmap(host_memory, &mapping);
        return team_fail(team, result, "%s", error_text());
    }
    *memory = mapping.address;
    return ncclSuccess;
}
