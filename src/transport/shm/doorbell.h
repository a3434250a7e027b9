/* How a sleeping rank is woken by another thread or process on its host. A bell is a datagram socket rather than a
 * futex so that one poll() can wait for it, for other ranks' bells and for the network together. */
#pragma once

#include "base/error.h"
#include <stdint.h>

struct bell {
    int fd;
    uint64_t name; /* never 0 */
};

ncclResult_t bell_open(struct bell *bell);
void bell_close(struct bell *bell);
/* Makes the named bell readable, which may be `from` itself. Safe from any thread. */
void bell_ring(const struct bell *from, uint64_t name);
void bell_silence(const struct bell *bell);
