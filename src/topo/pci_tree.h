/* A host's PCI switches and devices, and the sources that tell of them. */
#pragma once

#include "base/util.h"
#include "topo/pci.h"

enum { PCI_NO_SWITCH = -1 };

/* A switch is one node, with its ports. It comes before what hangs from it. */
struct pci_node {
    pci_address address;
    unsigned class;
    int numa, parent;
    const void *hwloc_object;
};

struct pci_tree {
    struct pci_node *nodes;
    int count;
};

/* Returns the node's index, or -1 without memory. */
static inline int pci_tree_add(struct pci_tree *tree, struct pci_node node)
{
    struct pci_node *nodes = reallocarray(tree->nodes, tree->count + 1, sizeof node);
    if (!nodes)
        return -1;
    tree->nodes = nodes;
    nodes[tree->count] = node;
    return tree->count++;
}

static inline const struct pci_node *pci_tree_find(const struct pci_tree *tree, pci_address address)
{
    for (int i = 0; address && i < tree->count; i++)
        if (tree->nodes[i].address == address)
            return &tree->nodes[i];
    return NULL;
}

/* Adds the devices that the tree lacks, if hwloc 2 is installed. */
void hwloc_add_devices(struct pci_tree *tree);

/* NCCL's topology files. A failed read adds nothing, and says why. A failed write sets errno. */
enum { TOPOLOGY_CAUSE_BYTES = 256 };
bool topology_file_read(const char *path, struct pci_tree *tree, char why[TOPOLOGY_CAUSE_BYTES]);
bool topology_file_write(const char *path, const struct pci_tree *tree);
