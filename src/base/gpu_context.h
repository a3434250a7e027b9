/* Lets code outside the engines make a rank's GPU current, as a net plug-in expects it to be. */
#pragma once

#include "base/engine.h"

/* Zeros for a host rank. */
struct gpu_context {
    const struct engine_ops *engine;
    struct gpu_device device;
};

struct context_guard {
    const struct gpu_context *entered; /* NULL if there is nothing to restore */
    void *previous;
};

/* A thread of the library's own may call this once, and spare each later guard its two driver calls. */
static inline struct context_guard context_enter(const struct gpu_context *context)
{
    struct context_guard guard = {0};
    if (context->engine && context->engine->enter &&
        context->engine->enter(&context->device, &guard.previous) == ncclSuccess)
        guard.entered = context;
    return guard;
}

static inline void context_leave(const struct context_guard *guard)
{
    if (guard->entered)
        guard->entered->engine->leave(&guard->entered->device, guard->previous);
}

/* To the end of the block. */
#define CONTEXT_GUARD(context) \
    __attribute__((cleanup(context_leave), unused)) struct context_guard context_guarded = context_enter(context)
