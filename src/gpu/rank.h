/* A GPU rank, and what the files of this kernel ask of each other. */
#pragma once

#include "gpu/proxy/proxy.h"
#include "gpu/region.h"
#include "gpu/registration.h"
#include "kernels/work.h"
#include "mem/window.h"
#include <semaphore.h>

/* Which of the application's buffers peers can use in place. */
enum buffer_reach { REACH_NONE, REACH_ALLOCATIONS, REACH_ALL };

/* Staging that was added when a call needed it. */
struct growth {
    struct growth *next;
    struct region region;
    bool captured; /* a graph may use it */
};

/* This handle means another stream in each thread. */
enum { PER_THREAD_STREAM = 2 };

static inline bool stream_is_default(const void *stream)
{
    return (uintptr_t)stream < PER_THREAD_STREAM;
}

/* How far a rank's thread has got in launching eager calls. */
struct launch_counts {
    _Alignas(CACHE_LINE) _Atomic uint64_t reached; /* the collective that it is about to launch, or the last */
    _Atomic uint64_t collectives;
    void *_Atomic stream;
    _Atomic uint64_t sent[GPU_MAX_RANKS], received[GPU_MAX_RANKS];
};

/* Host memory that the team shares. */
struct common {
    struct status_page page;
    struct launch_counts counts[GPU_MAX_RANKS];
};

/* Keeps a rank's launches in order, whatever their streams and graphs. */
struct order {
    void *stream;        /* of the last launch */
    uint64_t unrecorded; /* the `completed` that ends the last launch which `event` does not cover */
    bool records;        /* every launch now records `event`, since replays do not pass through here */
    void *event;
    void *captured_event; /* within the capture with this id */
    uint64_t capture_id;
    struct {
        uint64_t id;
        struct trail trail;
    } captures[8]; /* the latest, since several may be open */
    unsigned ncaptures;
    void *side_stream;  /* made when needed: stands in for one that another thread's rank uses too */
    void *join_event;   /* between the streams of one group */
    _Atomic int graphs; /* that hold launches of this rank */
};

/* A rank's calls in the group that is being submitted: collectives, then sends and receives. */
struct share {
    struct call *calls, *next, *transfers, *end;
    struct capture capture;
    uint64_t completes;
    size_t collectives; /* enqueued so far */
    struct gpu_rank *next_in_batch;
    /* In the first rank of a batch. */
    struct gpu_rank *next_batch;
    void *stream;
    struct proxy_steps proxy_steps;
};

struct gpu_rank {
    struct team *team; /* NULL once closed */
    struct gpu_device gpu;
    struct gpu_properties properties;
    enum gpu_path path;
    struct proxy *proxy;
    struct windows *windows; /* held, since graphs may use them after the team is gone */
    struct loans *loans;     /* NULL if registration gains nothing */
    struct order order;
    struct share share;

    /* The same on all ranks. */
    uint64_t identity; /* unlike the work's number, it differs between teams of one process that had equal ids */
    enum buffer_reach reach;
    int max_blocks;
    size_t granularity;
    size_t staging_bytes; /* for collectives, in the home region; as much again is split into a lane for each peer */
    uint64_t rounds;      /* eager ones, while taking turns */
    unsigned suspensions;

    struct {
        reference send, recv;
    } requested[GPU_MAX_RANKS]; /* what this rank's last request to each leader named */
    struct gpu_kernel kernels[KERNELS], upload;
    int threads;
    void *stream;       /* for set-up, and for fetching progress */
    struct region home; /* arena, staging, lanes */
    struct growth *growths;
    struct resources *resources; /* of the device API */
    uint64_t resources_made;
    _Atomic size_t grown_bytes, suspendable_bytes;
    union {
        struct common *common;
        struct status_page *page;
    };
    uint32_t neighbours; /* a bit for each other rank that spins on this GPU in this process */
    uint64_t impatience;
    struct work blank; /* what all this rank's work descriptors have in common */

    _Atomic uint64_t launched;  /* the `completed` that the last eager launch will set */
    _Atomic uint64_t submitted; /* the last call that has been enqueued, captured or found empty */
    uint64_t last_waiting;
    pthread_t fetcher;
    sem_t fetch_wanted;
    _Atomic bool has_fetcher;
    struct gpu_rank *next_closed;
};

static inline struct arena *rank_arena(const struct gpu_rank *rank, int owner)
{
    return (struct arena *)region_part(&rank->home, owner);
}

