/* A thread's open group: the calls and jobs that its outermost end will start together. */
#pragma once

#include "core/communicator.h"

enum { MAX_GROUP_CALLS = 1 << 20 };

/* Checks a call, and runs it or adds it to the open group. Its type and operator are the application's values. */
ncclResult_t group_call(struct ncclComm *comm, struct call *call, const char *function);

/* For a call that is lowered to several: ncclGroupStart, group_enlist, group_add for each part, then group_leave. */
ncclResult_t group_enlist(struct ncclComm *comm, const char *function);
ncclResult_t group_add(struct ncclComm *comm, const struct call *call);
ncclResult_t group_leave(ncclResult_t result);

/* Work that is no engine's call. It is the first member of a struct that holds its arguments. */
struct group_step {
    struct ncclComm *comm; /* enlisted */
    ncclResult_t (*run)(const struct group_step *step);
    bool last; /* it runs after the group's calls, not before them */
    struct group_step *next;
};

/* Takes a copy of `bytes` bytes. */
ncclResult_t group_add_step(const struct group_step *step, size_t bytes);

bool group_is_open(void);
/* Returns `result`. If that is an error, the open group's end will drop everything and return it too. */
ncclResult_t group_note(ncclResult_t result);
/* False if no group is open. */
bool group_defer(struct job *job);
/* Keeps a communicator that the caller has closed from being freed before the open group ends. */
void group_keep_closed(struct ncclComm *comm);
