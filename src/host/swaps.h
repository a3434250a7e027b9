/* A group may send a buffer to a peer and receive into the same one. What arrives must then not overwrite what has yet
 * to leave. The nth receive into the buffer waits for the nth send of it, or for the last if there are fewer. It does
 * not wait for later sends, which the peer might take only after its own receive. */
#pragma once

#include "base/call.h"
#include "base/error.h"

/* Sets `swaps_with`. A rank's sends to a peer come first and its receives after them, each in their order of issue.
 * The calls must not move afterwards. */
ncclResult_t swaps_pair(struct call *calls, size_t ncalls);
