/* What a process has done with the test plug-in. */
#pragma once

#include <dlfcn.h>
#include <stddef.h>

enum stall { STALLS_NOTHING, STALLS_RECEIVES, STALLS_SENDS, STALLS_CONNECTS };

struct plugin_tally {
    _Atomic size_t gpu_bytes[2], pinned_bytes[2]; /* by whether they were sent */
    _Atomic int dma_bufs, keys;                   /* registered so far, and now */
    _Atomic int refused_connects;
    _Atomic unsigned devices; /* a bit for each that has listened or connected */
    /* A test sets this. Receives into GPU and pinned memory do not end, sends from there do not start, or nothing
     * connects. */
    _Atomic enum stall stalls;
    const char *_Atomic stalled_in; /* the start of that memory, once it has happened */
};

/* NULL unless the library has loaded that plug-in. */
static inline struct plugin_tally *find_tally(const char *plugin)
{
    void *library = dlopen(plugin, RTLD_NOW | RTLD_NOLOAD);
    return library ? dlsym(library, "test_plugin_tally") : NULL;
}