/* The status's address for the GPU. */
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

/* Sleeps for a small part of the time that has passed. */
static inline void back_off(uint64_t since)
{
    uint64_t passed = now_ns() - since;
    nanosleep(&(struct timespec){.tv_nsec = (long)MIN(passed / 8 + MICROSECOND, MILLISECOND)}, NULL);
}

/* Makes the rank's GPU current, and lets this thread allocate and wait although a graph is being captured. */
struct visit {
    void *context;
    enum capture_mode mode;
};
ncclResult_t visit_begin(const struct gpu_device *gpu, struct visit *visit);
void visit_end(const struct gpu_device *gpu, struct visit visit);

/* The same, to the end of the block. The GPU is current only if visit.result is ncclSuccess. */
#define GPU_VISIT(device)                                                            \
    __attribute__((cleanup(scoped_visit_end))) struct scoped_visit visit = {device}; \
    visit.result = visit_begin(visit.gpu, &visit.state)

struct scoped_visit {
    const struct gpu_device *gpu;
    ncclResult_t result;
    struct visit state;
};

static inline void scoped_visit_end(const struct scoped_visit *visit)
{
    if (visit->result == ncclSuccess)
        visit_end(visit->gpu, visit->state);
}

/* connect.c: collective. Chooses the path and, unless that is the proxy, maps the peers. */
ncclResult_t connect_peers(struct gpu_rank *rank, int max_blocks);

/* health.c: between these two, failures end waits and the recorder follows the GPU. */
ncclResult_t health_start(struct gpu_rank *rank);
void health_stop(struct gpu_rank *rank);
/* May say no once more than it should. */
bool rank_is_idle(const struct gpu_rank *rank);

/* order.c: these bracket the launches of a rank's share on `stream`. */
ncclResult_t order_open(struct gpu_rank *rank);
void order_close(struct gpu_rank *rank);
ncclResult_t order_begin(struct gpu_rank *rank, void *stream);
ncclResult_t order_end(struct gpu_rank *rank, void *stream);

/* pace.c */
void launch_barrier_check_queues(const struct gpu_rank *rank);
/* These go in order, the first two before a share's launches. Each is called for all ranks of a team before
 * the next. launch_barrier_gather says whether a neighbour that is not in `batch` uses the share's stream. */
void launch_barrier_arrive(struct gpu_rank *rank);
bool launch_barrier_gather(struct gpu_rank *rank, uint32_t batch);
void launch_barrier_count(struct gpu_rank *rank);
void launch_barrier_leave(struct gpu_rank *rank);

/* staging.c */
struct staging {
    char *base;
    size_t stride, bytes; /* from one owner's to the next, and of each */
};
/* Finds or grows the staging for a call of the rank's share. Unless `attach`, that waits for no peer, and the result is
 * not ready for use. */
ncclResult_t staging_for(struct gpu_rank *rank, const struct call *call, bool attach, struct staging *staging);
/* Frees what has grown, or only what no graph can use. */
void staging_shrink(struct gpu_rank *rank, bool all);

/* jobs.c */
struct uploader {
    struct gpu_rank *rank;
    void *stream;
    unsigned nruns, nwords;
    struct upload upload;
};
void uploader_start(struct uploader *uploader, struct gpu_rank *rank, void *stream);
ncclResult_t uploader_add(struct uploader *uploader, void *to, const void *from, size_t bytes);
ncclResult_t uploader_flush(struct uploader *uploader);

size_t transfer_slice(const struct gpu_rank *rank, size_t bytes);
/* These take the next collective, or all the transfers, from the rank's share. Transfers go in `launch` if it is not
 * NULL and they fit. `events` is how often the work can have to wait for a peer. */
ncclResult_t work_for_collective(struct gpu_rank *rank, struct work *work);
ncclResult_t work_for_transfers(struct gpu_rank *rank, struct work *work, struct launch *launch,
                                struct uploader *uploader, size_t *events);
enum kernel_id kernel_for(const struct work *work);
ncclResult_t launch_work(struct gpu_rank *rank, enum kernel_id id, const struct launch *launch, int blocks,
                         void *stream);

/* turns.c: these enqueue what the two above take. */
ncclResult_t time_sliced_collective(struct gpu_rank *rank, void *stream);
ncclResult_t time_sliced_transfers(struct gpu_rank *rank, void *stream);
