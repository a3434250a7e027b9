/* What a process has asked of its stand-in GPUs, graph replays included. A test finds standin_tally with dlsym. */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct tally {
    _Atomic long kernels, host_calls, waits_for_gpu;
    _Atomic long operations; /* of any kind, on streams */
};

/* How many words of the process's pinned memory have `value` under `mask`, and equal a neighbour. */
size_t standin_pinned_words(uint32_t mask, uint32_t value);
