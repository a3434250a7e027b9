/* TUTTI_TRACE_FILE: each call as an event in the Trace Event format, which Perfetto opens. */
#pragma once

#include "bootstrap/team.h"

/* Sets the recorder's `trace` if the settings ask for one. A process's ranks share one file. */
ncclResult_t trace_open(struct team *team);
void trace_close(struct team *team);
/* Its counterpart, trace_completed, is declared with the recorder. */
void trace_issued(struct trace *trace, const struct call *call, uint64_t sequence);
/* Writes out what has been buffered, so that a job that is killed leaves its trace. */
void trace_flush(struct trace *trace);
/* In a forked child, whose parent's files are not its own. */
void trace_forget(void);
