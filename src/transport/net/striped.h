/* A link that spreads long offers over further connections, which the socket threads serve side by side. Everything
 * else stays on its first connection and on the calling thread. */
#pragma once

#include "transport/link.h"

enum { MOST_STRIPES = 16 };

struct striping {
    int threads; /* that the process should have */
    int width;   /* the most connections to send over; with 0, only the peer may stripe */
    /* A further connection, which carries bytes one way, or NULL until it is open. Asking for one to send over starts
     * to make it. The doorbell rings when one opens. They stay their owner's to close, after the link. */
    struct link *(*connection)(void *owner, bool sending, int index);
    void *owner;
};

/* Takes over the first connection's link, even if it fails. */
ncclResult_t striped_link_open(struct link *first, const struct striping *striping, struct link **link);
