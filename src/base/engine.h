/* What api/ and core/ ask of an engine, which runs a rank's calls on the host or on a GPU. */
#pragma once

#include "base/call.h"
#include "base/settings.h"

struct ncclDevComm;
struct one_sided;
struct prediction;
struct rms_norm;
struct team;
struct host_stream;

/* Where a communicator will live. */
struct gpu_device {
    enum device_kind kind; /* DEVICE_HOST if on no GPU */
    int ordinal;
    void *context;
    bool fnuz;        /* its fp8 types are FNUZ */
    uint64_t address; /* a pci_address */
};

enum { CURRENT_DEVICE = -1, ENGINE_COUNT = 2 };

/* A device communicator's buffers start at or after RESOURCES_START, since its window's description comes first. */
enum { RESOURCE_UNIT = 128, RESOURCES_START = 128 };

/* What a device communicator's requirements come to. It has no GIN if it has no contexts. */
struct dev_comm_needs {
    size_t bytes, contexts, signals, counters;
    size_t version; /* of the caller's header */
};

/* Only engines look inside. It is zeroes until `open` succeeds: drain, close, deregister and destroy accept that. */
struct engine_rank {
    struct host_rank *host;
    struct gpu_rank *gpu;
};

static inline void call_assign(struct call *call, const struct engine_rank *rank)
{
    call->host = rank->host;
    call->gpu = rank->gpu;
}

/* A mark takes the time when a stream gets to it. */
struct mark_ops {
    /* Leaves *mark as it is on a stream that is being captured. */
    ncclResult_t (*place)(const struct gpu_device *device, void *stream, void **mark);
    /* Gives a mark that has been reached, and its wall_ns. */
    ncclResult_t (*now)(const struct gpu_device *device, void **mark, uint64_t *wall);
    /* ncclInProgress until `to` has been reached. */
    ncclResult_t (*between)(const struct gpu_device *device, void *from, void *to, int64_t *ns);
    void (*free)(const struct gpu_device *device, void *mark);
};

/* host/host.h and gpu/gpu.h give each engine's terms in full. */
struct engine_ops {
    int submit_order; /* in a group, and below ENGINE_COUNT: an engine that only enqueues precedes one that may wait */

    /* Collective, and opens the team's windows too. `max_blocks` is the user's cap on thread blocks, or 0. */
    ncclResult_t (*open)(struct engine_rank *rank, struct team *team, const struct gpu_device *device, int max_blocks);
    /* Waits for the rank's calls; they end promptly if the team has failed. */
    ncclResult_t (*drain)(struct engine_rank *rank);
    /* Whether nothing that the recorder does not show may be running. */
    bool (*is_idle)(const struct engine_rank *rank);
    void (*close)(struct engine_rank *rank);
    /* Starts a group's recorded calls, of any number of ranks. It may reorder the array. */
    ncclResult_t (*submit)(struct call *calls, size_t ncalls);
    ncclResult_t (*one_sided)(struct engine_rank *rank, const struct one_sided *call);
    /* Follows an all-reduce that had this `norm`. It has nothing to do if the engine applied it there. */
    ncclResult_t (*rms_norm)(struct engine_rank *rank, const struct rms_norm *norm, void *stream);
    /* What the call would run as. See plan/predict.h. */
    ncclResult_t (*predict)(const struct engine_rank *rank, const struct team *team, const struct call *call,
                            struct prediction *prediction);

    ncclResult_t (*memory_alloc)(const struct gpu_device *device, size_t bytes, void **memory);
    void (*memory_free)(void *memory);
    /* *handle stays NULL if the memory gains nothing by it. */
    ncclResult_t (*memory_register)(struct engine_rank *rank, void *buffer, size_t bytes, void **handle);
    /* False if the handle is no registration. */
    bool (*memory_deregister)(struct engine_rank *rank, void *handle);

    /* The rest may be NULL. */

    /* Turns a fault that the device has reported into the team's failure. Cheap and thread-safe. */
    void (*poll)(struct engine_rank *rank);
    /* tuttiProbe. */
    ncclResult_t (*probe)(struct engine_rank *rank, int peer, uint64_t timeout_ns);
    /* Ends an abort: no queued call touches its buffers afterwards. */
    ncclResult_t (*abort)(struct engine_rank *rank);
    ncclResult_t (*record_event)(struct engine_rank *rank, void *event, void *stream);
    const struct mark_ops *marks;
    /* Frees the device memory that can be had again on demand. */
    ncclResult_t (*suspend)(struct engine_rank *rank);
    void (*memory_stats)(const struct engine_rank *rank, size_t *total, size_t *suspendable);
    /* NULL if the rank has the device API, or else why not. */
    const char *(*dev_comm_obstacle)(const struct engine_rank *rank);
    /* Collective. Sets the fields of `comm` that point to the device's memory. */
    ncclResult_t (*dev_comm_create)(struct engine_rank *rank, const struct dev_comm_needs *needs,
                                    struct ncclDevComm *comm);
    ncclResult_t (*dev_comm_destroy)(struct engine_rank *rank, ncclWindow_t window);

    /* For an engine that has several devices. */
    ncclResult_t (*find_device)(enum device_kind wanted, int ordinal, struct gpu_device *device);
    int (*count_devices)(enum device_kind kind);
    /* They make the device this thread's, and then the one before again. */
    ncclResult_t (*enter)(const struct gpu_device *device, void **previous);
    void (*leave)(const struct gpu_device *device, void *previous);

    /* For an engine whose streams are the library's own. */
    ncclResult_t (*stream_create)(struct host_stream **stream);
    void (*stream_destroy)(struct host_stream *stream);
    bool (*stream_exists)(const void *stream);
    uint64_t (*stream_mark)(struct host_stream *stream);
    ncclResult_t (*stream_wait)(struct host_stream *stream, uint64_t mark, uint64_t timeout_ns);
};

extern const struct engine_ops host_engine, gpu_engine;

static inline const struct engine_ops *engine_for(enum device_kind kind)
{
    return kind == DEVICE_HOST ? &host_engine : &gpu_engine;
}
