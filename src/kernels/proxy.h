/* What the proxy's thread and its kernels share. */
#pragma once

#include <stdint.h>

enum { PROXY_COPIES = 3, PROXY_THREADS = 512 };

struct proxy_copy {
    char *to;
    const char *from;
    uint64_t to_pitch, from_pitch, bytes, rows;
};

/* In pinned memory. The thread fills it in before it lets the stream reach the kernel. */
struct proxy_order {
    struct proxy_copy copies[PROXY_COPIES];
};

struct proxy_copy_arguments {
    struct proxy_order *order;
};

struct proxy_flag_arguments {
    uint32_t *flag;
    uint32_t value, wait;
};
