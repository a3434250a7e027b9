/* Communicators made from another: split, shrink and grow. Each rank works out the child's id for itself. */
#pragma once

#include "bootstrap/team.h"

struct config;

/* What the ids of a communicator's next children depend on. */
struct lineage {
    uint64_t splits, grows;
    uint64_t *shrinks; /* a hash of the ranks that each one excluded */
    size_t nshrinks;
    uint64_t unstored_shrink, nunstored; /* the last that found no memory, which the other ranks have counted */
};

enum { SALT_SPLIT = 1, SALT_SHRINK, SALT_GROW, SALT_RECOVER };

/* Who is in a child. */
struct placement {
    uint64_t salt;
    int nranks;
    int *ranks; /* the parent's, in the child's order; NULL if all of them keep their numbers */
};

/* Builds this rank's part of a child. Meanwhile it calls `watch` often, which may fail the child. */
ncclResult_t child_build(ncclComm_t parent, const struct config *config, struct placement place,
                         void (*watch)(void *context, ncclComm_t child), void *context, ncclComm_t *made);

/* Each submits an async job of the parent, which the caller holds. */
ncclResult_t comm_split(ncclComm_t parent, int color, int key, const struct config *config, ncclComm_t *child);
ncclResult_t comm_shrink(ncclComm_t parent, const int *excluded, int nexcluded, bool revoke,
                         const struct config *config, ncclComm_t *child);
ncclResult_t comm_grow(ncclComm_t parent, int nranks, const struct config *config, ncclComm_t *child);
/* The id with which newcomers join the next comm_grow. */
void comm_grow_id(const struct ncclComm *parent, ncclUniqueId *id);
