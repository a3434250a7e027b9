/* The numbers and structures are those of nvml.h and amdsmi.h. Every call gives 0 for success. */
#include "topo/management.h"
#include "base/log.h"
#include "base/util.h"
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

struct nvml_pci {
    char short_bus_id[16];
    unsigned domain, bus, device, device_id, subsystem_id;
    char bus_id[32];
};

struct nvml_fabric {
    unsigned version;
    uint8_t cluster[16];
    int status;
    unsigned clique;
    uint8_t state;
    unsigned health;
};

/* Neither library has always been safe for threads. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

/* Calls a function of the library. One that it lacks has failed. */
#define ASK(library, name, parameters, ...)                \
    ({                                                     \
        int(*function_) parameters = dlsym(library, name); \
        function_ ? function_(__VA_ARGS__) : -1;           \
    })

static void *nvml, *amd_smi;

static void *nvml_device(pci_address address)
{
    static bool tried;
    if (!tried) {
        tried = true;
        void *library = dlopen("libnvidia-ml.so.1", RTLD_LAZY | RTLD_LOCAL);
        if (library && ASK(library, "nvmlInit_v2", (void)) == 0)
            nvml = library;
        else
            log_info(LOG_INIT, "NVML is not used: %s", library ? "it does not start" : dlerror());
    }
    char bus_id[32];
    void *device = NULL;
    snprintf(bus_id, sizeof bus_id, "%08X:%02X:%02X.%X", (unsigned)(address >> 16), (unsigned)(address >> 8 & 0xff),
             (unsigned)(address >> 3 & 0x1f), (unsigned)(address & 7));
    bool found = nvml && ASK(nvml, "nvmlDeviceGetHandleByPciBusId_v2", (const char *, void **), bus_id, &device) == 0;
    return found ? device : NULL;
}

static enum answer nvml_can(void *device, void *peer, int capability)
{
    enum { STATUS_OK = 0, STATUS_UNKNOWN = 6 };
    int status = STATUS_UNKNOWN;
    if (ASK(nvml, "nvmlDeviceGetP2PStatus", (void *, void *, int, int *), device, peer, capability, &status))
        return ANSWER_UNKNOWN;
    return status == STATUS_OK ? ANSWER_YES : status == STATUS_UNKNOWN ? ANSWER_UNKNOWN : ANSWER_NO;
}

/* For a peer that NVML may not open: a link leads to it, or to a switch. */
static bool nvml_has_link(void *device, pci_address peer)
{
    enum { MOST_LINKS = 36, SWITCH = 2 };
    for (unsigned link = 0; link < MOST_LINKS; link++) {
        int active = 0, far_end = 0;
        struct nvml_pci pci = {0};
        if (ASK(nvml, "nvmlDeviceGetNvLinkState", (void *, unsigned, int *), device, link, &active) || !active)
            continue;
        ASK(nvml, "nvmlDeviceGetNvLinkRemoteDeviceType", (void *, unsigned, int *), device, link, &far_end);
        ASK(nvml, "nvmlDeviceGetNvLinkRemotePciInfo_v2", (void *, unsigned, struct nvml_pci *), device, link, &pci);
        if (far_end == SWITCH || pci_address_at(pci.domain, pci.bus, pci.device, 0) == peer)
            return true;
    }
    return false;
}

void nvml_examine_pair(pci_address own, pci_address other, struct gpu_pair *pair)
{
    enum { CAN_WRITE = 1, CAN_NVLINK = 2 };
    pthread_mutex_lock(&lock);
    void *device = nvml_device(own), *peer = nvml_device(other);
    if (device) {
        bool linked = (peer && nvml_can(device, peer, CAN_NVLINK) == ANSWER_YES) || nvml_has_link(device, other);
        pair->linked = linked ? ANSWER_YES : ANSWER_NO;
    }
    if (device && peer && pair->peer_access == ANSWER_UNKNOWN)
        pair->peer_access = nvml_can(device, peer, CAN_WRITE);
    pthread_mutex_unlock(&lock);
}

/* The GPUs of a lone NVSwitch host have completed too, and have no cluster. */
uint64_t nvml_clique(pci_address gpu)
{
    enum { COMPLETED = 3 };
    struct nvml_fabric fabric = {.version = 2 << 24 | sizeof fabric};
    pthread_mutex_lock(&lock);
    void *device = nvml_device(gpu);
    bool told =
        device && ASK(nvml, "nvmlDeviceGetGpuFabricInfoV", (void *, struct nvml_fabric *), device, &fabric) == 0;
    pthread_mutex_unlock(&lock);
    uint64_t cluster[2];
    memcpy(cluster, fabric.cluster, sizeof cluster);
    if (!told || fabric.state != COMPLETED || fabric.status || !(cluster[0] | cluster[1]))
        return 0;
    return hash_mix(hash_mix(hash_mix(1, cluster[0]), cluster[1]), fabric.clique) | 1;
}

static void *amd_smi_device(pci_address address)
{
    enum { GPUS_ONLY = 2 };
    static const char *const names[] = {"libamd_smi.so.26", "libamd_smi.so.25", "libamd_smi.so.24", "libamd_smi.so"};
    static bool tried;
    if (!tried) {
        tried = true;
        void *library = NULL;
        for (size_t i = 0; i < COUNT_OF(names) && !library; i++)
            library = dlopen(names[i], RTLD_LAZY | RTLD_LOCAL);
        if (library && ASK(library, "amdsmi_init", (uint64_t), GPUS_ONLY) == 0)
            amd_smi = library;
        else
            log_info(LOG_INIT, "AMD SMI is not used: %s", library ? "it does not start" : dlerror());
    }
    void *device = NULL;
    bool found =
        amd_smi && !ASK(amd_smi, "amdsmi_get_processor_handle_from_bdf", (uint64_t, void **), address, &device);
    return found ? device : NULL;
}

void amd_smi_examine_pair(pci_address own, pci_address other, struct gpu_pair *pair)
{
    enum { XGMI = 2 };
    uint64_t hops;
    int type;
    bool reaches;
    pthread_mutex_lock(&lock);
    void *device = amd_smi_device(own), *peer = amd_smi_device(other);
    if (device && peer) {
        if (!ASK(amd_smi, "amdsmi_topo_get_link_type", (void *, void *, uint64_t *, int *), device, peer, &hops, &type))
            pair->linked = type == XGMI ? ANSWER_YES : ANSWER_NO;
        if (pair->peer_access == ANSWER_UNKNOWN &&
            !ASK(amd_smi, "amdsmi_is_P2P_accessible", (void *, void *, bool *), device, peer, &reaches))
            pair->peer_access = reaches ? ANSWER_YES : ANSWER_NO;
    }
    pthread_mutex_unlock(&lock);
}
