/* A group may send a buffer to a peer and receive into the same one. What arrives must then not overwrite what has yet
 * to leave, so receives into the buffer wait for its first send. They do not wait for later sends of it, which the peer
 * might take only after its own receive. */
#pragma once

#include "base/call.h"
#include "base/error.h"

/* Sets `swaps_with`. A rank's sends to a peer come first and its receives after them, each in their order of issue.
 * The calls must not move afterwards. */
ncclResult_t swaps_pair(struct call *calls, size_t ncalls);
