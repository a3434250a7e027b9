/* The cases that every implementation of the arithmetic must pass. They use no test library, so that they can be built
 * for another processor. */
#pragma once

#include "job.h"

enum { SLOT_BYTES = 160 * 1024, ARENA_BYTES = (JOB_SOURCES + JOB_DESTINATIONS) * SLOT_BYTES };

struct subject {
    const char *name;
    bool on_gpu;
    char *arena; /* aligned to 64 bytes */
    void (*run)(const struct subject *subject, const struct job *job);
    const void *context;
};

/* Prints the first wrong element of each failing case, and gives the number of those. */
int run_cases(const struct subject *subject);
