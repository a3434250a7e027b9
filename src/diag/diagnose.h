/* Explains why a call cannot end, and fails the team with that text. */
#pragma once

#include "bootstrap/team.h"

/* For an engine that met another signature than its own from `peer` (-1 if unknown) while it ran the call with this
 * index (0 if unknown). */
void diagnose_mismatch(struct team *team, int peer, uint64_t index);
/* For the audit. It names that difference, or an earlier one that is known already, so it never waits. */
struct difference;
void diagnose_difference(struct team *team, const struct difference *seen);

/* After a rank's last call: returns a mismatch that no call has waited on, or reported. See diag/audit.h. */
ncclResult_t diagnose_last_audit(struct team *team);

/* For an engine whose link to `peer` ended or broke; error_text() says how. Returns the team's failure. */
ncclResult_t diagnose_lost_link(struct team *team, int peer);

/* From watchdog_start to watchdog_stop, a background thread looks for calls that are stuck: on a mismatch, on a rank
 * that is late or has left, or on each other. */
ncclResult_t watchdog_start(struct team *team);
void watchdog_stop(struct team *team);
