/* Shares out this machine's processors among the ranks of `tutti run --bind`. */
#pragma once

#include "base/settings.h"
#include <sched.h>

/* A set for each rank. Memory then comes from the rank's own NUMA node, as the kernel places it at first touch. */
cpu_set_t *bind_plan(int nranks, enum device_kind kind, int gpus);

/* Share `index` of `count`: whole cores if there are enough, and neighbours in one node. `sysfs` is "/sys". */
cpu_set_t bind_share(const char *sysfs, const cpu_set_t *pool, int index, int count);
