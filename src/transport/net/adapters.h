/* Which of a host's network adapters a rank uses. */
#pragma once

#include "base/settings.h"
#include "topo/pci.h"

#define RDMA_DIRECTORY "/sys/class/infiniband"
enum { MOST_ADAPTERS = 64, MOST_RAILS = 4, ADAPTER_NAME_BYTES = 72 };

struct adapter_user {
    pci_address gpu; /* 0 for a host rank, which is near the adapters of the processors that it may run on */
    int local_rank, nlocal;
};

/* What the adapters that a rank has taken can do for its GPU. */
struct adapter_facts {
    enum distance distance;
    bool takes_gpu_memory, takes_dma_buf; /* by its address, and by a descriptor */
    bool flushes;                         /* what it has received into GPU memory is visible to a running kernel */
};

/* `device` is the adapter's directory among sysfs's PCI devices, or NULL. */
enum distance adapter_distance(const char *device, pci_address gpu);
/* The user's share of the nearest of `usable` adapters, as indices. Returns how many, which is at most `most`. */
int adapters_share(const enum distance *distances, int usable, struct adapter_user user, int most, int *chosen);

/* That share of the RDMA ports that are up and that NCCL_IB_HCA admits, as "mlx5_0:1,mlx5_1:1". Returns how many.
 * `directory` is RDMA_DIRECTORY except in tests. */
int adapters_choose(const char *directory, const struct settings *settings, struct adapter_user user,
                    char names[MOST_RAILS * ADAPTER_NAME_BYTES], enum distance *distance);
