/* intrinsics.h for AMD GPUs, with waves of 64 or 32 lanes. */
#pragma once

/* A hidden kernel would export no descriptor. The body reads the arguments where the dispatch put them. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define KERNEL(name, type, args)                                                       \
    DEVICE void name##_body(const type *args);                                         \
    __attribute__((amdgpu_kernel, visibility("protected"))) void name(const type args) \
    {                                                                                  \
        (void)args;                                                                    \
        name##_body((const type *)__builtin_amdgcn_kernarg_segment_ptr());             \
    }                                                                                  \
    DEVICE void name##_body(const type *args)
// NOLINTEND(bugprone-macro-parentheses)

/* Such loads can use the scalar cache. The others, from uncached memory, go all the way each time. */
#define CONSTANT const __attribute__((address_space(4)))

DEVICE unsigned thread_index(void)
{
    return __builtin_amdgcn_workitem_id_x();
}

/* From the dispatch packet: the builtin for it would tie bitcode to one version of the code object format. */
DEVICE unsigned block_threads(void)
{
    return ((const __attribute__((address_space(4))) uint16_t *)__builtin_amdgcn_dispatch_ptr())[2];
}

DEVICE unsigned block_index(void)
{
    return __builtin_amdgcn_workgroup_id_x();
}

DEVICE unsigned grid_blocks(void)
{
    return __builtin_amdgcn_grid_size_x() / block_threads();
}

/* The builtin becomes a constant so late that dividing by it takes a full division, and its registers. */
DEVICE unsigned wave_lanes(void)
{
#ifdef __GFX9__
    return 64;
#else
    return __builtin_amdgcn_wavefrontsize();
#endif
}

/* Not assembly, which LLVM takes for a possible recursion, giving the kernel a dynamic stack. */
DEVICE void wait_for_memory(void)
{
    __builtin_amdgcn_s_waitcnt(0);
    __atomic_signal_fence(__ATOMIC_SEQ_CST);
}

/* One counter serves loads and stores, so a wait in such a loop would cost a round trip for each store. */
#define await_loads wait_for_memory

/* A workgroup fence does not wait for global stores, and one thread's release after the barrier must cover them. */
DEVICE void block_sync(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    wait_for_memory();
    __builtin_amdgcn_s_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

DEVICE bool block_any(bool condition)
{
    SHARED(uint32_t, any);
    if (thread_index() == 0)
        *any = 0;
    block_sync();
    if (condition)
        __scoped_atomic_store_n(any, 1, __ATOMIC_RELAXED, __MEMORY_SCOPE_WRKGRP);
    block_sync();
    bool result = *any;
    block_sync();
    return result;
}

/* Lanes run in lockstep, so this only keeps the compiler from moving accesses across it. */
DEVICE void wave_sync(uint64_t lanes)
{
    (void)lanes;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "wavefront");
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "wavefront");
}

DEVICE bool wave_any(bool condition)
{
    return __builtin_amdgcn_ballot_w64(condition);
}

DEVICE void spin_pause(void)
{
    __builtin_amdgcn_s_sleep(1);
}

/* The counter runs at 100 MHz, but at 25 MHz on gfx90a. */
DEVICE uint64_t clock_ns(void)
{
#ifdef __gfx90a__
    return __builtin_readsteadycounter() * 40;
#else
    return __builtin_readsteadycounter() * 10;
#endif
}

/* HIP begins and ends a kernel with fences at the scope of its GPU. */
DEVICE bool kernel_end_publishes(void)
{
    return false;
}

#define SCOPE_system __MEMORY_SCOPE_SYSTEM
#define SCOPE_device __MEMORY_SCOPE_DEVICE
#define FENCE_SCOPE_system ""
#define FENCE_SCOPE_device "agent"
#define GLOBAL_WORD(p) ((GLOBAL __typeof__(*(p)) *)(p))

/* On gfx90a and gfx942, LLVM may drop the wait after a release's cache write-back, which lets a flag overtake its
 * data (llvm-project pull request 178316). So every release waits for itself. */
#define release_fence(scope) (__builtin_amdgcn_fence(__ATOMIC_RELEASE, FENCE_SCOPE_##scope), wait_for_memory())
#define acquire_fence(scope) __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, FENCE_SCOPE_##scope)
#define fence(scope) (release_fence(scope), acquire_fence(scope))

/* An acquire invalidates the L2 cache under the application's kernels too, so only the last poll has one. */
#define load_polled(p) load_relaxed(p, system)
#define acquire_if(arrived) ((arrived) && (acquire_fence(system), true))

#define load_relaxed(p, scope) __scoped_atomic_load_n(GLOBAL_WORD(p), __ATOMIC_RELAXED, SCOPE_##scope)
#define load_acquire(p, scope) __scoped_atomic_load_n(GLOBAL_WORD(p), __ATOMIC_ACQUIRE, SCOPE_##scope)
#define store_relaxed(p, value, scope) __scoped_atomic_store_n(GLOBAL_WORD(p), value, __ATOMIC_RELAXED, SCOPE_##scope)
#define store_release(p, value, scope) (release_fence(scope), store_relaxed(p, value, scope))
#define fetch_add(p, value, scope) __scoped_atomic_fetch_add(GLOBAL_WORD(p), value, __ATOMIC_RELAXED, SCOPE_##scope)
#define compare_swap(p, expected, value, scope)                                                       \
    ({                                                                                                \
        __typeof__(*(p) + 0) old_word = (expected);                                                   \
        __scoped_atomic_compare_exchange_n(GLOBAL_WORD(p), &old_word, value, false, __ATOMIC_RELAXED, \
                                           __ATOMIC_RELAXED, SCOPE_##scope);                          \
        old_word;                                                                                     \
    })

/* Before gfx90a and on Radeons, writes from PCIe pass a cache, the HDP. The release keeps the flag behind the flush. */
#if defined(__gfx908__) || !defined(__GFX9__)
#define flush_hdp(hdp)                                \
    do {                                              \
        uint32_t *flush_register = (hdp);             \
        if (flush_register) {                         \
            store_relaxed(flush_register, 1, system); \
            release_fence(system);                    \
        }                                             \
    } while (0)
#endif

/* There are no 16-byte atomics, and only atomics pass every cache on every architecture. */
DEVICE vector16 load16_volatile(const void *address)
{
    const uint64_t *halves = address;
    uint64_t low = load_relaxed(halves, system), high = load_relaxed(halves + 1, system);
    return (vector16){low, low >> 32, high, high >> 32};
}

DEVICE void store16_volatile(void *address, vector16 value)
{
    uint64_t *halves = address;
    store_relaxed(halves, value[0] | (uint64_t)value[1] << 32, system);
    store_relaxed(halves + 1, value[2] | (uint64_t)value[3] << 32, system);
}
