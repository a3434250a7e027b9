/* Links through UCX, for InfiniBand and RoCE. UCX is opened at run time. None of this needs the event loop's lock. */
#pragma once

#include "bootstrap/team.h"
#include "transport/net/adapters.h"

/* Whether this host has an RDMA port that is up, and that the settings allow. */
bool ucx_finds_rdma(const struct settings *settings);

/* One rank's end of its team's UCX links, which are numbered from 0 to `nlinks` - 1. It rings the team's doorbell when
 * it has moved bytes in the background. */
struct ucx_port;
ncclResult_t ucx_port_open(const struct team *team, int nlinks, struct ucx_port **port);
/* After its links. The process's last port gives what is on its way GRACE_TIME to leave, if `flushing`. */
void ucx_port_close(struct ucx_port *port, bool flushing);
const void *ucx_port_address(const struct ucx_port *port, size_t *size);
struct adapter_facts ucx_port_adapters(const struct ucx_port *port);
/* These set and clear the memory's key. */
ncclResult_t ucx_port_register(struct ucx_port *port, struct link_memory *memory);
void ucx_port_deregister(struct ucx_port *port, struct link_memory *memory);

/* A number serves once. If UCX cannot reach the peer, the link is broken from the start. When a link breaks, it resets
 * the socket `alarm_fd` unless that is -1, so that both ends notice even if neither is using the link. */
ncclResult_t ucx_link_open(struct ucx_port *port, int number, const void *peer_address, int number_at_peer,
                           int alarm_fd, struct link **link);
