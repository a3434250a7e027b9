/* How a process that has run out of descriptors or memory can still say so. */
#pragma once

#include "bootstrap/oob/connection.h"

/* Calls `run` on a thread with a descriptor table of its own, in which only the standard three and `kept` are in use.
 * Where that cannot be had, `run` gets the process's table. It waits for `run`, which must not touch a watcher. */
void with_spare_descriptors(int kept, void (*run)(void *argument), void *argument);

/* Calls a listener without the event loop, sends one frame, and says whether an answer came. It blocks for a few
 * seconds at most, and takes the event loop's lock itself. */
bool last_word_send(const struct endpoint *target, struct hello hello, const struct credentials *credentials,
                    uint32_t type, const void *bytes, size_t size);
