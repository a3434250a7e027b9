/* The network proxy: a thread that joins a rank's FIFOs to its links. It makes no GPU call and knows nothing of the
 * rank's calls, since each message says how long it is. */
#pragma once

#include "gpu/gpu.h"
#include "kernels/fifo_layout.h"
#include "transport/link.h"

enum { NET_PROXY_BLOCKS = 32 }; /* the most that a FIFO may have */

struct net_proxy;

ncclResult_t net_proxy_open(struct gpu_rank *rank, struct net_proxy **proxy);
/* The end is the kernel's, with the host's addresses. Its memory must outlive the proxy. */
ncclResult_t net_proxy_add(struct net_proxy *proxy, enum lane lane, struct fifo_end end, struct link_memory *slots);

/* The rest take NULL. This one follows each launch. */
void net_proxy_wake(struct net_proxy *proxy);
/* Waits until the links have taken all that kernels have sent. False if nothing has moved for that long, or the team
 * has failed. */
bool net_proxy_flush(struct net_proxy *proxy, uint64_t timeout_ns);
void net_proxy_close(struct net_proxy *proxy);
