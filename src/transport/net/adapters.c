#include "transport/net/adapters.h"
#include "base/util.h"
#include "topo/cache.h"
#include <glob.h>

/* PATH_MAX would overflow a small stack. */
enum { SYSFS_PATH_BYTES = 256 };

/* NCCL_IB_HCA lists NAME or NAME:PORT. Names are prefixes, unless it starts with "=" or "^=". */
static bool is_admitted(const char *filter, const char *name, int port)
{
    bool excluding = *filter == '^';
    filter += excluding;
    bool exact = *filter == '=';
    filter += exact;
    for (const char *word = filter; *word; word += strcspn(word, ","), word += *word == ',') {
        size_t length = strcspn(word, ":,");
        int wanted = word[length] == ':' ? atoi(word + length + 1) : 0;
        if (length && strncmp(word, name, length) == 0 && (!exact || !name[length]) && (!wanted || wanted == port))
            return !excluding;
    }
    return excluding || !*filter;
}

/* Not inlined, so that its buffers are off a small stack while glob runs. */
__attribute__((noinline)) enum distance adapter_distance(const char *device, pci_address gpu)
{
    if (!device)
        return DISTANCE_UNKNOWN;
    if (gpu) {
        char *real = realpath(device, NULL);
        enum distance distance = pci_distance(gpu, pci_address_of(basename(real ?: device)));
        free(real);
        return distance;
    }
    cpu_set_t near = processors_read(device, "local_cpulist"), allowed[16] = {0};
    sched_getaffinity(0, sizeof allowed, allowed);
    CPU_AND(&near, &near, allowed);
    return CPU_COUNT(&near) ? DISTANCE_PHB : DISTANCE_SYS;
}

int adapters_share(const enum distance *distances, int usable, struct adapter_user user, int most, int *chosen)
{
    int nearest[MOST_ADAPTERS], count = 0;
    for (int i = 0; i < usable; i++) {
        count = count && distances[i] < distances[nearest[0]] ? 0 : count;
        if (!count || distances[i] == distances[nearest[0]])
            nearest[count++] = i;
    }
    int share = MIN(MAX(usable / MAX(user.nlocal, 1), 1), MIN(count, most));
    for (int i = 0; i < share; i++)
        chosen[i] = nearest[(user.local_rank * share + i) % count];
    return share;
}

int adapters_choose(const char *directory, const struct settings *settings, struct adapter_user user,
                    char names[MOST_RAILS * ADAPTER_NAME_BYTES], enum distance *distance)
{
    char path[SYSFS_PATH_BYTES], *usable[MOST_ADAPTERS];
    enum distance distances[MOST_ADAPTERS];
    int count = 0, chosen[MOST_RAILS];
    glob_t ports = {0};
    snprintf(path, sizeof path, "%s/*/ports/*", directory);
    glob(path, 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc && count < MOST_ADAPTERS && !settings->ib_disable; i++) {
        char state[32] = "", name[64];
        int port;
        read_first_line(ports.gl_pathv[i], "state", state, sizeof state);
        if (sscanf(ports.gl_pathv[i] + strlen(directory), "/%63[^/]/ports/%3d", name, &port) != 2 ||
            !strstr(state, "ACTIVE") || !is_admitted(settings->ib_hca, name, port))
            continue;
        snprintf(path, sizeof path, "%s/%s/device", directory, name);
        distances[count] = adapter_distance(path, user.gpu);
        /* The name is shorter than the path that it replaces. */
        snprintf(usable[count++] = ports.gl_pathv[i], strlen(ports.gl_pathv[i]), "%s:%d", name, port);
    }
    int share = adapters_share(distances, count, user, MOST_RAILS, chosen);
    names[0] = 0;
    for (int i = 0; i < share; i++)
        APPEND(names, (size_t)MOST_RAILS * ADAPTER_NAME_BYTES, "%s%s", i ? "," : "", usable[chosen[i]]);
    *distance = share ? distances[chosen[0]] : DISTANCE_UNKNOWN;
    globfree(&ports);
    return share;
}
