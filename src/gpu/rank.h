/* A GPU rank: what its team has agreed on, and the state of each part of the engine. */
#pragma once

#include "base/timing.h"
#include "gpu/driver/visit.h"
#include "gpu/fifo.h"
#include "gpu/health.h"
#include "gpu/order.h"
#include "gpu/program.h"
#include "gpu/proxy/proxy.h"
#include "gpu/registration.h"
#include "gpu/sharing/launch_barrier.h"
#include "gpu/sharing/time_sliced.h"
#include "gpu/staging.h"
#include "gpu/work.h"
#include "mem/window.h"

/* Which of the application's buffers peers can use in place. */
enum buffer_reach { REACH_NONE, REACH_ALLOCATIONS, REACH_ALL };

/* This handle means another stream in each thread. */
enum { PER_THREAD_STREAM = 2 };

static inline bool stream_is_default(const void *stream)
{
    return (uintptr_t)stream < PER_THREAD_STREAM;
}

/* Host memory that the team shares. */
struct common {
    struct status_page page;
    struct launch_counts counts[GPU_MAX_RANKS];
};

/* A rank's calls in the group that is being submitted: collectives, then sends and receives. */
struct share {
    struct call *calls, *next, *transfers, *end;
    struct capture capture;
    uint64_t completes;
    size_t collectives; /* that have a barrier */
    struct gpu_rank *next_in_batch;
    /* In the first rank of a batch. */
    struct gpu_rank *next_batch;
    void *stream;
    struct proxy_steps proxy_steps;
    struct epilogue epilogue; /* of its next launch */
};

struct gpu_rank {
    /* Fixed once the rank is open. */
    struct team *team; /* NULL once closed */
    struct gpu_device gpu;
    struct gpu_properties properties;
    struct windows *windows; /* held, since graphs may use them after the team is gone */
    struct gpu_kernel kernels[KERNELS], upload, handshake, rms_norm;
    int threads, wide_threads; /* of a block, and of one with much to move */
    void *stream;              /* for set-up, and for fetching progress */
    struct region home;        /* the arena, the collectives' staging, and the FIFOs */
    union {
        struct common *common;
        struct status_page *page;
    };
    struct work blank; /* what all this rank's work descriptors have in common */

    /* Fixed too, and the same on all ranks. */
    enum gpu_path path;
    uint64_t identity; /* unlike the job's number, it differs between teams of one process that had equal ids */
    enum buffer_reach reach;
    bool always_stages;              /* peers cannot use the application's buffers in place, or windows */
    bool can_reserve;                /* flags can lie in virtual memory */
    int max_blocks, resident_blocks; /* that a call uses, and that are sure to run at once */
    size_t granularity, staging_bytes;

    struct share share;
    uint64_t collectives;       /* launched or captured */
    _Atomic uint64_t launched;  /* the `completed` that the last eager launch will set */
    _Atomic uint64_t submitted; /* the last call that has been enqueued, captured or found empty */

    struct gpu_signals *signals; /* from its first one-sided call */
    struct peers peers;
    struct fifos fifos;
    struct pinned pinned;
    struct programs *programs;
    struct order order;
    struct health health;
    struct grown_staging grown;
    struct launch_barrier barrier;
    struct time_slicing time_slicing;
    struct proxy *proxy;
    struct registrations *registrations; /* NULL if registration gains nothing */
    struct resources *resources;         /* of the device API */
    uint64_t resources_made;
    struct gpu_rank *next_closed;
};

#define ARENA_BYTES round_up(sizeof(struct arena), 4 * KIB)

static inline struct arena *own_arena(const struct gpu_rank *rank)
{
    return (struct arena *)region_part(&rank->home, rank->peers.own_index);
}

static inline char *own_staging(const struct gpu_rank *rank)
{
    return (char *)own_arena(rank) + ARENA_BYTES;
}

static inline bool devices_are_alike(const struct team *team)
{
    bool alike = true;
    for (int i = 0; i < team->nranks; i++)
        alike &= team->members[i].device == team->device;
    return alike;
}

static inline bool has_slow_links(const struct gpu_rank *rank)
{
    return rank->peers.uses[PAIR_HOST] || rank->peers.uses[PAIR_NETWORK];
}

/* Whether an all-reduce is one kernel, which can then apply the norm too. */
static inline bool fuses_norm(const struct gpu_rank *rank)
{
    return rank->path == GPU_PATH_SPIN && rank->blank.team_size > 1;
}

/* What a kernel takes for the arena of a rank of its status page. */
static inline struct arena *rank_arena(const struct gpu_rank *rank, int owner)
{
    return rank->peers.direct ? (struct arena *)region_part(&rank->home, owner) : own_arena(rank);
}

/* The address of a rank's status, as the GPU sees it. */
static inline struct rank_status *device_status(const struct gpu_rank *rank, int owner)
{
    return &rank->blank.page->ranks[owner];
}

/* Acquire: the kernel's last accesses, before the host frees anything. */
static inline uint64_t rank_completed(const struct gpu_rank *rank)
{
    if (!rank->page)
        return 0;
    const struct rank_status *status = &rank->page->ranks[rank->blank.rank];
    uint64_t told = __atomic_load_n(&status->completed, __ATOMIC_ACQUIRE),
             fetched = __atomic_load_n(&status->fetched, __ATOMIC_ACQUIRE);
    return MAX(told, fetched);
}

/* Collective. Chooses the path and, unless that is the proxy, maps the peers. */
ncclResult_t connect_peers(struct gpu_rank *rank, int max_blocks);
