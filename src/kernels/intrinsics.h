/* All that device code knows of its processor. Clang compiles the same source, with no C library, for NVIDIA GPUs,
 * for AMD GPUs, and for the host, where the stand-in drivers run it. A block may have up to 768 threads.
 *
 * With the file below for its processor, this defines:
 *
 *   KERNEL(name, type, args) { ... }   a kernel that takes one struct, seen as `const type *args`. On NVIDIA, passing
 *                                      `args` to a function that is not inlined copies the struct for each thread.
 *   SHARED(type, name);                in a function: `type *name`, the block's shared object, not initialised
 *   GLOBAL                             qualifies what a pointer points to as being outside shared and local memory
 *   CONSTANT                           the same, for what no running kernel writes
 *   thread_index, block_threads, block_index, grid_blocks, wave_lanes
 *   block_sync()                       a barrier that orders the block's accesses; every thread must reach it
 *   block_any(condition)               the same, and whether it held for any thread
 *   wave_sync(lanes)                   a barrier between the lanes of a mask
 *   wave_any(condition)                whether it holds for any lane; every lane of the wave must ask
 *   spin_pause()                       belongs in every polling loop
 *   clock_ns()                         may tick as slowly as once a microsecond
 *   kernel_end_publishes()             whether other GPUs see what this one's earlier kernels wrote, with no fence
 *
 * For pointers to uint32_t and uint64_t outside shared memory, with SCOPE as `system` or `device`:
 *
 *   load_relaxed(p, SCOPE), load_acquire(p, SCOPE), store_relaxed(p, value, SCOPE), store_release(p, value, SCOPE)
 *   fetch_add(p, value, SCOPE)                    relaxed; gives the old value. Not for host memory.
 *   compare_swap(p, expected, value, SCOPE)       the same
 *   fence(SCOPE)                                  acquire and release
 *   flush_hdp(hdp)                                between a release and its flag, passes on this thread's writes to
 *                                                 the GPU whose HDP has that register, unless it is NULL
 *   load_polled(p), acquire_if(arrived)           together a load_acquire at system scope, if `arrived`; gives that
 *
 *   load16_volatile(p), store16_volatile(p, value)   never stale; each aligned 8-byte half arrives whole
 *   await_loads()                                    a hint that keeps a load's wait out of a later loop of stores
 *   prefetch(p)                                      asks for the line in the GPU's shared cache; may do nothing
 *   half_to_float(bits), float_to_half(value), float_to_bfloat(value)   round to nearest even; a NaN stays some NaN
 *   floats_to_half2(low, high), floats_to_bfloat2(low, high)
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define DEVICE static inline __attribute__((always_inline, unused))

typedef uint32_t vector16 __attribute__((vector_size(16), may_alias));

DEVICE uint32_t float_to_bits(float value)
{
    uint32_t bits;
    __builtin_memcpy(&bits, &value, sizeof bits);
    return bits;
}

DEVICE float bits_to_float(uint32_t bits)
{
    float value;
    __builtin_memcpy(&value, &bits, sizeof value);
    return value;
}

DEVICE float bfloat_to_float(uint16_t bits)
{
    return bits_to_float((uint32_t)bits << 16);
}

#if defined(__NVPTX__) || defined(__AMDGCN__)
#define GLOBAL __attribute__((address_space(1)))
#define SHARED(type, name)                                                                          \
    static __attribute__((address_space(3), loader_uninitialized)) __typeof__(type) name##_storage; \
    __typeof__(type) *const name = (__typeof__(type) *)&name##_storage
#endif

#if defined(__NVPTX__)
#include "kernels/intrinsics_nvptx.h"
#elif defined(__AMDGCN__)
#include "kernels/intrinsics_amdgcn.h"
#else
#include "kernels/intrinsics_host.h"
#endif

#ifndef CONSTANT
#define CONSTANT const
#endif

/* For a rare path that needs many registers. */
#ifndef COLD
#define COLD DEVICE
#endif

#ifndef await_loads
#define await_loads() ((void)0)
#endif

#ifndef load_polled
#define load_polled(p) load_acquire(p, system)
#define acquire_if(arrived) (arrived)
#endif

/* Not evaluating the argument saves a load on GPUs whose peers never need this. */
#ifndef flush_hdp
#define flush_hdp(hdp) ((void)0)
#endif

/* A plain load of which some bytes are dropped. Those may be another thread's to write. */
#ifndef load_in_part
#define load_in_part(p) (*(p))
#endif

#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("nounroll")

/* Plain accesses outside shared memory, aligned to 16 bytes. */
DEVICE vector16 load16(const void *address)
{
    return *(GLOBAL const vector16 *)address;
}

DEVICE void store16(void *address, vector16 value)
{
    *(GLOBAL vector16 *)address = value;
}

DEVICE uint64_t all_lanes(void)
{
    return UINT64_MAX >> (64 - wave_lanes());
}

DEVICE unsigned lane_index(void)
{
    return thread_index() % wave_lanes();
}

#ifndef __NVPTX__
DEVICE void prefetch(const void *address)
{
    (void)address;
}

DEVICE float half_to_float(uint16_t bits)
{
    return __builtin_bit_cast(_Float16, bits);
}

DEVICE uint16_t float_to_half(float value)
{
    return __builtin_bit_cast(uint16_t, (_Float16)value);
}
#endif

#ifndef HAS_PACKED_CONVERSIONS
DEVICE uint16_t float_to_bfloat(float value)
{
    uint32_t bits = float_to_bits(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

DEVICE uint32_t floats_to_half2(float low, float high)
{
    return float_to_half(low) | (uint32_t)float_to_half(high) << 16;
}

DEVICE uint32_t floats_to_bfloat2(float low, float high)
{
    return float_to_bfloat(low) | (uint32_t)float_to_bfloat(high) << 16;
}
#endif
