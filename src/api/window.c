/* Windows, and the addresses within them. */
#include "mem/window.h"
#include "api/checks.h"

struct register_job {
    struct async_job job;
    void *buffer;
    size_t bytes;
    int flags;
    ncclWindow_t *handle;
};

static ncclResult_t run_register(struct async_job *job)
{
    const struct register_job *given = (struct register_job *)job;
    const struct window *window;
    TRY(team_check(job->comm->team));
    TRY(windows_register(job->comm->team, given->buffer, given->bytes, given->flags, &window));
    *given->handle = window ? window->handle : NULL;
    return ncclSuccess;
}

static ncclResult_t submit_register(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *handle, int flags,
                                    const char *function)
{
    HOLD_FOR(comm, function);
    REJECT_FOR(function, !handle, "the place for the window is NULL");
    *handle = NULL;
    REJECT_FOR(function, !buffer || !bytes, "a window cannot be %zu bytes at %p", bytes, buffer);
    TRY(comm_ready(comm, function));
    struct register_job job = {{comm, run_register}, buffer, bytes, flags, handle};
    return group_submit_job(&job.job, sizeof job);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes, ncclWindow_t *window, int flags)
{
    return group_note(submit_register(comm, buffer, bytes, window, flags, __func__));
}

/* Registration may succeed with a NULL handle, which has no window and a NULL buffer. */
static ncclResult_t window_of(const struct ncclComm *comm, ncclWindow_t handle, const struct window **window,
                              const char *function)
{
    *window = !handle || comm->obstacles & OBSTACLE_UNBUILT ? NULL : window_with_handle(comm->team->windows, handle);
    REJECT_FOR(function, handle && !*window, "%p is not a window of this communicator", (void *)handle);
    return ncclSuccess;
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t handle)
{
    const struct window *window;
    HOLD(comm);
    TRY(window_of(comm, handle, &window, __func__));
    if (window)
        windows_deregister(comm->team, window);
    return ncclSuccess;
}

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t handle, void **buffer)
{
    const struct window *window;
    HOLD(comm);
    REQUIRE(buffer);
    TRY(window_of(comm, handle, &window, __func__));
    *buffer = window ? window->base : NULL;
    return ncclSuccess;
}

enum whose { OF_LOCAL_RANK, OF_RANK, OF_MULTICAST };

/* What this rank cannot reach, a rank on another host or a multicast address, is at NULL. */
static ncclResult_t address_in(ncclWindow_t handle, size_t offset, enum whose whose, int rank, void **address,
                               const char *function)
{
    struct team *team;
    const struct window *window = window_find(handle, &team);
    REJECT_FOR(function, !window, "%p is not a window", (void *)handle);
    REJECT_FOR(function, !address, "the place for the address is NULL");
    int ranks = whose == OF_RANK ? team->nranks : team->nlocal;
    REJECT_FOR(function, rank < 0 || rank >= ranks, "the rank is %d, but must be 0 to %d", rank, ranks - 1);
    int peer = whose == OF_MULTICAST ? -1 : whose == OF_RANK ? local_rank_of(team, rank) : rank;
    size_t size = peer < 0 ? 0 : window->sizes[team->local_ranks[peer]];
    REJECT_FOR(function, peer >= 0 && offset >= size, "offset %zu is beyond the window's %zu bytes", offset, size);
    *address = peer < 0 ? NULL : window->flat + peer * window->stride + offset;
    return ncclSuccess;
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int local_rank, void **address)
{
    return address_in(window, offset, OF_LOCAL_RANK, local_rank, address, __func__);
}

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address)
{
    return address_in(window, offset, OF_RANK, peer, address, __func__);
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **address)
{
    return address_in(window, offset, OF_MULTICAST, 0, address, __func__);
}

/* `multicast` is NCCL's ncclMultimemHandle, a struct of one pointer. */
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t window, size_t offset, void *multicast, void **address)
{
    return multicast ? address_in(window, offset, OF_MULTICAST, 0, address, __func__)
                     : fail(ncclInvalidArgument, "%s: the multimem handle is empty", __func__);
}
