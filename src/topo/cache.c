#include "topo/cache.h"
#include "base/util.h"
#include <ctype.h>
#include <stdio.h>

#define LAST_CACHE "devices/system/cpu/cpu%d/cache/index3/"

cpu_set_t processors_read(const char *directory, const char *name)
{
    char list[4096] = "", *rest = list;
    cpu_set_t set = {0};
    read_first_line(directory, name, list, sizeof list);
    while (isdigit((unsigned char)*rest)) {
        long first = strtol(rest, &rest, 10), last = *rest == '-' ? strtol(rest + 1, &rest, 10) : first;
        for (long number = first; number <= MIN(last, CPU_SETSIZE - 1); number++)
            CPU_SET(number, &set);
        rest += *rest == ',';
    }
    return set;
}

int processors_first(cpu_set_t set, int otherwise)
{
    for (int number = 0; number < CPU_SETSIZE; number++)
        if (CPU_ISSET(number, &set))
            return number;
    return otherwise;
}

static cpu_set_t cache_sharers(const char *sysfs, int processor)
{
    char name[96];
    snprintf(name, sizeof name, LAST_CACHE "shared_cpu_list", processor);
    return processors_read(sysfs, name);
}

size_t cache_share(const char *sysfs, long processors, int nranks)
{
    char name[96], kib[32] = "32768";
    snprintf(name, sizeof name, LAST_CACHE "size", 0);
    read_first_line(sysfs, name, kib, sizeof kib);
    cpu_set_t cache = cache_sharers(sysfs, 0);
    long sharers = CPU_COUNT(&cache);
    size_t caches = sharers && processors > sharers ? processors / sharers : 1;
    return strtoul(kib, NULL, 10) * KIB / divide_up(nranks, caches);
}

static bool holds(cpu_set_t whole, cpu_set_t part)
{
    CPU_AND(&whole, &whole, &part);
    return CPU_EQUAL(&whole, &part);
}

int cache_domain(const char *sysfs, cpu_set_t allowed)
{
    cpu_set_t nodes = processors_read(sysfs, "devices/system/node/online");
    cpu_set_t cache = cache_sharers(sysfs, processors_first(allowed, 0));
    for (int number = 0; number < CPU_SETSIZE; number++) {
        if (!CPU_ISSET(number, &nodes))
            continue;
        char name[96];
        snprintf(name, sizeof name, "devices/system/node/node%d/cpulist", number);
        cpu_set_t node = processors_read(sysfs, name);
        if (holds(cache, allowed))
            CPU_AND(&node, &node, &cache);
        if (holds(node, allowed))
            return processors_first(node, NO_DOMAIN);
    }
    return NO_DOMAIN;
}
