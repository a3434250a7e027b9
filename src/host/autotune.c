#include "host/autotune.h"
#include "base/util.h"

static int bucket_of(size_t bytes)
{
    return MIN(63 - __builtin_clzll(bytes / CMA_FROM_BYTES | 1), AUTOTUNE_SIZES - 1);
}

bool autotune_favours_cma(const struct autotune *autotune, size_t bytes)
{
    return atomic_load_explicit(&autotune->buckets[bucket_of(bytes)].by_cma, memory_order_relaxed);
}

void autotune_record(struct autotune *autotune, size_t bytes, uint64_t ns)
{
    struct autotune_bucket *bucket = &autotune->buckets[bucket_of(bytes)];
    bool by_cma = autotune_favours_cma(autotune, bytes);
    float *best = bucket->best_ns_per_byte, time = (float)ns / (float)bytes;
    /* The least time counts, since a late peer or an interrupt only adds to it. */
    if (bucket->exchanges % AUTOTUNE_TRIAL == 0 || time < best[by_cma])
        best[by_cma] = time;

    bucket->exchanges = (bucket->exchanges + 1) % (AUTOTUNE_SHORTEST_PERIOD << bucket->doublings);
    if (bucket->exchanges == AUTOTUNE_TRIAL)
        by_cma = !by_cma;
    /* Staging wins a near tie: it leaves the sender's buffer in the sender's cache, which no time here shows. */
    if (bucket->exchanges == 2 * AUTOTUNE_TRIAL) {
        bool challenger = by_cma;
        by_cma = best[true] < 0.9f * best[false];
        bucket->doublings = by_cma == challenger ? 0 : MIN(bucket->doublings + 1, AUTOTUNE_DOUBLINGS);
    }
    atomic_store_explicit(&bucket->by_cma, by_cma, memory_order_relaxed);
}
