/* Links through UCX, for InfiniBand and RoCE. UCX is opened at run time. None of this needs the event loop's lock. */
#pragma once

#include "base/settings.h"
#include "transport/link.h"
#include "transport/shm/doorbell.h"

/* Whether this host has an RDMA port that is up. */
bool ucx_finds_rdma(void);

/* One rank's end of all its UCX links. It rings `doorbell` when it has moved bytes in the background. */
struct ucx_port;
ncclResult_t ucx_port_open(const struct settings *settings, const struct doorbell *doorbell, struct ucx_port **port);
/* After its links. It gives their last bytes GRACE_TIME to leave, if `flushing` says that anybody wants them. */
void ucx_port_close(struct ucx_port *port, bool flushing);
const void *ucx_port_address(const struct ucx_port *port, size_t *size);

/* The tags tell this link's two directions from all else that comes to either port. `credit_fd` is a socket to the
 * same peer, which stays the caller's. */
ncclResult_t ucx_link_open(struct ucx_port *port, const void *peer_address, uint64_t send_tag, uint64_t recv_tag,
                           int credit_fd, struct link **link);
