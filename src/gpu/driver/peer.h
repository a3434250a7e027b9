/* What a GPU's driver knows of other GPUs, and memory that GPUs of other hosts can map. */
#pragma once

#include "gpu/driver/runtime.h"
#include "topo/pair.h"

/* Everything that is known of the GPU, which is at `own`, and another of its host. Needs no current GPU. */
struct gpu_pair runtime_examine_pair(const struct gpu_device *gpu, pci_address own, pci_address other);

enum { FABRIC_HANDLE_BYTES = 64 };

/* As nvml_clique, and 0 if the driver has no fabric handles. */
uint64_t runtime_clique(const struct gpu_device *gpu, pci_address own);
/* Virtual memory whose handle, FABRIC_HANDLE_BYTES long, any process of the clique can import. */
ncclResult_t runtime_fabric_create(const struct gpu_device *gpu, size_t bytes, physical_handle *handle, void *exported);
ncclResult_t runtime_fabric_import(const struct gpu_device *gpu, const void *exported, physical_handle *handle);
