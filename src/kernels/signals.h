/* The argument of the kernel in signals.c. */
#pragma once

#include <stdint.h>

struct signal_step {
    uint64_t *count, *wanted;
    uint64_t awaited; /* 0 to send a signal */
    uint64_t *done;   /* NULL, or where `number` goes */
    uint64_t number;
};
