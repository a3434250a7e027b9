/* The numbers and structures are those of hwloc.h for libhwloc.so.15. */
#include "topo/pci.h"
#include "base/log.h"
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

enum { OBJECT_BRIDGE = 14, DEPTH_OF_PCI_DEVICES = -5, KEEP_IMPORTANT = 3, INCLUDE_DISALLOWED = 1, BLACKLIST = 1 };

/* The first fields of struct hwloc_obj. */
struct hwloc_object {
    int type;
    const char *subtype;
    unsigned os_index;
    const char *name;
    uint64_t total_memory;
    const struct {
        uint16_t domain;
        uint8_t bus, device, function;
    } *pci;
    int depth;
    unsigned logical_index;
    const struct hwloc_object *next_cousin, *previous_cousin, *parent;
};

static void *topology; /* kept, since loading it takes long on a large machine */
static const struct hwloc_object *devices;

static void load(void)
{
    void *library = dlopen("libhwloc.so.15", RTLD_LAZY | RTLD_LOCAL);
    if (!library) {
        log_info(LOG_INIT, "the distances between GPUs are unknown: %s", dlerror());
        return;
    }
    int (*init)(void **) = dlsym(library, "hwloc_topology_init");
    int (*set_flags)(void *, unsigned long) = dlsym(library, "hwloc_topology_set_flags");
    int (*set_io_filter)(void *, int) = dlsym(library, "hwloc_topology_set_io_types_filter");
    int (*set_components)(void *, unsigned long, const char *) = dlsym(library, "hwloc_topology_set_components");
    int (*discover)(void *) = dlsym(library, "hwloc_topology_load");
    const struct hwloc_object *(*object_at)(void *, int, unsigned) = dlsym(library, "hwloc_get_obj_by_depth");
    if (!init || !set_flags || !set_io_filter || !set_components || !discover || !object_at || init(&topology))
        return;
    /* The first would move this thread from processor to processor. The others would open drivers and displays. */
    static const char *const unwanted[] = {"x86", "cuda", "nvml", "rsmi", "levelzero", "opencl", "gl"};
    for (size_t i = 0; i < sizeof unwanted / sizeof *unwanted; i++)
        set_components(topology, BLACKLIST, unwanted[i]);
    /* A rank is often confined to one socket, and its peers' GPUs may be on another. */
    if (!set_flags(topology, INCLUDE_DISALLOWED) && !set_io_filter(topology, KEEP_IMPORTANT) && !discover(topology))
        devices = object_at(topology, DEPTH_OF_PCI_DEVICES, 0);
}

pci_address pci_address_of(const char *bus_id)
{
    unsigned domain, bus, device, function;
    bool whole = sscanf(bus_id, "%x:%x:%x.%x", &domain, &bus, &device, &function) == 4;
    return whole ? pci_address_at(domain, bus, device, function) : 0;
}

static const struct hwloc_object *device_at(pci_address address)
{
    const struct hwloc_object *at = devices;
    while (at && pci_address_at(at->pci->domain, at->pci->bus, at->pci->device, at->pci->function) != address)
        at = at->next_cousin;
    return at;
}

/* The processors that a device is attached to. */
static const struct hwloc_object *locality_of(const struct hwloc_object *object)
{
    do
        object = object->parent;
    while (object->type == OBJECT_BRIDGE);
    return object;
}

/* Above a device come a switch's downstream port and its upstream port, for each switch, and then a root port and the
 * host bridge. */
enum distance pci_distance(pci_address a, pci_address b)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    const struct hwloc_object *first = device_at(a), *second = device_at(b);
    if (!first || !second)
        return DISTANCE_UNKNOWN;
    const struct hwloc_object *locality = locality_of(first);
    if (locality != locality_of(second))
        return DISTANCE_SYS;
    for (int up = 1; (first = first->parent) != locality && first->parent != locality; up++) {
        int down = 1;
        for (const struct hwloc_object *bridge = second->parent; bridge != locality; bridge = bridge->parent, down++)
            if (bridge == first)
                return up <= 2 && down <= 2 ? DISTANCE_PIX : DISTANCE_PXB;
    }
    return DISTANCE_PHB;
}
