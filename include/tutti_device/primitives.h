/* What functions.h needs of the processor. Unlike the library's own kernels, this also passes through nvcc and HIP. */
#ifndef TUTTI_DEVICE_PRIMITIVES_H_
#define TUTTI_DEVICE_PRIMITIVES_H_

#if defined(__AMDGCN__) || defined(__HIP__)

#define tuttiThread() __builtin_amdgcn_workitem_id_x()
#define tuttiLane() __builtin_amdgcn_mbcnt_hi(~0U, __builtin_amdgcn_mbcnt_lo(~0U, 0))
#define tuttiWarpSize() __builtin_amdgcn_wavefrontsize()
/* From the dispatch packet: the builtin for it would tie bitcode to one version of the code object format. */
#define tuttiBlockSize() (((const uint16_t *)__builtin_amdgcn_dispatch_ptr())[2])
#define tuttiCountBits(bits) __builtin_popcountll(bits)
#define tuttiPause() __builtin_amdgcn_s_sleep(1)
#define tuttiLoad(address) __atomic_load_n(address, __ATOMIC_RELAXED)
#define tuttiStore(address, value) __atomic_store_n(address, value, __ATOMIC_RELAXED)
#define tuttiLoad64 tuttiLoad
#define tuttiStore64 tuttiStore
#define tuttiIncrement(address) __atomic_fetch_add(address, 1, __ATOMIC_RELAXED)
#define tuttiAcquire() __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "")

#ifdef __cplusplus
#define TUTTI_SHARED(type, name)                       \
    static __attribute__((shared)) type name##Storage; \
    type *name = &name##Storage
#else
#define TUTTI_SHARED(type, name)                                                       \
    static __attribute__((address_space(3), loader_uninitialized)) type name##Storage; \
    type *name = (type *)&name##Storage
#endif

/* LLVM may drop the wait after a release's cache write-back, and a workgroup fence has none for global stores. */
TUTTI_DEVICE_HELPER void tuttiWaitForMemory(void)
{
#ifdef __AMDGCN__
    __asm__ volatile("s_waitcnt vmcnt(0)" ::: "memory");
#endif
}

TUTTI_DEVICE_HELPER void tuttiRelease(void)
{
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "");
    tuttiWaitForMemory();
}

/* Lanes run in lockstep. The fences let this wave hand its accesses to other waves of the block, and take theirs. */
TUTTI_DEVICE_HELPER void tuttiWarpSync(uint64_t lanes)
{
    (void)lanes;
    __builtin_amdgcn_fence(__ATOMIC_RELEASE, "workgroup");
    tuttiWaitForMemory();
    __builtin_amdgcn_wave_barrier();
    __builtin_amdgcn_fence(__ATOMIC_ACQUIRE, "workgroup");
}

TUTTI_DEVICE_HELPER void tuttiBlockSync(void)
{
    tuttiWarpSync(0);
    __builtin_amdgcn_s_barrier();
    tuttiWarpSync(0);
}

#else

#define TUTTI_REGISTER(function, name)                    \
    TUTTI_DEVICE_HELPER unsigned function(void)           \
    {                                                     \
        unsigned value;                                   \
        __asm__("mov.u32 %0, %%" name ";" : "=r"(value)); \
        return value;                                     \
    }
TUTTI_REGISTER(tuttiThread, "tid.x")
TUTTI_REGISTER(tuttiLane, "laneid")
TUTTI_REGISTER(tuttiBlockSize, "ntid.x")

#define tuttiWarpSize() 32
#define tuttiPause() ((void)0)
#define tuttiAcquire() tuttiRelease()
#define TUTTI_HAS_NAMED_BARRIERS

TUTTI_DEVICE_HELPER int tuttiCountBits(uint64_t bits)
{
    int count;
    __asm__("popc.b64 %0, %1;" : "=r"(count) : "l"(bits));
    return count;
}

TUTTI_DEVICE_HELPER uint32_t tuttiLoad(const uint32_t *address)
{
    uint32_t value;
    __asm__ volatile("ld.relaxed.sys.u32 %0, [%1];" : "=r"(value) : "l"(address) : "memory");
    return value;
}

TUTTI_DEVICE_HELPER void tuttiStore(uint32_t *address, uint32_t value)
{
    __asm__ volatile("st.relaxed.sys.u32 [%0], %1;" ::"l"(address), "r"(value) : "memory");
}

TUTTI_DEVICE_HELPER uint64_t tuttiLoad64(const uint64_t *address)
{
    uint64_t value;
    __asm__ volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
    return value;
}

TUTTI_DEVICE_HELPER void tuttiStore64(uint64_t *address, uint64_t value)
{
    __asm__ volatile("st.relaxed.sys.u64 [%0], %1;" ::"l"(address), "l"(value) : "memory");
}

/* Gives the old value. */
TUTTI_DEVICE_HELPER uint32_t tuttiIncrement(uint32_t *address)
{
    uint32_t value;
    __asm__ volatile("atom.relaxed.sys.add.u32 %0, [%1], 1;" : "=r"(value) : "l"(address) : "memory");
    return value;
}

TUTTI_DEVICE_HELPER void tuttiRelease(void)
{
    __asm__ volatile("fence.acq_rel.sys;" ::: "memory");
}

TUTTI_DEVICE_HELPER void tuttiWarpSync(uint64_t lanes)
{
    __asm__ volatile("bar.warp.sync %0;" ::"r"((uint32_t)lanes) : "memory");
}

TUTTI_DEVICE_HELPER void tuttiBlockSync(void)
{
    __asm__ volatile("barrier.sync 0;" ::: "memory");
}

TUTTI_DEVICE_HELPER void tuttiNamedSync(int name, int threads)
{
    __asm__ volatile("barrier.sync %0, %1;" ::"r"(name), "r"(threads) : "memory");
}

#endif
#endif
