/* Which processors share a cache or a NUMA node. `sysfs` is "/sys", except in tests. */
#pragma once

#include <sched.h>
#include <stddef.h>

enum { NO_DOMAIN = -1 };

/* Reads a list such as "0-3,8". Empty if there is no such file. */
cpu_set_t processors_read(const char *directory, const char *name);
int processors_first(cpu_set_t set, int otherwise);

/* The bytes of last-level cache that fall to each of a host's ranks, if they spread over its processors. For AMD's
 * chiplets, sysconf gives the sum of all caches instead. */
size_t cache_share(const char *sysfs, long processors, int nranks);

/* The domain of a rank that runs on these processors: the part of their NUMA node that shares their last-level cache,
 * or the whole node if they span caches. A domain goes by its first processor. NO_DOMAIN if they span nodes. */
int cache_domain(const char *sysfs, cpu_set_t allowed);
