/* The one way in which a rank's memory reaches another: its owner exports a handle and offers that under a key, and a
 * peer fetches the handle and maps it. What a handle holds, and how it is mapped, is up to the kind of memory. */
#pragma once

#include "bootstrap/team.h"

union memory_handle {
    int descriptor;
    char opaque[96];
};

/* The allocation that holds a buffer. It is exported and mapped whole. */
struct memory_extent {
    size_t bytes, granularity;
    size_t offset; /* of the buffer */
};

struct mapping {
    char *address; /* NULL if nothing is mapped */
    size_t bytes;
    bool fixed; /* in addresses that the caller has reserved, and which stay so after unmapping */
};

/* What a kind of memory does. One that cannot be placed at will has only `map` and `unmap`. */
struct memory_methods {
    size_t opaque_bytes; /* of a handle; 0 if that is a descriptor, which whoever gets it closes */
    ncclResult_t (*export)(const void *context, void *buffer, size_t bytes, union memory_handle *handle,
                           struct memory_extent *extent);
    ncclResult_t (*reserve)(const void *context, size_t bytes, void **address);
    void (*unreserve)(const void *context, void *address, size_t bytes);
    /* Maps at `at`, or anywhere if that is NULL. It sets *mapping only on success. */
    ncclResult_t (*map)(const void *context, const union memory_handle *handle, void *at, size_t bytes,
                        struct mapping *mapping);
    void (*unmap)(const void *context, const struct mapping *mapping);
};

struct mapper {
    const struct memory_methods *methods;
    const void *context; /* for the methods, such as a GPU */
};

/* An offer outlives the handle, until it is withdrawn. A fetch waits for the offer. */
ncclResult_t memory_offer(struct mapper mapper, struct team *team, uint64_t key, const union memory_handle *handle);
void memory_withdraw(struct team *team, uint64_t key);
ncclResult_t memory_fetch(struct mapper mapper, struct team *team, int owner, uint64_t key,
                          union memory_handle *handle);
void memory_handle_close(struct mapper mapper, const union memory_handle *handle);

/* Collective, for opaque handles that hold on other hosts, where no offer reaches. The caller frees *all, which has
 * every rank's. */
ncclResult_t memory_exchange(struct team *team, const union memory_handle *own, union memory_handle **all);

/* Fetches a handle, maps it and closes it. */
ncclResult_t memory_import(struct mapper mapper, struct team *team, int owner, uint64_t key, void *at, size_t bytes,
                           struct mapping *mapping);
/* Takes a mapping of nothing, and leaves one. */
void memory_unmap(struct mapper mapper, struct mapping *mapping);

/* A zeroed memfd whose size no process can change. */
ncclResult_t memory_file_create(const char *name, size_t bytes, int *descriptor);
