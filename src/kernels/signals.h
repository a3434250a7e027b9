/* The argument of the kernel in signals.c. */
#pragma once

#include <tutti_device/gin_queue.h>

struct signal_step {
    uint64_t *count, *wanted; /* NULL if the step posts to the RMA proxy instead */
    uint64_t awaited;         /* 0 to send a signal */
    uint64_t *done;           /* NULL, or where `number` goes */
    uint64_t number;

    tuttiGinContext proxy;
    const uint32_t *broken;
    int peer;
    tuttiGinDescriptor descriptor;
};
