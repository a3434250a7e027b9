#include "net/census.h"
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int count_descriptors(const char *prefix)
{
    DIR *directory = opendir("/proc/self/fd");
    int fd = directory ? dirfd(directory) : -1;
    if (fd < 0)
        abort();
    int count = 0;
    for (struct dirent *entry; (entry = readdir(directory));) {
        char target[64] = "";
        count += readlinkat(fd, entry->d_name, target, sizeof target - 1) > 0 &&
                 strncmp(target, prefix, strlen(prefix)) == 0;
    }
    closedir(directory);
    return count;
}

static long read_field(const char *path, const char *name)
{
    FILE *file = fopen(path, "r");
    char line[256];
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, name, strlen(name)) == 0) {
            fclose(file);
            return strtol(line + strlen(name), NULL, 10);
        }
    abort();
}

int count_threads(void)
{
    return read_field("/proc/self/status", "Threads:");
}

long proportional_memory(void)
{
    return read_field("/proc/self/smaps_rollup", "Pss:");
}
