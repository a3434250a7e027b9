/* How the queues of NVIDIA's earlier headers differ from those of gin_queue.h. */
#pragma once

#include "base/error.h"
#include <stddef.h>
#include <tutti_device/gin_queue.h>

static inline size_t gin_context_bytes(unsigned version)
{
    if (version >= NCCL_VERSION(2, 32, 0))
        return sizeof(tuttiGinContext);
    return version >= NCCL_VERSION(2, 30, 5) ? offsetof(tuttiGinContext, flushesOnSignal)
                                             : offsetof(tuttiGinContext, signalResets);
}

static inline int descriptor_words(unsigned version)
{
    return version >= NCCL_VERSION(2, 30, 0) ? TUTTI_GIN_WORDS : TUTTI_GIN_WORDS / 2;
}

/* Whether it has 16 bits for the number of a signal or a counter. */
static inline bool descriptor_is_narrow(unsigned version)
{
    return version < NCCL_VERSION(2, 29, 5);
}

/* Moves the fields that lay elsewhere. */
static inline void descriptor_upgrade(tuttiGinDescriptor *descriptor, unsigned version)
{
    uint64_t first = descriptor->words[0], completion = descriptor->words[5];
    if (version < NCCL_VERSION(2, 30, 0))
        descriptor->kind = first >> 1 & 0x3f;
    if (descriptor_is_narrow(version)) {
        descriptor->counter = (uint16_t)(completion >> 8);
        descriptor->signal = (uint16_t)(completion >> 24);
        descriptor->amountLow = (uint16_t)(completion >> 40);
    }
}
