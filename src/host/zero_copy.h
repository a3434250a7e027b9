/* Collectives that read peers' buffers in place, for ranks of one host whose buffers are registered.
 *
 * Only a buffer's owner knows that it is registered, so the ranks first all-gather descriptors of their buffers. If all
 * the buffers are, each rank fetches what it needs; if not, the call is staged through shared memory after all. Two
 * ranks that trade long blocks need not register them, since CMA can read those. No rank writes to a peer's buffer,
 * which may have been put to another use after an abort. */
#pragma once

#include "host/message.h"

enum { ZERO_COPY_FROM_BYTES = 64 * 1024 };

struct zero_copy;

/* Zeroed memory that the ranks share. */
struct zero_copy_shared {
    _Atomic uint64_t from_step; /* the shared-memory collectives' step from which descriptors are traded, or 0 */
    _Atomic bool abandoned;
    _Atomic bool cma_refused; /* changes only between the two barriers of a call, so all ranks see the same */
};

ncclResult_t zero_copy_open(struct host_rank *rank, struct zero_copy_shared *shared, struct zero_copy **zc);
/* These two take NULL. A rank abandons before a failed call returns, and so before its buffers can change. */
void zero_copy_close(struct zero_copy *zc);
void zero_copy_abandon(struct zero_copy *zc);

/* For a call of ZERO_COPY_FROM_BYTES or more that could be staged in shared memory. All ranks give the same answer.
 * Unless CMA may be used, it is false until they have made a window, or one has passed a registered buffer a few calls
 * earlier. */
bool zero_copy_start(struct zero_copy *zc, const struct call *call);
enum host_progress zero_copy_advance(struct zero_copy *zc);
