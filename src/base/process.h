/* Guards against what the application may have done to its process. */
#pragma once

#include <signal.h>
#include <stddef.h>

/* Fills those of descriptors 0 to 2 that are closed with one that can be neither read nor written. Otherwise the
 * application's output, and this library's, would go into the next socket or shared memory that is opened. */
void reserve_standard_descriptors(void);

/* The soft limit. */
size_t descriptor_limit(void);

/* A write that passes `ulimit -f`, or whose pipe has no reader, raises a signal that ends the process. Between these
 * two it only fails. They keep errno. */
sigset_t write_signals_hold(void);
void write_signals_drop(const sigset_t *before);
