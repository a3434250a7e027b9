#include "host/cache.h"
#include "base/util.h"
#include <stdio.h>
#include <stdlib.h>

/* Leaves `text` as it is if there is no such file. */
static void read_line(const char *directory, const char *name, char *text, int bytes)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", directory, name);
    FILE *file = fopen(path, "re");
    if (!file)
        return;
    (void)!fgets(text, bytes, file);
    fclose(file);
}

size_t cache_share(const char *directory, long processors, int nranks)
{
    char kib[32] = "32768", mask[4096] = "";
    read_line(directory, "size", kib, sizeof kib);
    read_line(directory, "shared_cpu_map", mask, sizeof mask);
    long sharers = 0;
    for (const char *digit = mask; *digit; digit++)
        sharers += __builtin_popcountl(strtoul((char[]){*digit, 0}, NULL, 16));
    size_t caches = sharers && processors > sharers ? processors / sharers : 1;
    return strtoul(kib, NULL, 10) * KIB / divide_up(nranks, caches);
}
