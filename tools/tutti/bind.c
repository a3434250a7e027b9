#include "bind.h"
#include "common/device.h"
#include "topo/cache.h"
#include <ctype.h>
#include <stdio.h>

struct processor {
    int node, core, number; /* a node or a core goes by its first processor */
};

static int compare_processors(const void *left, const void *right)
{
    const struct processor *a = left, *b = right;
    return compare_integers(a->node, b->node) ?: compare_integers(a->core, b->core) ?: compare_integers(a->number, b->number);
}

/* In the order of nodes and cores. */
static int list_processors(const char *sysfs, const cpu_set_t *pool, struct processor list[CPU_SETSIZE])
{
    char name[96];
    int count = 0;
    for (int number = 0; number < CPU_SETSIZE; number++) {
        snprintf(name, sizeof name, "devices/system/cpu/cpu%d/topology/thread_siblings_list", number);
        if (CPU_ISSET(number, pool))
            list[count++] = (struct processor){0, processors_first(processors_read(sysfs, name), number), number};
    }
    cpu_set_t nodes = processors_read(sysfs, "devices/system/node/online");
    for (int node = 0; node < CPU_SETSIZE; node++) {
        if (!CPU_ISSET(node, &nodes))
            continue;
        snprintf(name, sizeof name, "devices/system/node/node%d/cpulist", node);
        cpu_set_t members = processors_read(sysfs, name);
        for (int i = 0; i < count; i++)
            list[i].node = CPU_ISSET(list[i].number, &members) ? processors_first(members, 0) : list[i].node;
    }
    qsort(list, count, sizeof *list, compare_processors);
    return count;
}

cpu_set_t bind_share(const char *sysfs, const cpu_set_t *pool, int index, int count)
{
    struct processor list[CPU_SETSIZE];
    int length = list_processors(sysfs, pool, list), cores = 0;
    for (int i = 0; i < length; i++)
        cores += i == 0 || list[i].core != list[i - 1].core;
    int units = cores >= count ? cores : length;
    int first = index * units / count, end = MAX((index + 1) * units / count, first + 1);
    cpu_set_t share = {0};
    for (int i = 0, unit = -1; i < length; i++) {
        unit += i == 0 || cores < count || list[i].core != list[i - 1].core;
        if (unit >= first && unit < end)
            CPU_SET(list[i].number, &share);
    }
    return share;
}

static cpu_set_t near_gpu(enum device_kind kind, int ordinal, const cpu_set_t *allowed)
{
    struct gpu_device gpu;
    struct gpu_properties properties;
    must(gpu_find_device(kind, ordinal, &gpu));
    must(runtime_properties(&gpu, &properties));
    char *directory = text_of("/sys/bus/pci/devices/%s", properties.bus_id);
    for (char *letter = directory; *letter; letter++)
        *letter = (char)tolower((unsigned char)*letter);
    cpu_set_t near = processors_read(directory, "local_cpulist");
    free(directory);
    CPU_AND(&near, &near, allowed);
    return CPU_COUNT(&near) ? near : *allowed;
}

cpu_set_t *bind_plan(int nranks, enum device_kind kind, int gpus)
{
    cpu_set_t allowed, *pools = allocate(nranks, sizeof *pools), *shares = allocate(nranks, sizeof *shares);
    if (sched_getaffinity(0, sizeof allowed, &allowed))
        die("--bind cannot read the processor affinity: %m");
    for (int rank = 0; rank < nranks; rank++)
        pools[rank] = !gpus ? allowed : rank < gpus ? near_gpu(kind, rank, &allowed) : pools[rank % gpus];
    for (int rank = 0; rank < nranks; rank++) {
        int index = 0, count = 1;
        for (int other = 0; other < nranks; other++) {
            bool competes = other != rank && CPU_EQUAL(&pools[other], &pools[rank]);
            count += competes;
            index += competes && other < rank;
        }
        shares[rank] = bind_share("/sys", &pools[rank], index, count);
    }
    free(pools);
    return shares;
}
