/* NCCL_PROFILER_PLUGIN: gives a plug-in the events of one rank. */
#pragma once

#include "bootstrap/team.h"

struct profiler {
    const struct profiler_plugin *plugin; /* NULL if there is none; no other call may then be made */
    void *context;
    int version, rank;
    bool in_group;
    void *group, *group_api;
    uint64_t sequences[CALL_KINDS];
};

/* A plug-in that cannot be used gets a notice, and the job runs without it. */
void profiler_open(struct profiler *profiler, const struct team *team);
void profiler_close(struct profiler *profiler);

/* Starts the call's event, and its group's if it is the first. NULL if the plug-in does not want it.
 * `timed` promises a profiler_kernel, which may come after the event has been stopped. */
void *profiler_start(struct profiler *profiler, const struct call *call, bool timed, bool captured);
void profiler_stop(const struct profiler *profiler, void *event);
void profiler_end_group(struct profiler *profiler);
void profiler_kernel(const struct profiler *profiler, void *event, uint64_t start_ns, uint64_t end_ns);
