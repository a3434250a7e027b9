/* Windows: buffers that all ranks register together, and that each rank then has mapped for every rank of its host.
 * Other hosts reach them through the RMA proxy. */
#pragma once

#include "mem/handle.h"
#include "mem/signals.h"

enum { MAX_WINDOWS = 2048 };

struct window {
    int slot;   /* below MAX_WINDOWS, and the same on every rank of a host */
    char *base; /* this rank's buffer, where the application has it */
    size_t bytes;
    char *flat;    /* local rank r's buffer is mapped at flat + r * stride */
    size_t stride; /* a multiple of 4 GiB */
    size_t *sizes; /* by rank */
    struct rma_region region;
    int flags;
    uint64_t allocation; /* its id, if the buffer is from ncclMemAlloc */
    ncclWindow_t handle;
};

/* What an engine does for windows. It may be the first member of a struct of the engine's own. */
struct window_mapper {
    const struct mapper *memory;
    /* Optional. Makes a mapped window known to the device, and replaces its handle. */
    ncclResult_t (*publish)(struct window_mapper *mapper, struct team *team, struct window *window);
    /* Optional. */
    void (*close)(struct window_mapper *mapper);
    bool apart; /* windows cannot share a reservation of addresses */
};

/* Collective. It takes the mapper, even on failure. Without one on every rank, registration gives no window.
 * The copier is NULL on the host. */
ncclResult_t windows_open(struct team *team, struct window_mapper *mapper, struct rma_copier *copier);
/* Before team_destroy. The windows are unmapped, here or in the background, once nothing holds them. */
void windows_close(struct team *team);
/* For whatever may use windows after windows_close. Both take NULL, and neither calls a GPU's driver. */
struct windows *windows_hold(const struct team *team);
void windows_release(struct windows *windows);
struct window_mapper *windows_mapper(const struct team *team);

/* Collective. A buffer that some rank cannot share is an error on all, which leaves the team usable.
 * *window is NULL if these ranks cannot map each other's memory. */
ncclResult_t windows_register(struct team *team, void *buffer, size_t bytes, int flags, const struct window **window);
/* Never waits. The window is unmapped once every rank of the host has done this, and its earlier calls have ended. */
void windows_deregister(struct team *team, const struct window *window);

/* The window in which this rank has registered all of a range, or NULL. The window stays mapped, here
 * and on the peers, until the calls that this rank has recorded so far have ended. */
const struct window *window_holding(const struct team *team, const void *address, size_t bytes);
/* Whether a registration had given a window before the call with this index. Ranks agree on it for a collective. */
bool windows_made_before(const struct team *team, uint64_t index);
/* The window in a slot, or NULL. */
const struct window *window_at(const struct team *team, int slot);
/* The window with that handle, or NULL: of one team, or of any in the process. */
const struct window *window_with_handle(const struct windows *windows, ncclWindow_t handle);
const struct window *window_find(ncclWindow_t handle, struct team **team);

struct signals *windows_signals(struct windows *windows);
/* Gives the queues to the RMA proxy, which otherwise starts when a peer first sends. It may be repeated. */
ncclResult_t windows_serve_queues(struct team *team, struct rma_queues *queues);
/* Finds a call's addresses. With `counted`, it numbers the call too, and windows stay mapped until that has ended. */
ncclResult_t one_sided_begin(struct windows *windows, struct one_sided *call, bool counted);
/* To be called every so often while a wait may be running. False if waits must end: the team has failed or is gone. */
bool windows_watch_signals(struct windows *windows, struct signal_watch *watch);
