/* Cross Memory Attach (CMA): Linux reads a peer's ordinary memory in one copy, where shared memory takes two. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* The kernel must pin each page, so this pays only once staging would crowd a core's cache. */
enum { CMA_FROM_BYTES = 256 * 1024 };

/* What a rank tells its peers. A process id may mean another process to them, in another namespace or after the rank's
 * death, so each read also fetches a random number from the rank's private memory. */
struct cma_peer {
    pid_t pid;
    const uint64_t *seal_at;
    uint64_t seal;
};

struct cma_peer cma_of_self(const uint64_t *random);

/* False if the kernel refuses or the process is another. `to` may then hold anything. */
bool cma_read(const struct cma_peer *peer, void *to, const void *from, size_t bytes);
