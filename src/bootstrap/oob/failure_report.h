/* How a process that has run out of descriptors or memory can still say so. */
#pragma once

#include "bootstrap/oob/connection.h"

/* Calls `run` on a thread with a descriptor table of its own, in which only the standard three and `kept` are in use.
 * Where that cannot be had, `run` gets the process's table. It waits for `run`, which must not touch a watcher. */
void with_spare_descriptors(int kept, void (*run)(void *argument), void *argument);

/* Connects without the event loop, sends one whole frame, and says whether a reply came. Each step may block for
 * STALL_TIME. It takes the event loop's lock itself. */
bool failure_report_send(const struct endpoint *target, struct hello hello, const struct credentials *credentials,
                         const struct frame_header *frame);
