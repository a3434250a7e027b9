/* The vendors' management libraries, which are opened at run time. Unlike the drivers, they also know the GPUs that
 * CUDA_VISIBLE_DEVICES and its kin hide, though not those that a cgroup does. */
#pragma once

#include "topo/pair.h"

/* These leave alone what they cannot tell. */
void nvml_examine_pair(pci_address own, pci_address other, struct gpu_pair *pair);
void amd_smi_examine_pair(pci_address own, pci_address other, struct gpu_pair *pair);

/* Equal for the GPUs that NVLink joins across hosts, and 0 for a GPU on no such fabric. */
uint64_t nvml_clique(pci_address gpu);
