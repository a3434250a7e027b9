#include "mem/shared.h"
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

/* The seals keep any rank from shrinking the memory under the others. */
static ncclResult_t create_shared(const char *name, size_t bytes, int *fd)
{
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0 || ftruncate(*fd, bytes) != 0 ||
        fcntl(*fd, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0)
        return fail_errno("cannot make %zu bytes of shared memory", bytes);
    return ncclSuccess;
}

/* A host's first rank makes the memory. It offers it before one barrier, and may withdraw it after a second. */
static ncclResult_t share(struct team *team, uint64_t key, const char *name, size_t bytes, void **memory, int *fd)
{
    if (team->local_rank == 0) {
        TRY(create_shared(name, bytes, fd));
        if (team->nlocal > 1)
            TRY(team_offer_fd(team, key, *fd));
    }
    TRY(bootstrap_allgather(team, NULL, NULL, 0));
    if (team->local_rank != 0)
        TRY(team_fetch_fd(team, team->local_ranks[0], key, fd));
    struct stat status;
    if (*fd < 0 || fstat(*fd, &status) != 0 || (size_t)status.st_size != bytes)
        return fail(ncclInvalidUsage, "the ranks of a host disagree on the size of the shared memory \"%s\"", name);
    *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0);
    if (*memory == MAP_FAILED)
        return fail_errno("cannot map %zu bytes of shared memory", bytes);
    return bootstrap_allgather(team, NULL, NULL, 0);
}

ncclResult_t shared_memory_map(struct team *team, const char *name, size_t bytes, void **memory, int *descriptor)
{
    uint64_t key = UINT64_C(1) << 63;
    int fd = -1;
    void *mapped = MAP_FAILED;
    ncclResult_t result = share(team, key, name, MAX(bytes, 1), &mapped, &fd);
    team_withdraw_fd(team, key);
    if (descriptor)
        *descriptor = fd;
    else if (fd >= 0)
        close(fd);
    if (result == ncclSuccess) {
        *memory = mapped;
        return ncclSuccess;
    }
    if (mapped != MAP_FAILED)
        munmap(mapped, MAX(bytes, 1));
    return team_fail(team, result, "%s", error_text());
}
