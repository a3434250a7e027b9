/* What a kernel that is built for the host gets from the stand-in drivers in tests/standin/. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct standin_kernel {
    void (*run)(const void *arguments);
    size_t argument_bytes;
};

struct standin_place {
    unsigned thread, threads, block, blocks, lanes;
};

/* The running fibre's. */
extern struct standin_place standin_place;
/* Counts the stores that another kernel may be polling for. While it grows, the stand-in does not sleep. */
extern uint64_t standin_signals;
/* Whether the vendor ends a kernel with a fence at system scope. */
extern const bool standin_end_publishes;

void *standin_shared(const void *key, size_t bytes);
/* Waits for `count` threads of the block that name the same barrier. Gives whether any of them voted true.
 * Names go up to the number of threads. */
bool standin_barrier(uint64_t name, unsigned count, bool vote);
void standin_pause(void);
uint64_t standin_clock(void);
