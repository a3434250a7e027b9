/* The argument checks that several exported calls share. */
#pragma once

#include "core/communicator.h"

/* Returns ncclInvalidArgument if the condition holds, with a text that starts with the exported call's name. */
#define REJECT_FOR(function, condition, format, ...)                                  \
    do {                                                                              \
        if (condition)                                                                \
            return fail(ncclInvalidArgument, "%s: " format, function, ##__VA_ARGS__); \
    } while (0)
#define REJECT(...) REJECT_FOR(__func__, __VA_ARGS__)
#define REQUIRE(pointer) REJECT(!(pointer), #pointer " is NULL")

/* A second name for an exported call of the same file. */
#define ALIAS(name, original) extern typeof(original)(name) __attribute__((alias(#original)))

/* Turns the application's type and operator into the engines', and fills in the rest of the call. */
ncclResult_t check_call(const struct ncclComm *comm, struct call *call, const char *function);
/* Checks a call, and runs it or adds it to the open group. */
ncclResult_t issue_call(struct ncclComm *comm, struct call *call, const char *function);

static inline ncclResult_t check_buffer(const struct call *call, const void *buffer, const char *which,
                                        const char *function)
{
    REJECT_FOR(function, !buffer, "the %s buffer is NULL, but the count is %zu", which, call->count);
    REJECT_FOR(function, (uintptr_t)buffer & (element_bytes(call->type) - 1) && kind_reduces(call->kind),
               "the %s buffer at %p is not aligned for %s", which, buffer, element_name(call->type));
    return ncclSuccess;
}

/* Only the library's own streams can be checked. */
static inline bool stream_is_foreign(const struct ncclComm *comm, const void *stream)
{
    return stream && comm->engine->stream_exists && !comm->engine->stream_exists(stream);
}

/* NULL if a built communicator has the device API, or else why not. */
const char *device_api_obstacle(const struct ncclComm *comm);

/* Copies as much of a versioned struct as both sides know, over the defaults in `ours`, and checks its magic. */
ncclResult_t versioned_read(const void *theirs, void *ours, const char *initializer);
/* A NULL config gives `inherited`, or the defaults if that is NULL too. */
ncclResult_t config_read(const ncclConfig_t *given, const struct config *inherited, struct config *config);
