/* TUTTI_TRACE_FILE: each call as an event in the Trace Event format, which Perfetto opens. */
#pragma once

#include "bootstrap/team.h"

/* Sets the recorder's `trace` if the settings ask for one. A process's ranks share one file. */
ncclResult_t trace_open(struct team *team);
void trace_close(struct team *team);
/* Its counterpart, trace_completed, is declared with the recorder. */
void trace_issued(struct trace *trace, const struct call *call, uint64_t sequence);
/* When a GPU ran a call, in wall_ns. */
void trace_ran(struct trace *trace, const struct call *call, uint64_t sequence, uint64_t start_ns, uint64_t end_ns);
bool trace_is_full(const struct trace *trace);
/* Writes out what has been buffered, so that a job that is killed leaves its trace. */
void trace_flush(struct trace *trace);
/* In a forked child, whose parent's files are not its own. */
void trace_forget(void);
