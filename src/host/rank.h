/* The state of one rank whose buffers are in host memory. */
#pragma once

#include "host/autotune.h"
#include "host/planned.h"
#include "host/shm_collective.h"
#include "host/zero_copy.h"
#include "plan/predict.h"
#include "transport/shm/fifo.h"

/* Counts the queued groups that use a rank or a stream. */
struct group_counts {
    _Atomic uint64_t submitted, finished;
};

struct host_rank {
    struct team *team;
    const struct reduce_kernels *kernels;
    bool proxied;
    bool short_of_quota; /* its control group allows less processor time than the host's ranks could use */
    bool allows_cma;     /* peers may read this rank's buffers by CMA */
    unsigned shm_kinds;  /* a bit for each kind of collective that may run in `shm`; the rest follow their plans */
    struct shm_collective shm;
    struct zero_copy *zero_copy; /* NULL unless `shm` is open, and no rank is proxied */
    struct planned *planned;

    /* NULL if no data may pass through shared memory. */
    void *shared;
    size_t shared_bytes;
    size_t uncached_from; /* an output this large would not stay in the cache anyway */
    struct sleepers *sleepers;
    struct cma_peer *cma_peers; /* by local rank; each writes its own before it sends anything */
    struct autotune *autotunes; /* for the sends of each pair of local ranks */
    char *fifo_memory[LANES];
    struct fifo *fifos; /* by local rank, then lane; opened at first use */

    int awaited;            /* the peer that the last look at this rank's work found it waiting for */
    struct waiter *sleeper; /* the thread that drives it, while that is ready to sleep */
    uint64_t waited_until;  /* how far its present wait has been counted */
    struct group_counts groups;
};

/* NULL if the peer is not reached through shared memory. It has no methods until it is opened. */
static inline struct fifo *rank_fifo(const struct host_rank *rank, int peer, enum lane lane)
{
    const struct member *members = rank->team->members;
    bool shares_memory = rank->shared && members[peer].host == members[rank->team->rank].host;
    return shares_memory ? &rank->fifos[members[peer].local_rank * LANES + lane] : NULL;
}

/* For a peer that has a FIFO. */
static inline struct autotune *rank_autotune(const struct host_rank *rank, int peer)
{
    size_t me = rank->team->local_rank, other = rank->team->members[peer].local_rank, higher = MAX(me, other);
    return &rank->autotunes[higher * (higher - 1) / 2 + MIN(me, other)];
}

static inline bool rank_favours_cma(const struct host_rank *rank, const struct autotune *autotune, size_t bytes)
{
    return rank->team->settings.kernel_copy == KERNEL_COPY_ALWAYS || autotune_favours_cma(autotune, bytes);
}

static inline bool rank_bypasses_cache(const struct host_rank *rank, const struct call *call)
{
    /* In place, an all-reduce writes lines that it has just read. */
    if (call->kind == CALL_ALL_REDUCE && call->send == call->recv)
        return false;
    return call_bytes(call) * (kind_receives_blocks(call->kind) ? rank->team->nranks : 1) >= rank->uncached_from;
}

static inline bool call_may_use_shm(const struct call *call)
{
    return call->host->shm_kinds >> call->kind & 1;
}

static inline bool call_uses_shm(const struct call *call)
{
    const struct host_rank *rank = call->host;
    return call_may_use_shm(call) && (rank->shm.nranks <= HOST_DIRECT_RANKS || planned_is_direct(rank->planned, call));
}

/* Fails the teams of recorded calls that cannot run, since peers count on them, with this thread's last error. */
ncclResult_t host_abandon(const struct call *calls, size_t ncalls, ncclResult_t code);
