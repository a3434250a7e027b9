/* The RCCL API, as Tutti implements it: NCCL's, with HIP's streams and a few more calls. */
#ifndef TUTTI_RCCL_H_
#define TUTTI_RCCL_H_

#include "../nccl.h"

#if defined(__HIP_PLATFORM_AMD__) || defined(__HIP_PLATFORM_HCC__) || defined(__HIP_PLATFORM_NVIDIA__) || \
    defined(__HIP__)
#if !defined(TUTTI_NO_GPU_HEADERS) && __has_include(<hip/hip_runtime.h>)
#include <hip/hip_runtime.h>
#ifdef __HIPCC__
#include <hip/hip_fp16.h>
#endif
#endif
#endif
typedef tuttiStream_t hipStream_t;

#define RCCL_BFLOAT16 1
#define RCCL_FLOAT8 1
#define RCCL_GATHER_SCATTER 1
#define RCCL_ALLTOALLV 1
#define RCCL_ALLREDUCE_WITH_BIAS 1

#define ncclFp8E4M3 ncclFloat8e4m3
#define ncclFp8E5M2 ncclFloat8e5m2

#ifdef __cplusplus
extern "C" {
#endif

/* Counts and offsets are in elements, with an entry for each rank. */
ncclResult_t ncclAlltoAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                           const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream);

/* The older spellings. */
ncclResult_t ncclAllToAll(const void *send, void *recv, size_t count, ncclDataType_t type, ncclComm_t comm,
                          hipStream_t stream);
ncclResult_t ncclAllToAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                           const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                           ncclComm_t comm, hipStream_t stream);

/* An all-reduce, to whose result this rank adds its own `count` elements of `bias`. */
ncclResult_t ncclAllReduceWithBias(const void *send, void *recv, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                   ncclComm_t comm, hipStream_t stream, const void *bias);

/* How a call would run. `collective` is 0 for broadcast, 1 reduce, 2 all-gather, 3 reduce-scatter or 4 all-reduce.
 * The three arguments after the type describe hardware that Tutti does not use. */
ncclResult_t rcclGetAlgoInfo(ncclComm_t comm, int collective, uint64_t count, ncclDataType_t type, int collnet,
                             int nvls, int pipelined, int *algorithm, int *protocol, int *channels);
ncclResult_t rcclGetAlgoName(int algorithm, const char **name);
ncclResult_t rcclGetProtocolName(int protocol, const char **name);

/* clang-format off */
TUTTI_ALIAS(AlltoAllv) TUTTI_ALIAS(AllToAll) TUTTI_ALIAS(AllToAllv) TUTTI_ALIAS(AllReduceWithBias)
/* clang-format on */

#ifdef __cplusplus
}
#endif
#endif
