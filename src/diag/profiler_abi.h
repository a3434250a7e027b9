/* The binary interface of NCCL's profiler plug-ins, versions 4 and 5, as far as Tutti uses it. */
#pragma once

#include "base/util.h"

enum profiler_event_type {
    PROFILE_GROUP = 1 << 0,
    PROFILE_COLLECTIVE = 1 << 1,
    PROFILE_TRANSFER = 1 << 2,
    PROFILE_KERNEL = 1 << 6,
    /* From version 5. */
    PROFILE_GROUP_API = 1 << 8,
    PROFILE_COLLECTIVE_API = 1 << 9,
    PROFILE_TRANSFER_API = 1 << 10,
};

enum { PROFILE_STATE_KERNEL_STOP = 22 };

/* Version 4 reads only the low byte of `type`, and no `group`. */
struct profiler_event {
    uint64_t type;
    void *parent;
    int rank;
    union {
        struct {
            uint64_t sequence;
            const char *function;
            const void *send;
            void *recv;
            size_t count;
            int root;
            const char *type;
            uint8_t channels, warps;
            const char *algorithm, *protocol;
            void *group;
        } collective;
        struct {
            const char *function;
            const void *buffer;
            const char *type;
            size_t count;
            int peer;
            uint8_t channels;
            void *group;
        } transfer;
        struct {
            uint8_t channel;
            uint64_t start_ns;
        } kernel;
        struct {
            bool captured;
            int depth;
        } group_api;
        struct {
            const char *function;
            size_t count;
            const char *type;
            int root;
            void *stream;
            bool captured;
        } collective_api;
        struct {
            const char *function;
            size_t count;
            const char *type;
            void *stream;
            bool captured;
        } transfer_api;
    };
};

typedef void profiler_logger(int level, unsigned long topics, const char *file, int line, const char *format, ...);

/* Exported as ncclProfiler_v4 or ncclProfiler_v5. The plug-in sets `mask` to the types that it wants, at any time. */
struct profiler_plugin {
    const char *name;
    union {
        ncclResult_t (*init_v4)(void **context, int *mask, const char *name, uint64_t id, int nhosts, int nranks,
                                int rank, profiler_logger *log);
        ncclResult_t (*init_v5)(void **context, uint64_t id, int *mask, const char *name, int nhosts, int nranks,
                                int rank, profiler_logger *log);
    };
    ncclResult_t (*start)(void *context, void **handle, struct profiler_event *event);
    ncclResult_t (*stop)(void *handle);
    ncclResult_t (*record)(void *handle, int state, uint64_t *stop_ns);
    ncclResult_t (*finalize)(void *context);
};
