#include "topo/quota.h"
#include "base/util.h"
#include <math.h>
#include <stdio.h>

enum { GROUP_BYTES = 1024 };

/* Version 2 of control groups has "QUOTA PERIOD" in one file, and version 1 has two. No limit is "max" or -1. */
static double quota_in(const char *directory)
{
    char text[64] = "", period[32] = "", *rest;
    read_first_line(directory, "cpu.max", text, sizeof text);
    if (!*text) {
        read_first_line(directory, "cpu.cfs_quota_us", text, sizeof text);
        read_first_line(directory, "cpu.cfs_period_us", period, sizeof period);
    }
    long quota = strtol(text, &rest, 10), length = strtol(*period ? period : rest, NULL, 10);
    return quota > 0 && length > 0 ? (double)quota / (double)length : INFINITY;
}

/* Any group above may be the limit. In a container, only the top of the path exists. */
static double quota_along(const char *root, const char *hierarchy, char *group)
{
    double least = INFINITY;
    for (char *end = group + strlen(group); end; end = strrchr(group, '/')) {
        char directory[GROUP_BYTES] = "";
        *end = 0;
        APPEND(directory, sizeof directory, "%s/sys/fs/cgroup%s%s", root, hierarchy, group);
        least = fmin(least, quota_in(directory));
    }
    return least;
}

double quota_of_processors(const char *root)
{
    char line[GROUP_BYTES];
    double least = INFINITY;
    snprintf(line, sizeof line, "%s/proc/self/cgroup", root);
    FILE *groups = fopen(line, "re");
    if (!groups)
        return least;
    while (fgets(line, sizeof line, groups)) {
        char *rest = line;
        strsep(&rest, ":");
        const char *controllers = strsep(&rest, ":");
        if (rest && (!*controllers || !strcmp(controllers, "cpu") || strstr(controllers, "cpu,")))
            least = fmin(least, quota_along(root, *controllers ? "/cpu" : "", strsep(&rest, "\n")));
    }
    fclose(groups);
    return least;
}
