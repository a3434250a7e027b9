/* The atomics and fences of kernels/intrinsics_host.h, for kernels whose ordering is checked. */
#pragma once

#include "ordering.h"

#define ON_WORD(operation, p, first, second, scope) \
    ((__typeof__(*(p) + 0))ordering_atomic(operation, (void *)(p), sizeof *(p), first, second, SCOPE_##scope))
#define FENCE(directions, scope) ordering_fence(directions, SCOPE_##scope, __FILE_NAME__, __LINE__)

#define fence(scope) FENCE(ACQUIRES | RELEASES, scope)
#define acquire_fence(scope) FENCE(ACQUIRES, scope)
#define release_fence(scope) FENCE(RELEASES, scope)
#define load_relaxed(p, scope) ON_WORD(LOAD, p, 0, 0, scope)
#define load_acquire(p, scope)                       \
    __extension__({                                  \
        __auto_type loaded = load_relaxed(p, scope); \
        acquire_fence(scope);                        \
        loaded;                                      \
    })
#define store_relaxed(p, value, scope) ((void)ON_WORD(STORE, p, value, 0, scope))
#define store_release(p, value, scope) (release_fence(scope), store_relaxed(p, value, scope))
#define fetch_add(p, value, scope) ON_WORD(FETCH_ADD, p, value, 0, scope)
#define compare_swap(p, expected, value, scope) ON_WORD(COMPARE_SWAP, p, value, expected, scope)
/* As on AMD, which leaves more to go wrong. */
#define load_polled(p) load_relaxed(p, system)
#define acquire_if(arrived) ((arrived) && (acquire_fence(system), true))

__attribute__((noinline, no_sanitize("kernel-address"), unused)) static uint64_t load_unchecked(const void *word)
{
    return *(const uint64_t *)word;
}
#define load_in_part(p) ((__typeof__(*(p)))load_unchecked(p))

DEVICE vector16 load16_volatile(const void *address)
{
    vector16 value;
    ordering_line(LOAD, (void *)address, &value);
    return value;
}

DEVICE void store16_volatile(void *address, vector16 value)
{
    ordering_line(STORE, address, &value);
}
