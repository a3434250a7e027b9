/* What Tutti adds to the NCCL API. */
#ifndef TUTTI_H_
#define TUTTI_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Tutti's own version, such as "0.1.0". ncclGetVersion gives the NCCL version whose API it has. */
const char *tuttiGetVersion(void);

/* Makes a communicator of all the processes that a launcher started: `tutti run`, torchrun, srun or mpirun. With no
 * launcher it has one rank. A GPU rank takes the GPU of its local rank, which ncclCommCuDevice tells. Even with a
 * non-blocking config, it may wait for the other processes to call it. `config` may be NULL. */
ncclResult_t tuttiCommInitWorld(ncclComm_t *comm, const ncclConfig_t *config);

/* What this rank's errors and warnings call the communicator, and what number each rank has in the whole job. Either
 * may be NULL. All ranks should give the same, before their first collective. */
ncclResult_t tuttiCommSetLabels(ncclComm_t comm, const char *name, const int global_ranks[]);

/* Operators for integer types. */
#define tuttiBitAnd ((ncclRedOp_t)0x7fffff00)
#define tuttiBitOr ((ncclRedOp_t)0x7fffff01)
#define tuttiBitXor ((ncclRedOp_t)0x7fffff02)

/* Operators for float32, float16 and bfloat16 that may send 8 bits a value on slow links, and so lose precision. Every
 * rank still gets the same bits. docs/inference.md bounds the error. */
#define tuttiCompressedSum ((ncclRedOp_t)0x7fffff10)
#define tuttiCompressedAvg ((ncclRedOp_t)0x7fffff11)

/* Sums `rows` rows of `width` elements over the ranks, adds that to `residual` in place, and normalises each row of it:
 *     recv = residual / sqrt(mean(residual^2) + epsilon) * weight
 * `weight` has `width` elements, and `recv` may be `send`. The type is float32, float16 or bfloat16. */
ncclResult_t tuttiAllReduceAddRMSNorm(const void *send, void *recv, void *residual, const void *weight, size_t rows,
                                      size_t width, float epsilon, ncclDataType_t type, ncclComm_t comm,
                                      tuttiStream_t stream);

/* No rank's stream passes the barrier until every rank's has reached it. */
ncclResult_t tuttiBarrier(ncclComm_t comm, tuttiStream_t stream);

/* Collectives with uneven shares. Rank r's share is counts[r] elements, the same on all ranks. It lies offsets[r]
 * elements into the buffer that holds all the shares, or right after rank r - 1's if `offsets` is NULL. */
ncclResult_t tuttiAllGatherv(const void *send, void *recv, const size_t counts[], const size_t offsets[],
                             ncclDataType_t type, ncclComm_t comm, tuttiStream_t stream);
ncclResult_t tuttiReduceScatterv(const void *send, void *recv, const size_t counts[], const size_t offsets[],
                                 ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm, tuttiStream_t stream);

/* This rank sends send_counts[r] elements, from send_offsets[r] on, to each rank r, and receives likewise. It is RCCL's
 * ncclAlltoAllv. */
ncclResult_t tuttiAlltoAllv(const void *send, const size_t send_counts[], const size_t send_offsets[], void *recv,
                            const size_t recv_counts[], const size_t recv_offsets[], ncclDataType_t type,
                            ncclComm_t comm, tuttiStream_t stream);

/* Every surviving rank of a communicator calls this. They agree on who is gone, and each gets the same new
 * communicator, in the old order. `old_ranks`, unless NULL, needs room for the old number of ranks, and receives each
 * new rank's old number. `comm` is revoked, and is still the caller's to abort. A rank that is left out gets
 * ncclRemoteError. */
ncclResult_t tuttiCommRecover(ncclComm_t comm, ncclComm_t *survivors, int *old_ranks, ncclConfig_t *config);
/* The ranks that this one knows so far to have died, been cut off, or left a communicator that has failed, in ascending
 * order. `ranks`, unless NULL, needs room for all of the communicator's. */
ncclResult_t tuttiCommGetFailedRanks(ncclComm_t comm, int *ranks, int *count);

/* Where a communicator's buffers live. */
typedef enum {
    tuttiDeviceAuto = 0, /* as TUTTI_DEVICE says: by default the current GPU if there is one, or else the host */
    tuttiDeviceHost = 1,
    tuttiDeviceCuda = 2,
    tuttiDeviceHip = 3
} tuttiDeviceKind_t;

/* Applies to the communicators and memory that this thread makes from now on. A child lives where its parent does. */
ncclResult_t tuttiSetDeviceKind(tuttiDeviceKind_t kind);
ncclResult_t tuttiGetDeviceKind(tuttiDeviceKind_t *kind);
/* Never tuttiDeviceAuto. */
ncclResult_t tuttiCommDeviceKind(ncclComm_t comm, tuttiDeviceKind_t *kind);

/* This rank's totals since the communicator was made. */
typedef struct {
    uint64_t calls;    /* collectives, sends and receives issued; a graph's count once, when they are captured */
    uint64_t bytes;    /* their counts times their element sizes */
    uint64_t waitedNs; /* spent waiting for peers; on a GPU, an estimate from samples */
    uint64_t errors;   /* calls refused for their arguments, plus 1 if the communicator has failed */
} tuttiCounters_t;

/* The network traffic between this rank and one peer. It is all zeroes for a peer that is reached through memory. */
typedef struct {
    uint64_t sentBytes, receivedBytes;         /* what a GPU sends may be counted just after its call has ended */
    uint64_t sentPerSecond, receivedPerSecond; /* bytes, over a recent 1.6 s */
    uint64_t starvedNs;                        /* spent waiting for the rest of messages that had begun to arrive */
    uint64_t repairs;
} tuttiLinkCounters_t;

/* Both work on any thread, and after a failure. `size` is sizeof *counters, so that the structs can grow. */
ncclResult_t tuttiCommGetCounters(ncclComm_t comm, tuttiCounters_t *counters, size_t size);
ncclResult_t tuttiCommGetLinkCounters(ncclComm_t comm, int peer, tuttiLinkCounters_t *counters, size_t size);

/* On the host, a call with a NULL stream is complete when it returns. With a host stream, it runs in the background,
 * after the stream's earlier calls. */
ncclResult_t tuttiHostStreamCreate(tuttiStream_t *stream);
/* Waits for the stream's calls first. */
ncclResult_t tuttiHostStreamDestroy(tuttiStream_t stream);
/* Waits for the stream's calls, and gives the first error among them. */
ncclResult_t tuttiHostStreamSynchronize(tuttiStream_t stream);
/* A mark stands for the calls that the stream has been given so far. */
ncclResult_t tuttiHostStreamMark(tuttiStream_t stream, uint64_t *mark);
/* Waits for the calls up to a mark, and gives the first error among them, or ncclInProgress if the time runs out.
 * A timeout of 0 only looks. */
#define TUTTI_WAIT_FOREVER UINT64_MAX
ncclResult_t tuttiHostStreamWait(tuttiStream_t stream, uint64_t mark, uint64_t timeout_ns);
/* Waits, for at most a second, until a host rank could start to receive the peer's next message. It gives
 * ncclInProgress if the time runs out, and at once if the peer shares no memory with it or it has calls queued. */
ncclResult_t tuttiProbe(int peer, ncclComm_t comm, uint64_t timeout_ns);

#ifdef __cplusplus
}
#endif
#endif
