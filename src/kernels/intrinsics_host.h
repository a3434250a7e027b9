/* intrinsics.h for the stand-in drivers in tests/standin/, which run each thread of a block as a fibre. */
#pragma once

#include "kernels/fibre.h"

#define GLOBAL

#define KERNEL(name, type, args)                                                    \
    static void name##_body(const type *args);                                      \
    static void name##_run(const void *arguments)                                   \
    {                                                                               \
        name##_body(arguments);                                                     \
    }                                                                               \
    __attribute__((visibility("default")))                                          \
    const struct standin_kernel standin_kernel_##name = {name##_run, sizeof(type)}; \
    static void name##_body(const type *args)

#define SHARED(type, name)      \
    static char name##_storage; \
    __typeof__(type) *const name = standin_shared(&name##_storage, sizeof(type))

DEVICE unsigned thread_index(void)
{
    return standin_place.thread;
}

DEVICE unsigned block_threads(void)
{
    return standin_place.threads;
}

DEVICE unsigned block_index(void)
{
    return standin_place.block;
}

DEVICE unsigned grid_blocks(void)
{
    return standin_place.blocks;
}

DEVICE unsigned wave_lanes(void)
{
    return standin_place.lanes;
}

DEVICE bool block_any(bool condition)
{
    return standin_barrier(0, block_threads(), condition);
}

DEVICE void block_sync(void)
{
    block_any(false);
}

/* A barrier is named after the first thread of the mask. */
DEVICE void wave_sync(uint64_t lanes)
{
    unsigned first = thread_index() / wave_lanes() * wave_lanes() + __builtin_ctzll(lanes);
    standin_barrier(1 + first, __builtin_popcountll(lanes), false);
}

DEVICE bool wave_any(bool condition)
{
    return standin_barrier(1 + thread_index() / wave_lanes() * wave_lanes(), wave_lanes(), condition);
}

DEVICE void spin_pause(void)
{
    standin_pause();
}

DEVICE uint64_t clock_ns(void)
{
    return standin_clock();
}

DEVICE bool kernel_end_publishes(void)
{
    return standin_end_publishes;
}

#define flush_hdp(hdp) ((hdp) ? (void)store_relaxed(hdp, 1, system) : (void)0)

#ifdef STANDIN_ATOMICS
#include STANDIN_ATOMICS
#else
#define load_relaxed(p, scope) __atomic_load_n(p, __ATOMIC_RELAXED)
#define load_acquire(p, scope) __atomic_load_n(p, __ATOMIC_ACQUIRE)
#define store_relaxed(p, value, scope) (standin_signals++, __atomic_store_n(p, value, __ATOMIC_RELAXED))
#define store_release(p, value, scope) (standin_signals++, __atomic_store_n(p, value, __ATOMIC_RELEASE))
#define fetch_add(p, value, scope) __atomic_fetch_add(p, value, __ATOMIC_RELAXED)
#define compare_swap(p, expected, value, scope) __sync_val_compare_and_swap(p, expected, value)
#define fence(scope) __sync_synchronize()
#define acquire_fence fence
#define release_fence fence

DEVICE vector16 load16_volatile(const void *address)
{
    return *(const volatile vector16 *)address;
}

DEVICE void store16_volatile(void *address, vector16 value)
{
    standin_signals++;
    *(volatile vector16 *)address = value;
}
#endif
