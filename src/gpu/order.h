/* Keeps a rank's launches in order, whatever their streams and graphs. */
#pragma once

#include "gpu/driver/runtime.h"

struct order {
    void *stream;        /* of the last launch */
    uint64_t unrecorded; /* the `completed` that ends the last launch which `event` does not cover */
    bool records;        /* every launch now records `event`, since replays do not pass through here */
    void *event;
    void *captured_event; /* within the capture with this id */
    uint64_t capture_id;
    struct {
        uint64_t id;
        struct trail trail;
    } captures[8]; /* the latest, since several may be open */
    unsigned ncaptures;
    void *side_stream;  /* made when needed: stands in for one that another thread's rank uses too */
    void *join_event;   /* between the streams of one group */
    _Atomic int graphs; /* that hold launches of this rank */
};

ncclResult_t order_open(struct gpu_rank *rank);
void order_close(struct gpu_rank *rank);
/* These bracket the launches of a rank's share on `stream`. */
ncclResult_t order_begin(struct gpu_rank *rank, void *stream);
ncclResult_t order_end(struct gpu_rank *rank, void *stream);
