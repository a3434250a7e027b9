/* How a sleeping rank is woken by another thread or process on its host. A doorbell is a datagram socket rather than a
 * futex so that one poll() can wait for it, for other ranks' doorbells and for the network together. */
#pragma once

#include "base/error.h"
#include <stdbool.h>
#include <stdint.h>

struct doorbell {
    int fd;
    uint64_t name;         /* never 0 */
    bool is_brief;         /* it has a socket only while its owner sleeps. Set before anyone rings it. */
    _Atomic uint64_t echo; /* 0, or another thread's doorbell, which rings whenever this one rings itself */
};

ncclResult_t doorbell_open(struct doorbell *doorbell);
void doorbell_close(struct doorbell *doorbell);
/* A brief doorbell misses the rings between these two, and has an `fd` of -1 if no descriptor is free. */
void doorbell_suspend(struct doorbell *doorbell);
void doorbell_resume(struct doorbell *doorbell);
/* Makes the named doorbell readable, which may be `from` itself. Safe from any thread. */
void doorbell_ring(const struct doorbell *from, uint64_t name);
void doorbell_silence(const struct doorbell *doorbell);
