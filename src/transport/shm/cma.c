#include "transport/shm/cma.h"
#include "base/log.h"
#include <sys/uio.h>
#include <unistd.h>

struct cma_peer cma_of_self(const uint64_t *random)
{
    return (struct cma_peer){getpid(), random, *random};
}

bool cma_read(const struct cma_peer *peer, void *to, const void *from, size_t bytes)
{
    uint64_t seal;
    struct iovec here[] = {{&seal, sizeof seal}, {to, bytes}};
    struct iovec there[] = {{(void *)peer->seal_at, sizeof seal}, {(void *)from, bytes}};
    ssize_t copied = process_vm_readv(peer->pid, here, 2, there, 2, 0);
    if (copied == (ssize_t)(sizeof seal + bytes) && seal == peer->seal)
        return true;
    if (copied < 0)
        log_info(LOG_SHM, "cannot read from process %d, so its data is staged: %m", peer->pid);
    else
        log_info(LOG_SHM, "cannot read from process %d, so its data is staged: the buffer was not found", peer->pid);
    return false;
}
