/* Which of a host's RDMA ports a rank uses. */
#pragma once

#include "base/settings.h"
#include "topo/pci.h"

#define RDMA_DIRECTORY "/sys/class/infiniband"
enum { MOST_RAILS = 4, ADAPTER_NAME_BYTES = 72 };

struct adapter_user {
    pci_address gpu; /* 0 for a host rank, which is near the adapters of the processors that it may run on */
    int local_rank, nlocal;
};

/* Of the ports that are up and that NCCL_IB_HCA admits, the user's share of the nearest, as "mlx5_0:1,mlx5_1:1".
 * Returns how many. `directory` is RDMA_DIRECTORY except in tests. */
int adapters_choose(const char *directory, const struct settings *settings, struct adapter_user user,
                    char names[MOST_RAILS * ADAPTER_NAME_BYTES]);
