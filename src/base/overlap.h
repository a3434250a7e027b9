/* A group's sends and receives run side by side, so a receive could overwrite what a send has yet to read. Such a send
 * goes from a copy instead, as in MPI_Sendrecv_replace. Holding the receive back would need no memory, but two ranks
 * can then wait for each other. An all-reduce whose output overlaps its bias adds a copy of that too. */
#pragma once

#include "base/call.h"
#include "base/util.h"

/* Sets `is_overwritten` in those calls, and gives the room that their copies take. */
ncclResult_t overlaps_mark(struct call *calls, size_t ncalls, size_t *room);

static inline size_t overlap_room(const struct call *call)
{
    return call->is_overwritten ? round_up(call_bytes(call), CACHE_LINE) : 0;
}

static inline const void **overlap_input(struct call *call)
{
    return call->bias ? &call->bias : &call->send;
}
