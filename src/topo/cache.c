#include "topo/cache.h"
#include "base/util.h"

size_t cache_share(const char *directory, long processors, int nranks)
{
    char kib[32] = "32768", mask[4096] = "";
    read_first_line(directory, "size", kib, sizeof kib);
    read_first_line(directory, "shared_cpu_map", mask, sizeof mask);
    long sharers = 0;
    for (const char *digit = mask; *digit; digit++)
        sharers += __builtin_popcountl(strtoul((char[]){*digit, 0}, NULL, 16));
    size_t caches = sharers && processors > sharers ? processors / sharers : 1;
    return strtoul(kib, NULL, 10) * KIB / divide_up(nranks, caches);
}
