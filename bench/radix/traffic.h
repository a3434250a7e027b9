/* What one rank sends in one call: as its sockets saw it, and as the plan has it. */
#pragma once

#include <stddef.h>

struct wire_traffic {
    long rounds, messages;
    size_t bytes; /* with the messages' headers */
};

/* Counts this thread's socket calls. Every link must be empty at the start, and each message must fit in its socket's
 * buffers and be a multiple of 8 bytes. */
void wire_start_counting(void);
struct wire_traffic wire_stop_counting(void);

struct expectation {
    struct wire_traffic traffic;
    double microseconds;
    char schedule[200];
};

/* For an all-gather with a host for each rank, under the settings in the environment. */
struct expectation expect_all_gather(int nranks, int rank, size_t chunk_bytes);
