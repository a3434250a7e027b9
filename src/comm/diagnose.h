/* Explains why a call cannot end, and fails the team with that text. */
#pragma once

#include "comm/team.h"

/* For an engine that met another stamp than its own from `peer` (-1 if unknown) while it ran the call with this index
 * (0 if unknown). Returns the team's failure. */
ncclResult_t diagnose_mismatch(struct team *team, int peer, uint64_t index);

/* For an engine whose link to `peer` ended or broke; error_text() says how. Returns the team's failure. */
ncclResult_t diagnose_lost_link(struct team *team, int peer);

/* From watch_start to watch_stop, a background thread looks for calls that are stuck: on a mismatch, on a rank that
 * is late or has left, or on each other. */
ncclResult_t watch_start(struct team *team);
void watch_stop(struct team *team);
