/* The stand-in libnvidia-ml.so.1 and libamd_smi.so. A handle is a GPU's number plus one. */
#include "pose.h"
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default"))) int

enum { NVML_INVALID = 2, NVML_NOT_SUPPORTED = 3, NVML_NOT_FOUND = 6, NVML_NO_DRIVER = 9, NVML_WRONG_VERSION = 25 };
enum { SMI_NOT_FOUND = 31, SMI_NO_DRIVER = 34 };

static bool starts(void)
{
    return pose_taken() && !fails("management");
}

EXPORT nvmlInit_v2(void)
{
    return starts() ? 0 : NVML_NO_DRIVER;
}

EXPORT nvmlDeviceGetHandleByPciBusId_v2(const char *bus_id, intptr_t *device)
{
    unsigned bus;
    if (sscanf(bus_id, "%*x:%x:00.0", &bus) != 1)
        return NVML_INVALID;
    *device = pose_gpu_on_bus(bus) + 1;
    return *device ? 0 : NVML_NOT_FOUND;
}

EXPORT nvmlDeviceGetP2PStatus(intptr_t device, intptr_t peer, int capability, int *status)
{
    enum { NVLINK = 2, UNSUPPORTED = 5 };
    *status = (capability == NVLINK ? pose_links : pose_reaches)(device - 1, peer - 1) ? 0 : UNSUPPORTED;
    return 0;
}

/* Link i leads to the host's GPU i, or to the switch. */
EXPORT nvmlDeviceGetNvLinkState(intptr_t device, unsigned link, int *active)
{
    int gpu = device - 1, peer = gpu - gpu % POSE_GPUS + link;
    if ((int)link >= pose_taken()->gpus)
        return NVML_INVALID;
    *active = peer != gpu && pose_links(gpu, peer);
    return pose_taken()->linked > 1 ? 0 : NVML_NOT_SUPPORTED;
}

EXPORT nvmlDeviceGetNvLinkRemoteDeviceType(intptr_t device, unsigned link, int *type)
{
    enum { GPU = 0, SWITCH = 2 };
    (void)device, (void)link;
    *type = pose_taken()->switched ? SWITCH : GPU;
    return 0;
}

EXPORT nvmlDeviceGetNvLinkRemotePciInfo_v2(intptr_t device, unsigned link, unsigned words[17])
{
    enum { BUS = 5 };
    (void)device;
    memset(words, 0, 17 * sizeof *words);
    words[BUS] = pose_taken()->switched ? 0xff : pose_bus(link);
    return 0;
}

EXPORT nvmlDeviceGetGpuFabricInfoV(intptr_t device, unsigned words[9])
{
    enum { VERSION, CLUSTER, CLIQUE = 6, STATE, COMPLETED = 3 };
    if (words[VERSION] != 0x02000024)
        return NVML_WRONG_VERSION;
    memset(&words[CLUSTER], 0, 8 * sizeof *words);
    words[CLUSTER] = pose_taken()->fabric;
    words[CLIQUE] = (device - 1) / POSE_GPUS / HOSTS_IN_CLIQUE;
    words[STATE] = pose_taken()->switched ? COMPLETED : 0;
    return 0;
}

EXPORT amdsmi_init(uint64_t flags)
{
    enum { GPUS = 2 };
    return flags == GPUS && starts() ? 0 : SMI_NO_DRIVER;
}

EXPORT amdsmi_get_processor_handle_from_bdf(uint64_t address, intptr_t *device)
{
    *device = pose_gpu_on_bus(address >> 8) + 1;
    return *device ? 0 : SMI_NOT_FOUND;
}

EXPORT amdsmi_topo_get_link_type(intptr_t device, intptr_t peer, uint64_t *hops, int *type)
{
    enum { PCIE = 1, XGMI = 2 };
    *type = pose_links(device - 1, peer - 1) ? XGMI : PCIE;
    *hops = *type == XGMI ? 1 : 2;
    return 0;
}

EXPORT amdsmi_is_P2P_accessible(intptr_t device, intptr_t peer, bool *accessible)
{
    *accessible = pose_reaches(device - 1, peer - 1);
    return 0;
}
