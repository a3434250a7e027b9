/* How far apart two devices are on the PCI bus, from NCCL_TOPO_FILE and then from hwloc 2. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>

/* From the highest bits: the domain, 8 bits of bus, 5 of device and 3 of function. */
typedef uint64_t pci_address;

enum distance {
    DISTANCE_SAME_GPU,
    DISTANCE_LINK, /* NVLink or xGMI */
    DISTANCE_PIX,  /* one PCIe switch */
    DISTANCE_PXB,  /* several switches */
    DISTANCE_PHB,  /* a host bridge, within one NUMA node */
    DISTANCE_SYS,  /* the link between NUMA nodes */
    DISTANCE_UNKNOWN,
};

static inline pci_address pci_address_at(uint64_t domain, unsigned bus, unsigned device, unsigned function)
{
    return domain << 16 | bus << 8 | device << 3 | function;
}

/* Reads a bus id such as "0000:3b:00.0". Anything else gives 0. */
static inline pci_address pci_address_of(const char *bus_id)
{
    unsigned domain, bus, device, function;
    bool whole = sscanf(bus_id, "%x:%x:%x.%x", &domain, &bus, &device, &function) == 4;
    return whole ? pci_address_at(domain, bus, device, function) : 0;
}

/* Unknown for a device that neither source lists. */
enum distance pci_distance(pci_address a, pci_address b);
/* Writes what both list in NCCL's XML, or prints a notice. */
void pci_dump(const char *path);
