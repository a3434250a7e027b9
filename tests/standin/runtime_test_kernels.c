#include "kernels/intrinsics.h"
#include "runtime_test.h"

KERNEL(test_sum, struct sum_arguments, args)
{
    SHARED(uint32_t[1024], words);
    uint32_t own = args->words[block_index() * block_threads() + thread_index()];
    (*words)[thread_index()] = own;
    uint64_t total = block_any(own == 7);
    if (thread_index() != block_threads() / 2)
        return;
    for (unsigned i = 0; i < block_threads(); i++)
        total += (*words)[i];
    fetch_add(args->total, total, device);
}

KERNEL(test_rally, struct rally_arguments, args)
{
    uint64_t deadline = clock_ns() + 20000000000;
    for (uint32_t stroke = args->side; stroke < args->strokes; stroke += 2) {
        while (load_acquire(args->ball, system) != stroke) {
            if (clock_ns() > deadline)
                return;
            spin_pause();
        }
        store_release(args->ball, stroke + 1, system);
    }
}
