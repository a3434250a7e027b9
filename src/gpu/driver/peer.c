#include "gpu/driver/peer.h"
#include "gpu/driver/driver.h"
#include "topo/management.h"

/* From cuda.h. */
enum { HANDLE_FABRIC = 8, PINNED = 1, ON_DEVICE = 1 };

static int ordinal_at(const struct gpu_device *gpu, pci_address address)
{
    int ordinal = runtime_count_devices(gpu->kind);
    for (char bus_id[32]; --ordinal >= 0;)
        if (STATUS_OF(gpu, device_bus_id, bus_id, sizeof bus_id, ordinal) == 0 && pci_address_of(bus_id) == address)
            break;
    return ordinal;
}

struct gpu_pair runtime_examine_pair(const struct gpu_device *gpu, pci_address own, pci_address other)
{
    /* MIG instances of one GPU. */
    if (own == other)
        return (struct gpu_pair){ANSWER_NO, ANSWER_NO, .distance = DISTANCE_SAME_GPU};
    int peer = ordinal_at(gpu, other), linked = 0;
    struct gpu_pair pair = {.hidden = peer < 0};
    if (!pair.hidden) {
        pair.peer_access = runtime_can_access_peer(gpu, peer) ? ANSWER_YES : ANSWER_NO;
        if (STATUS_OF(gpu, are_linked, &linked, gpu->ordinal, peer) == 0)
            pair.linked = linked ? ANSWER_YES : ANSWER_NO;
    }
    pair_complete(gpu->kind, own, other, &pair);
    struct gpu_properties properties = {0};
    pair.needs_flush = gpu->kind == DEVICE_HIP && pair.linked != ANSWER_YES &&
                       STATUS_OF(gpu, describe, &properties, gpu->ordinal) == 0 && properties.incoherent;
    properties.hdp = NULL;
    if (pair.needs_flush && !pair.hidden && STATUS_OF(gpu, describe, &properties, peer) == 0)
        pair.hdp = properties.hdp;
    return pair;
}

uint64_t runtime_clique(const struct gpu_device *gpu, pci_address own)
{
    int supported = 0;
    return STATUS_OF(gpu, has_fabric_handles, &supported, gpu->ordinal) == 0 && supported ? nvml_clique(own) : 0;
}

ncclResult_t runtime_fabric_create(const struct gpu_device *gpu, size_t bytes, physical_handle *handle, void *exported)
{
    struct virtual_properties properties = {PINNED, HANDLE_FABRIC, ON_DEVICE, gpu->ordinal};
    TRY(CALL(gpu, virtual_create, handle, bytes, &properties, 0));
    ncclResult_t result = CALL(gpu, virtual_export, exported, *handle, HANDLE_FABRIC, 0);
    if (result != ncclSuccess)
        runtime_virtual_release(gpu, *handle);
    return result;
}

ncclResult_t runtime_fabric_import(const struct gpu_device *gpu, const void *exported, physical_handle *handle)
{
    return CALL(gpu, virtual_import, handle, (void *)exported, HANDLE_FABRIC);
}
