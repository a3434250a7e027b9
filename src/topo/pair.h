/* What lies between two GPUs of one host, and whether the settings let them use each other's memory. */
#pragma once

#include "base/settings.h"
#include "topo/pci.h"

enum answer { ANSWER_UNKNOWN, ANSWER_NO, ANSWER_YES };

struct gpu_pair {
    enum answer linked; /* by NVLink or xGMI */
    enum answer peer_access;
    bool hidden;      /* this process's driver does not list the second GPU */
    bool needs_flush; /* of the receiver's HDP cache after a write over PCIe */
    uint32_t *hdp;    /* the register that does it, if this process has one */
    enum distance distance;
};

/* Adds what NVML or AMD SMI, and hwloc, know to what the GPU's driver has told. Each is opened only if it is needed,
 * and none is required. The distance of a pair that has neither a link nor peer access is left unknown. */
void pair_complete(enum device_kind vendor, pci_address own, pci_address other, struct gpu_pair *pair);

enum { P2P_NEVER = -1 };

/* The greatest distance at which GPUs map each other, or P2P_NEVER. `gpus` is how many of the host's the job uses. */
int p2p_level(const struct settings *settings, enum device_kind vendor, int gpus);
bool p2p_is_disabled(const struct settings *settings);
bool pair_may_map(const struct settings *settings, int level, const struct gpu_pair *pair);

/* Whether NCCL_NET_GDR_LEVEL lets an adapter at that distance use a GPU's memory. An unknown one counts as SYS. */
bool gpudirect_reaches(const struct settings *settings, enum distance distance);
bool gpudirect_is_disabled(const struct settings *settings);

/* The words of NCCL's logs and of `nvidia-smi topo`. */
const char *distance_name(enum device_kind vendor, enum distance distance);
