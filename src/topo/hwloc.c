/* The numbers and structures are those of hwloc.h for libhwloc.so.15. */
#include "base/log.h"
#include "topo/pci_tree.h"
#include <dlfcn.h>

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
        uint16_t class;
    } *pci;
    int depth;
    unsigned logical_index;
    const struct hwloc_object *next_cousin, *previous_cousin, *parent;
    const void *siblings_and_children[13];
    const void *cpuset, *complete_cpuset, *nodeset;
};

static pci_address address_of(const struct hwloc_object *object)
{
    return pci_address_at(object->pci->domain, object->pci->bus, object->pci->device, object->pci->function);
}

/* Returns the node's index. Above a device or a switch come the downstream and the upstream port of the next switch,
 * or else a root port and the host bridge. */
static int add(struct pci_tree *tree, const struct hwloc_object *object, int numa)
{
    for (int i = 0; i < tree->count; i++)
        if (tree->nodes[i].hwloc_object == object)
            return i;
    const struct hwloc_object *above = object;
    int bridges = 0;
    while (bridges < 3 && (above = above->parent)->type == OBJECT_BRIDGE)
        bridges++;
    int parent = bridges == 3 ? add(tree, object->parent->parent, numa) : PCI_NO_SWITCH;
    return pci_tree_add(tree, (struct pci_node){address_of(object), object->pci->class << 8, numa, parent, object});
}

void hwloc_add_devices(struct pci_tree *tree)
{
    void *library = dlopen("libhwloc.so.15", RTLD_LAZY | RTLD_LOCAL), *topology;
    if (!library) {
        log_info(LOG_INIT, "PCI distances are unknown, except from NCCL_TOPO_FILE: %s", dlerror());
        return;
    }
    int (*init)(void **) = dlsym(library, "hwloc_topology_init");
    int (*set_flags)(void *, unsigned long) = dlsym(library, "hwloc_topology_set_flags");
    int (*set_io_filter)(void *, int) = dlsym(library, "hwloc_topology_set_io_types_filter");
    int (*set_components)(void *, unsigned long, const char *) = dlsym(library, "hwloc_topology_set_components");
    int (*discover)(void *) = dlsym(library, "hwloc_topology_load");
    const struct hwloc_object *(*object_at)(void *, int, unsigned) = dlsym(library, "hwloc_get_obj_by_depth");
    int (*first_of)(const void *) = dlsym(library, "hwloc_bitmap_first");
    void (*destroy)(void *) = dlsym(library, "hwloc_topology_destroy");
    if (!init || !set_flags || !set_io_filter || !set_components || !discover || !object_at || !first_of || !destroy ||
        init(&topology))
        return;
    /* The first would move this thread from processor to processor. The others would open drivers and displays. */
    static const char *const unwanted[] = {"x86", "cuda", "nvml", "rsmi", "levelzero", "opencl", "gl"};
    for (size_t i = 0; i < COUNT_OF(unwanted); i++)
        set_components(topology, BLACKLIST, unwanted[i]);
    /* A rank is often confined to one socket, and its peers' GPUs may be on another. */
    bool loaded =
        !set_flags(topology, INCLUDE_DISALLOWED) && !set_io_filter(topology, KEEP_IMPORTANT) && !discover(topology);
    for (const struct hwloc_object *device = loaded ? object_at(topology, DEPTH_OF_PCI_DEVICES, 0) : NULL; device;
         device = device->next_cousin) {
        const struct hwloc_object *processors = device->parent;
        while (processors->type == OBJECT_BRIDGE)
            processors = processors->parent;
        if (!pci_tree_find(tree, address_of(device)))
            add(tree, device, first_of(processors->nodeset));
    }
    destroy(topology);
}
