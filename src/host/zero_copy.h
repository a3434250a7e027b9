/* Collectives that read peers' buffers in place, for ranks of one host whose buffers are registered.
 *
 * Only a buffer's owner knows that it is registered, so the ranks first trade letters on the board. If all the buffers
 * are, each rank fetches what it needs; if not, the call runs on the board after all. Two ranks that trade long blocks
 * need not register them, since the kernel can fetch those. No rank writes to a peer's buffer, which may have been put
 * to another use after an abort. */
#pragma once

#include "host/message.h"

enum { DIRECT_FROM_BYTES = 64 * 1024 };

struct direct;

/* Zeroed memory that the ranks share. */
struct direct_shared {
    _Atomic uint64_t from_step; /* the board's step from which letters are traded, or 0 */
    _Atomic bool abandoned;
    _Atomic bool kernel_refused; /* changes only between the two meetings of a call, so all ranks see the same */
};

ncclResult_t direct_open(struct host_rank *rank, struct direct_shared *shared, struct direct **direct);
/* These two take NULL. A rank abandons before a failed call returns, and so before its buffers can change. */
void direct_close(struct direct *direct);
void direct_abandon(struct direct *direct);

/* For a call of DIRECT_FROM_BYTES or more that the board could run. All ranks give the same answer. Unless the kernel
 * may fetch, it is false until they have made a window, or one has passed a registered buffer a few calls earlier. */
bool direct_start(struct direct *direct, const struct call *call);
enum host_progress direct_advance(struct direct *direct);
