/* The flight recorder: what a rank has been asked to do and how far it has got. It lies in memory that the host's ranks
 * share, so it can be read while its rank is stopped. Each field has one writer at a time. */
#pragma once

#include "base/call.h"
#include "base/util.h"
#include "diag/counters.h"
#include <stdatomic.h>

enum { RECORDER_VERSION = 5, RECORDER_ENTRIES = 1024, RECORDER_MILESTONES = 12, RECORDER_PREMULSUM = OPS };
enum { RECORDER_COMPRESSED = 0x80 }; /* added to an operator */
enum { WAITING_FOR_NOBODY = -1, WAITING_FOR_SOMEONE = -2 };
enum recorder_state { RANK_ACTIVE, RANK_FAILED, RANK_LEFT };

struct recorder_entry {
    uint64_t sequence; /* among the collectives, or among the sends to, or receives from, one peer; from 1 */
    uint64_t signature;
    uint64_t count;
    int32_t peer;
    uint8_t kind, type, op;
    uint8_t starts_group : 1, is_part : 1; /* a part has the sequence of its all-to-all-v */
};

/* Whether it is numbered among a peer's sends or receives, rather than among the collectives. */
static inline bool entry_is_message(const struct recorder_entry *entry)
{
    return kind_is_transfer(entry->kind) && !entry->is_part;
}

enum { RECORDER_ENTRY_WORDS = sizeof(struct recorder_entry) / sizeof(uint64_t) };

/* Says whose recorder it is to readers outside the job. */
struct recorder_label {
    uint64_t job;
    int32_t rank, nranks, nlocal, pid, device;
    char name[64];
};

/* Pending calls that the ring of entries is about to lose, or has lost. Only the rank's own process can read them. */
struct backlog {
    pthread_mutex_t lock;
    struct recorder_entry *entries;
    uint64_t first; /* the index of entries[0] */
    size_t count, capacity;
};

struct recorder {
    _Atomic uint32_t version; /* 0 until the label is written */
    _Atomic uint32_t state;
    struct recorder_label label;
    _Atomic uint64_t heartbeat;              /* when the watchdog last ran, which it does not in a stopped process */
    _Atomic uint64_t completed_as_of;        /* if not 0, the GPU may have completed more calls since that time */
    _Atomic uint64_t stalled_ns, stalled_at; /* how long the watchdog has seen the rank at this position */
    /* Only in a host's first recorder, where all its ranks write them. They count, since ranks' clocks may differ. */
    _Atomic uint64_t host_inquiries, host_warnings;
    _Atomic uint64_t nobody_named_in; /* the last warning that could name no rank */

    _Alignas(CACHE_LINE) _Atomic uint64_t issued; /* calls recorded; call i is at entries[i % RECORDER_ENTRIES] */
    _Atomic uint64_t completed;                   /* every call up to this index has ended */
    _Atomic uint64_t collectives;                 /* of the calls issued */
    _Atomic uint64_t waits;                       /* how often the rank has begun to wait */
    _Atomic int waiting_for;                      /* a rank that it needs next, or WAITING_FOR_* */
    bool group_open;
    uint64_t last_signature;
    struct trace *trace;     /* in the writer's address space; NULL unless tracing */
    struct backlog *backlog; /* there too */

    struct counters counters;

    _Alignas(CACHE_LINE) _Atomic uint64_t entries[RECORDER_ENTRIES][RECORDER_ENTRY_WORDS];
    /* The rank's failure as the others are told it. The text comes first, and never changes. */
    _Atomic ncclResult_t failure;
    char failure_text[ERROR_TEXT_BYTES];
    char cause_of_leaving[ERROR_TEXT_BYTES]; /* written before the state says that it has left */
    /* Milestone m is the last collective whose sequence is a multiple of 4^m and no higher power. So two ranks that
     * are d calls apart share one a few times d calls back, however many sends have passed through `entries`.
     * The lowest are left to be found in `entries`, and are saved here only before sends push them out. */
    _Atomic uint64_t milestones[RECORDER_MILESTONES][RECORDER_ENTRY_WORDS];
    _Atomic uint64_t saved_collectives; /* how many there were then */
    struct peer_counts {
        _Atomic uint64_t sent, received;
        struct link_counters link;
        _Atomic uint64_t named_in; /* in a host's first recorder: the last warning that named the peer */
    } counts[];                    /* by peer */
};

/* Recorders grow with the team, so an array of them is indexed with recorder_at. */
static inline size_t recorder_bytes(int nranks)
{
    return round_up(sizeof(struct recorder) + (size_t)nranks * sizeof(struct peer_counts), 2 * CACHE_LINE);
}

static inline struct recorder *recorder_at(const struct recorder *recorders, int nranks, int local_rank)
{
    return (struct recorder *)((char *)recorders + (size_t)local_rank * recorder_bytes(nranks));
}

struct team;

/* Labels the team's own recorder. */
void recorder_open(struct team *team);

/* Gives a call its number and signature, when its group is submitted. A collective's signature covers all earlier ones
 * too, so a difference that nobody was placed to see shows at the next call. A send's or receive's signature is its
 * size in bytes, mixed with the signature of the all-to-all-v if it is part of one. */
void recorder_add(struct team *team, struct call *call);

/* After a group's last call is recorded. The next group cannot start until this one has ended. */
static inline void recorder_end_group(struct recorder *recorder)
{
    recorder->group_open = false;
}

void trace_completed(struct trace *trace, uint64_t index);

static inline void recorder_complete(struct recorder *recorder, uint64_t index)
{
    atomic_store_explicit(&recorder->completed, index, memory_order_relaxed);
    if (__builtin_expect(recorder->trace != NULL, 0))
        trace_completed(recorder->trace, index);
}

/* An engine says that the oldest pending group has started and cannot move until `peer` acts, and says
 * WAITING_FOR_NOBODY as soon as it has moved again. Only ranks that wait, and do not move, can be in a deadlock. */
static inline void recorder_wait(struct recorder *recorder, int peer)
{
    if (atomic_load_explicit(&recorder->waiting_for, memory_order_relaxed) == peer)
        return;
    uint64_t waits = atomic_load_explicit(&recorder->waits, memory_order_relaxed);
    atomic_store_explicit(&recorder->waits, waits + 1, memory_order_relaxed);
    atomic_store_explicit(&recorder->waiting_for, peer, memory_order_relaxed);
}

/* Safe while the recorder is written. False if the call has not been issued, or has been overwritten. */
bool recorder_read(const struct recorder *recorder, uint64_t index, struct recorder_entry *entry);
/* The same in the rank's own process, where no pending call is ever lost. */
bool recorder_read_own(const struct recorder *recorder, uint64_t index, struct recorder_entry *entry);

/* Whether the oldest pending call can be read only there. */
static inline bool recorder_has_overflowed(const struct recorder *recorder)
{
    return recorder->issued + 1 >= recorder->completed + 1 + RECORDER_ENTRIES;
}

/* Safe too. A milestone that is unset, or being written, has sequence 0. */
void recorder_read_milestones(const struct recorder *recorder, struct recorder_entry milestones[RECORDER_MILESTONES]);
