/* The process's list of what ncclMemAlloc has handed out. All of it is thread-safe. */
#pragma once

#include "base/settings.h"
#include <stddef.h>

struct allocation {
    char *base;
    size_t bytes;
    enum device_kind device;
    int ordinal;   /* of a GPU */
    void *context; /* of a GPU */
    bool is_virtual;
    uint64_t physical; /* a GPU's handle to it, if the driver cannot give another */
    int descriptor;    /* of host memory */

    /* The list sets these. */
    uint64_t id; /* never 0, and never reused */
    int pid;     /* of the process that made it, which may have forked since */
    int registrations;
};

ncclResult_t allocation_add(const struct allocation *allocation);
/* False unless an allocation starts there. */
bool allocation_remove(const void *base, struct allocation *removed);
/* False unless one allocation holds the whole range. */
bool allocation_find(const void *address, size_t bytes, struct allocation *found);

/* Peers may read a host allocation in place while any part of it is registered with any communicator.
 * `change` is 1 or -1. False if the range is in no host allocation, or that has no registration to take away. */
bool allocation_register(const void *address, size_t bytes, int change);
bool allocation_find_registered(const void *address, size_t bytes, struct allocation *found);
