#include "transport/net/adapters.h"
#include "base/util.h"
#include <glob.h>
#include <limits.h>
#include <sched.h>

/* PATH_MAX would overflow a small stack. */
enum { MOST_ADAPTERS = 64, SYSFS_PATH_BYTES = 256 };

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

/* The list is like "0-15,32-47". */
static bool may_run_on_any(const char *list)
{
    cpu_set_t allowed[16];
    if (sched_getaffinity(0, sizeof allowed, allowed) != 0)
        return false;
    for (char *end; *list; list = end + (*end != 0)) {
        unsigned long first = strtoul(list, &end, 10), last = *end == '-' ? strtoul(end + 1, &end, 10) : first;
        for (; end > list && first <= MIN(last, CHAR_BIT * sizeof allowed); first++)
            if (CPU_ISSET_S(first, sizeof allowed, allowed))
                return true;
    }
    return false;
}

/* Not inlined, so that its buffers are off a small stack while glob runs. */
__attribute__((noinline)) static enum distance distance_of(const char *directory, const char *name, pci_address gpu)
{
    char device[SYSFS_PATH_BYTES], processors[1024] = "";
    snprintf(device, sizeof device, "%s/%s/device", directory, name);
    if (gpu) {
        char *real = realpath(device, NULL);
        enum distance distance = real ? pci_distance(gpu, pci_address_of(strrchr(real, '/') + 1)) : DISTANCE_UNKNOWN;
        free(real);
        return distance;
    }
    read_first_line(device, "local_cpulist", processors, sizeof processors);
    return may_run_on_any(processors) ? DISTANCE_PHB : DISTANCE_SYS;
}

int adapters_choose(const char *directory, const struct settings *settings, struct adapter_user user,
                    char names[MOST_RAILS * ADAPTER_NAME_BYTES])
{
    char pattern[SYSFS_PATH_BYTES], *nearest[MOST_ADAPTERS];
    int usable = 0, count = 0;
    enum distance least = DISTANCE_UNKNOWN;
    glob_t ports = {0};
    snprintf(pattern, sizeof pattern, "%s/*/ports/*", directory);
    glob(pattern, 0, NULL, &ports);
    for (size_t i = 0; i < ports.gl_pathc && count < MOST_ADAPTERS && !settings->ib_disable; i++) {
        char state[32] = "", name[64];
        int port;
        read_first_line(ports.gl_pathv[i], "state", state, sizeof state);
        if (sscanf(ports.gl_pathv[i] + strlen(directory), "/%63[^/]/ports/%3d", name, &port) != 2 ||
            !strstr(state, "ACTIVE") || !is_admitted(settings->ib_hca, name, port))
            continue;
        enum distance distance = distance_of(directory, name, user.gpu);
        usable++;
        count = distance < least ? 0 : count;
        least = MIN(least, distance);
        /* The name is shorter than the path that it replaces. */
        if (distance == least)
            snprintf(nearest[count++] = ports.gl_pathv[i], strlen(ports.gl_pathv[i]), "%s:%d", name, port);
    }
    int share = MIN(MAX(usable / MAX(user.nlocal, 1), 1), MIN(count, MOST_RAILS));
    names[0] = 0;
    for (int i = 0; i < share; i++)
        APPEND(names, (size_t)MOST_RAILS * ADAPTER_NAME_BYTES, "%s%s", i ? "," : "",
               nearest[(user.local_rank * share + i) % count]);
    globfree(&ports);
    return share;
}
