#include "base/log.h"
#include "base/settings.h"
#include "topo/pci_tree.h"

static struct pci_tree tree;

/* Once in a process, since hwloc takes long on a large machine. */
static void load(void)
{
    static struct settings settings; /* off a small stack */
    settings_load(&settings);        /* a bad value leaves its default, and is reported at init */
    const char *path = settings.topo_file;
    bool is_default = strcmp(path, settings_table[SETTING_topo_file].fallback) == 0;
    char why[TOPOLOGY_CAUSE_BYTES];
    if ((!is_default || access(path, F_OK) == 0) && !topology_file_read(path, &tree, why))
        log_notice("going on without NCCL_TOPO_FILE=%s: %s", path, why);
    hwloc_add_devices(&tree);
}

static const struct pci_tree *this_host(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return &tree;
}

static const struct pci_node *top_of(const struct pci_node *node)
{
    while (node->parent != PCI_NO_SWITCH)
        node = &tree.nodes[node->parent];
    return node;
}

enum distance pci_distance(pci_address a, pci_address b)
{
    const struct pci_node *first = pci_tree_find(this_host(), a), *second = pci_tree_find(this_host(), b);
    if (!first || !second)
        return DISTANCE_UNKNOWN;
    if (top_of(first) != top_of(second))
        return first->numa == second->numa ? DISTANCE_PHB : DISTANCE_SYS;
    return first->parent == second->parent ? DISTANCE_PIX : DISTANCE_PXB;
}

void pci_dump(const char *path)
{
    if (!topology_file_write(path, this_host()))
        log_notice("cannot write NCCL_TOPO_DUMP_FILE=%s: %m", path);
}
