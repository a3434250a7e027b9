#include "host/autotune.h"
#include "base/util.h"

static int heat_of(size_t bytes)
{
    return MIN(63 - __builtin_clzll(bytes / CMA_FROM_BYTES | 1), AUTOTUNE_SIZES - 1);
}

bool autotune_favours_kernel(const struct autotune *autotune, size_t bytes)
{
    return atomic_load_explicit(&autotune->heats[heat_of(bytes)].by_kernel, memory_order_relaxed);
}

void autotune_record(struct autotune *autotune, size_t bytes, uint64_t ns)
{
    struct heat *heat = &autotune->heats[heat_of(bytes)];
    bool by_kernel = autotune_favours_kernel(autotune, bytes);
    float *best = heat->best_ns_per_byte, time = (float)ns / (float)bytes;
    /* The least time counts, since a late peer or an interrupt only adds to it. */
    if (heat->exchanges % AUTOTUNE_TRIAL == 0 || time < best[by_kernel])
        best[by_kernel] = time;

    heat->exchanges = (heat->exchanges + 1) % (AUTOTUNE_SHORTEST_PERIOD << heat->doublings);
    if (heat->exchanges == AUTOTUNE_TRIAL)
        by_kernel = !by_kernel;
    /* Staging wins a near tie: it leaves the sender's buffer in the sender's cache, which no time here shows. */
    if (heat->exchanges == 2 * AUTOTUNE_TRIAL) {
        bool challenger = by_kernel;
        by_kernel = best[true] < 0.9f * best[false];
        heat->doublings = by_kernel == challenger ? 0 : MIN(heat->doublings + 1, AUTOTUNE_DOUBLINGS);
    }
    atomic_store_explicit(&heat->by_kernel, by_kernel, memory_order_relaxed);
}
