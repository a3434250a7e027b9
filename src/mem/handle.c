/* Ranks pass each other descriptors, so an opaque handle travels in a small file. */
#include "mem/handle.h"
#include "base/process.h"
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>

ncclResult_t memory_file_create(const char *name, size_t bytes, int *descriptor)
{
    reserve_standard_descriptors();
    int file = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    sigset_t before = write_signals_hold();
    bool has_size = file >= 0 && ftruncate(file, (off_t)bytes) == 0;
    write_signals_drop(&before);
    if (has_size && fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) == 0) {
        *descriptor = file;
        return ncclSuccess;
    }
    ncclResult_t result = fail_errno("cannot make %zu bytes of shared memory", bytes);
    if (file >= 0)
        close(file);
    return result;
}

ncclResult_t memory_offer(struct mapper mapper, struct team *team, uint64_t key, const union memory_handle *handle)
{
    size_t bytes = mapper.methods->opaque_bytes;
    if (!bytes)
        return team_offer_fd(team, key, handle->descriptor);
    int file;
    TRY(memory_file_create("tutti-handle", bytes, &file));
    ncclResult_t result = write(file, handle->opaque, bytes) == (ssize_t)bytes
                              ? team_offer_fd(team, key, file)
                              : fail_errno("cannot pass on a handle to memory");
    close(file);
    return result;
}

void memory_withdraw(struct team *team, uint64_t key)
{
    team_withdraw_fd(team, key);
}

ncclResult_t memory_fetch(struct mapper mapper, struct team *team, int owner, uint64_t key, union memory_handle *handle)
{
    size_t bytes = mapper.methods->opaque_bytes;
    if (!bytes)
        return team_fetch_fd(team, owner, key, &handle->descriptor);
    int file;
    TRY(team_fetch_fd(team, owner, key, &file));
    ncclResult_t result = pread(file, handle->opaque, bytes, 0) == (ssize_t)bytes
                              ? ncclSuccess
                              : fail_errno("cannot read rank %d's handle to memory", owner);
    close(file);
    return result;
}

void memory_handle_close(struct mapper mapper, const union memory_handle *handle)
{
    if (!mapper.methods->opaque_bytes)
        close(handle->descriptor);
}

ncclResult_t memory_exchange(struct team *team, const union memory_handle *own, union memory_handle **all)
{
    if (!(*all = malloc(team->nranks * sizeof *own)))
        return fail_errno("cannot allocate the memory handles of %d ranks", team->nranks);
    return bootstrap_allgather(team, own, *all, sizeof *own);
}

ncclResult_t memory_import(struct mapper mapper, struct team *team, int owner, uint64_t key, void *at, size_t bytes,
                           struct mapping *mapping)
{
    union memory_handle handle;
    TRY(memory_fetch(mapper, team, owner, key, &handle));
    ncclResult_t result = mapper.methods->map(mapper.context, &handle, at, bytes, mapping);
    memory_handle_close(mapper, &handle);
    return result;
}

void memory_unmap(struct mapper mapper, struct mapping *mapping)
{
    if (mapping->address)
        mapper.methods->unmap(mapper.context, mapping);
    *mapping = (struct mapping){0};
}
