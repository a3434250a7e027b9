/* intrinsics.h for NVIDIA GPUs from sm_70. LLVM 19 has no scoped atomics for them, hence the assembly. */
#pragma once

// NOLINTBEGIN(bugprone-macro-parentheses)
#define KERNEL(name, type, args)                             \
    DEVICE void name##_body(const type *args);               \
    __attribute__((nvptx_kernel)) void name(const type args) \
    {                                                        \
        name##_body(&args);                                  \
    }                                                        \
    DEVICE void name##_body(const type *args)
// NOLINTEND(bugprone-macro-parentheses)

/* Inlined, it would make the usual path spill too. */
#define COLD OUTLINED

/* These two are read anew each time. Otherwise the compiler keeps what follows from them across a kernel's outer loops,
 * and spills it. Every acquire empties the L1 cache, so each reload would then go to the L2. */
DEVICE unsigned thread_index(void)
{
    unsigned index;
    __asm__ volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
    __builtin_assume(index < 1024);
    return index;
}

DEVICE unsigned block_threads(void)
{
    unsigned count;
    __asm__ volatile("mov.u32 %0, %%ntid.x;" : "=r"(count));
    __builtin_assume(count - 1 < 1024);
    return count;
}

DEVICE unsigned block_index(void)
{
    return __nvvm_read_ptx_sreg_ctaid_x();
}

DEVICE unsigned grid_blocks(void)
{
    return __nvvm_read_ptx_sreg_nctaid_x();
}

DEVICE unsigned wave_lanes(void)
{
    return 32;
}

DEVICE void block_sync(void)
{
    __syncthreads();
}

DEVICE bool block_any(bool condition)
{
    return __nvvm_bar0_or(condition);
}

DEVICE void wave_sync(uint64_t lanes)
{
    __nvvm_bar_warp_sync((uint32_t)lanes);
}

DEVICE bool wave_any(bool condition)
{
    return __nvvm_vote_any_sync(UINT32_MAX, condition);
}

/* The scheduler already favours other warps while a load is out, and nanosleep would add to the latency. */
DEVICE void spin_pause(void)
{
    __asm__ volatile("" ::: "memory");
}

DEVICE uint64_t clock_ns(void)
{
    uint64_t now;
    __asm__ volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

DEVICE bool kernel_end_publishes(void)
{
    return true;
}

/* Defines NAME32 and NAME64 from one instruction. %0 is the result, %1 the address, %2 and %3 are operands. */
// NOLINTBEGIN(bugprone-macro-parentheses)
#define WORD_FUNCTION(name, bits, constraint, operation, operands)                                              \
    DEVICE uint##bits##_t name##bits(const volatile void *address, uint##bits##_t first, uint##bits##_t second) \
    {                                                                                                           \
        uint##bits##_t result;                                                                                  \
        __asm__ volatile(operation #bits " " operands ";"                                                       \
                         : "=" constraint(result)                                                               \
                         : "l"((GLOBAL const volatile void *)address), constraint(first), constraint(second)    \
                         : "memory");                                                                           \
        return result;                                                                                          \
    }
// NOLINTEND(bugprone-macro-parentheses)
#define WORD_FUNCTIONS(name, ...) WORD_FUNCTION(name, 32, "r", __VA_ARGS__) WORD_FUNCTION(name, 64, "l", __VA_ARGS__)

#define SCOPE_FUNCTIONS(scope, suffix)                                                              \
    WORD_FUNCTIONS(scope##_load_relaxed, "ld.relaxed" suffix ".global.u", "%0, [%1]")               \
    WORD_FUNCTIONS(scope##_load_acquire, "ld.acquire" suffix ".global.u", "%0, [%1]")               \
    WORD_FUNCTIONS(scope##_store_relaxed, "st.relaxed" suffix ".global.u", "[%1], %2")              \
    WORD_FUNCTIONS(scope##_store_release, "st.release" suffix ".global.u", "[%1], %2")              \
    WORD_FUNCTIONS(scope##_fetch_add, "atom.relaxed" suffix ".global.add.u", "%0, [%1], %2")        \
    WORD_FUNCTIONS(scope##_compare_swap, "atom.relaxed" suffix ".global.cas.b", "%0, [%1], %2, %3") \
    DEVICE void scope##_fence(void)                                                                 \
    {                                                                                               \
        __asm__ volatile("fence.acq_rel" suffix ";" ::: "memory");                                  \
    }
SCOPE_FUNCTIONS(system, ".sys")
SCOPE_FUNCTIONS(device, ".gpu")

#define ON_WORD(name, p, first, second) _Generic(*(p), uint32_t: name##32, uint64_t: name##64)(p, first, second)
#define load_relaxed(p, scope) ON_WORD(scope##_load_relaxed, p, 0, 0)
#define load_acquire(p, scope) ON_WORD(scope##_load_acquire, p, 0, 0)
#define store_relaxed(p, value, scope) ((void)ON_WORD(scope##_store_relaxed, p, value, 0))
#define store_release(p, value, scope) ((void)ON_WORD(scope##_store_release, p, value, 0))
#define fetch_add(p, value, scope) ON_WORD(scope##_fetch_add, p, value, 0)
#define compare_swap(p, expected, value, scope) ON_WORD(scope##_compare_swap, p, expected, value)
#define fence(scope) scope##_fence()

DEVICE vector16 load16_volatile(const void *address)
{
    uint64_t low, high;
    __asm__ volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(low), "=l"(high)
                     : "l"((GLOBAL const void *)address)
                     : "memory");
    return (vector16){low, low >> 32, high, high >> 32};
}

DEVICE void store16_volatile(void *address, vector16 value)
{
    __asm__ volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"((GLOBAL void *)address),
                     "l"(value[0] | (uint64_t)value[1] << 32), "l"(value[2] | (uint64_t)value[3] << 32)
                     : "memory");
}

DEVICE void prefetch(const void *address)
{
    __asm__ volatile("prefetch.global.L2 [%0];" ::"l"((GLOBAL const void *)address));
}

/* In this processor's minimum and maximum, a NaN loses to a number and -0 is below +0. */
#define HAS_EXACT_EXTREMES

DEVICE float half_to_float(uint16_t bits)
{
    float value;
    __asm__("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

DEVICE uint16_t float_to_half(float value)
{
    uint16_t bits;
    __asm__("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
#define HAS_PACKED_CONVERSIONS

DEVICE uint16_t float_to_bfloat(float value)
{
    uint16_t bits;
    __asm__("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

DEVICE uint32_t floats_to_half2(float low, float high)
{
    uint32_t bits;
    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}

DEVICE uint32_t floats_to_bfloat2(float low, float high)
{
    uint32_t bits;
    __asm__("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
}
#endif
