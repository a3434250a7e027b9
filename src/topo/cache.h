#pragma once

#include <stddef.h>

#define LAST_CACHE_DIRECTORY "/sys/devices/system/cpu/cpu0/cache/index3"

/* The bytes of last-level cache that fall to each of a host's ranks, if they spread over its processors. `directory`
 * is the kernel's description of one such cache. For AMD's chiplets, sysconf gives the sum of all instead. */
size_t cache_share(const char *directory, long processors, int nranks);
