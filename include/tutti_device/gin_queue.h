/* The queues through which kernels give puts and signals to the proxy. The layouts are those of NCCL 2.32's proxy back
 * end, since kernels that were built on NVIDIA's headers write to the same queues. */
#ifndef TUTTI_DEVICE_GIN_QUEUE_H_
#define TUTTI_DEVICE_GIN_QUEUE_H_

#include <stdbool.h>
#include <stdint.h>

enum {
    TUTTI_GIN_PUT = 1 << 0,
    TUTTI_GIN_INLINE = 1 << 1, /* the data is a value of up to 8 bytes, in place of the `from` fields */
    TUTTI_GIN_COUNTER = 1 << 2,
    TUTTI_GIN_SIGNAL_INC = 1 << 3,
    TUTTI_GIN_SIGNAL_ADD = 1 << 4,
    TUTTI_GIN_WINDOW_SIGNAL = 1 << 5, /* the signal is the word of the peer's window that the `from` fields name */
    TUTTI_GIN_GET = 1 << 6,
    TUTTI_GIN_FLUSH = 1 << 7,
};

enum { TUTTI_GIN_WORDS = 16, TUTTI_GIN_INLINE_SHIFT = 7, TUTTI_GIN_COUNTERS = 1 << 23, TUTTI_GIN_SIGNALS = 1 << 24 };

/* The lowest bit of each word says that the word has been written. A field that `kind` does not call for is garbage. */
typedef union tuttiGinDescriptor {
    uint64_t words[TUTTI_GIN_WORDS];
    struct {
        uint64_t : 7, bytes : 57;
        uint64_t : 1, fromOffset : 63;
        uint64_t : 1, fromWindow : 63;
        uint64_t : 1, toOffset : 63;
        uint64_t : 1, toWindow : 63;
        uint64_t : 1, counter : 23, signal : 24, amountLow : 16;
        uint64_t : 8, amountHigh : 48, : 8;
        uint64_t : 8, kind : 16, : 40;
    };
} tuttiGinDescriptor;

/* A queue for each peer, and the signals and counters that go with them. */
typedef struct tuttiGinContext {
    int nRanks;
    uint32_t depth; /* a power of two */
    tuttiGinDescriptor *queues;
    uint32_t *produced, *consumed; /* by peer */
    uint64_t *counters, *signals;
    uint64_t *signalResets; /* what each signal was at when it was last reset */
    /* Only NVIDIA's headers use the rest. */
    uint32_t *lastIssuedGet, *lastVisibleGet;
    bool flushesOnSignal;
} tuttiGinContext;

#endif
