/* What a process has asked of its stand-in GPUs, graph replays included. A test finds standin_tally with dlsym. */
#pragma once

struct tally {
    _Atomic long kernels, host_calls, waits_for_gpu;
    _Atomic long operations; /* of any kind, on streams */
};
