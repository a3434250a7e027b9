/* Runs a collective by its plan, as messages between pairs of ranks, in bounded scratch memory. */
#pragma once

#include "host/message.h"
#include "reduce/reduce.h"

struct planned;

/* Makes the choices that hold for the communicator's life. Needs no peer. A bad algorithm setting is an error. */
ncclResult_t planned_open(struct host_rank *rank, struct team *team, const struct reduce_kernels *kernels,
                          struct planned **planned);
void planned_close(struct planned *planned);

/* Whether the settings force an algorithm on this kind of call, so that ranks on one host must follow its plan too. */
bool planned_is_forced(const struct planned *planned, enum call_kind kind);
/* Whether the selector gives this call a direct plan. */
bool planned_is_direct(struct planned *planned, const struct call *call);

/* One call at a time, which stays in place until it is done, is not empty, and has two ranks or more.
 * It covers the premultiplier, but not the bias. */
void planned_start(struct planned *planned, const struct call *call);
enum host_progress planned_advance(struct planned *planned);
/* For a call that has failed, before its buffers can change. */
void planned_abandon(struct planned *planned);
