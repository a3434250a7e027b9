#include "host/window.h"
#include "host/wait.h"
#include <fcntl.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/sysinfo.h>
#include <unistd.h>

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
    struct allocation made = {.base = MAP_FAILED, .bytes = round_up(bytes, getpagesize()), .device = DEVICE_HOST};
    made.descriptor = memfd_create("tutti-buffer", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (made.descriptor >= 0 && ftruncate(made.descriptor, (off_t)made.bytes) == 0 &&
        fcntl(made.descriptor, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0)
        made.base = mmap(NULL, made.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, made.descriptor, 0);
    ncclResult_t result = made.base == MAP_FAILED ? fail_errno("cannot allocate %zu bytes of shared memory", bytes)
                                                  : allocation_add(&made);
    if (result == ncclSuccess) {
        *memory = made.base;
        return result;
    }
    if (made.base != MAP_FAILED)
        munmap(made.base, made.bytes);
    if (made.descriptor >= 0)
        close(made.descriptor);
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

static ncclResult_t share(struct window_mapper *mapper, void *buffer, size_t bytes, struct window_piece *piece)
{
    (void)mapper;
    struct allocation found;
    if (!allocation_find(buffer, bytes, &found) || found.device != DEVICE_HOST)
        return fail(ncclInvalidArgument,
                    "A window must lie in one host allocation of ncclMemAlloc, and the %zu bytes at %p do not", bytes,
                    buffer);
    *piece = (struct window_piece){fcntl(found.descriptor, F_DUPFD_CLOEXEC, 0), found.bytes,
                                   (char *)buffer - found.base, getpagesize()};
    if (piece->descriptor < 0)
        return fail_errno("cannot share a window");
    allocation_register(buffer, bytes, 1);
    return ncclSuccess;
}

static void unshare_buffer(void *buffer)
{
    allocation_register(buffer, 1, -1);
}

static void *map_nothing(void *address, size_t bytes)
{
    return mmap(address, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (address ? MAP_FIXED : 0), -1,
                0);
}

static ncclResult_t reserve(struct window_mapper *mapper, size_t bytes, void **address)
{
    (void)mapper;
    *address = map_nothing(NULL, bytes);
    return *address == MAP_FAILED ? fail_errno("cannot reserve %zu GiB of addresses for windows", bytes / GIB)
                                  : ncclSuccess;
}

static void unreserve(struct window_mapper *mapper, void *address, size_t bytes)
{
    (void)mapper;
    munmap(address, bytes);
}

static ncclResult_t map(struct window_mapper *mapper, void *address, size_t bytes, int descriptor)
{
    (void)mapper;
    if (mmap(address, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, descriptor, 0) == MAP_FAILED)
        return fail_errno("cannot map %zu bytes of a window", bytes);
    return ncclSuccess;
}

static void unmap(struct window_mapper *mapper, void *address, size_t bytes)
{
    (void)mapper;
    map_nothing(address, bytes);
}

struct window_mapper *host_window_mapper(void)
{
    static struct window_mapper mapper = {share, unshare_buffer, reserve, unreserve, map, unmap};
    return &mapper;
}

static void wait_for_signals(struct host_rank *rank, const struct one_sided *call)
{
    struct waiter waiter = {.ranks = &rank, .nranks = 1, .longest_sleep = 50 * MILLISECOND};
    struct signal_watch watch = {0};
    uint64_t wanted = call->signal->wanted += call->awaited;
    /* Acquire: the sender's data comes before its count. */
    while (atomic_load_explicit(&call->signal->count, memory_order_acquire) < wanted && !rank->team->failure) {
        wait_idle(&waiter);
        if (waiter.has_slept)
            signals_watch(rank->team->windows, &watch);
    }
    wait_reset(&waiter);
}

static ncclResult_t run_one_sided(struct host_rank *rank, const void *argument)
{
    const struct one_sided *call = argument;
    if (call->awaited) {
        wait_for_signals(rank, call);
    } else if (!rank->team->failure) {
        if (call->bytes)
            memmove(call->to, call->from, call->bytes);
        call->signal->count++;
        if (rank->sleepers)
            sleepers_wake(rank->sleepers, call->peer, 1, &rank->team->doorbell);
    }
    /* Release: the call's use of a window comes before the reaper unmaps it. */
    atomic_store_explicit(call->done, call->number, memory_order_release);
    return team_check(rank->team);
}

ncclResult_t host_one_sided(struct engine_rank *handle, const struct one_sided *given)
{
    struct host_rank *rank = handle->host;
    struct one_sided call = *given;
    TRY(one_sided_begin(rank->team->windows, &call, true));
    return host_submit_function(rank, call.stream, run_one_sided, &call, sizeof call);
}
