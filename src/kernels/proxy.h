/* What the relay's thread and its kernels share. */
#pragma once

#include <stdint.h>

enum { RELAY_COPIES = 3, RELAY_THREADS = 512 };

struct relay_copy {
    char *to;
    const char *from;
    uint64_t to_pitch, from_pitch, bytes, rows;
};

/* In pinned memory. The thread fills it in before it lets the stream reach the kernel. */
struct relay_order {
    struct relay_copy copies[RELAY_COPIES];
};

struct relay_copy_arguments {
    struct relay_order *order;
};

struct relay_flag_arguments {
    uint32_t *flag;
    uint32_t value, wait;
};
