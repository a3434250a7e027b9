/* A rank's windows and signals, for the files that implement them. */
#pragma once

#include "mem/signals.h"
#include "mem/window.h"

enum { LOANS_EACH = 64, LOAN_RANKS = 32 };

/* The allocations that a GPU rank has registered on its own, each known by a serial number. See gpu/registration.h. */
struct loan_seat {
    _Alignas(CACHE_LINE) _Atomic uint64_t news; /* in the first rank's seat: counts changes to any rank's `lent` */
    _Atomic bool fetching;                      /* a peer's descriptor */
    _Atomic uint64_t lent[LOANS_EACH], bytes[LOANS_EACH];
    _Atomic uint64_t borrowed[LOAN_RANKS][LOANS_EACH]; /* by owner: those that this rank has mapped */
};

/* A rank's part of the memory that its host shares. */
struct window_seat {
    _Atomic uint64_t one_sided_done;                             /* the number of its last one-sided call to end */
    _Alignas(CACHE_LINE) _Atomic uint64_t released[MAX_WINDOWS]; /* by slot: the last window that it needs no more */
    struct loan_seat loans;
    struct signal signals[][SIGNAL_CHANNELS]; /* by the local rank that sends them */
};

/* Reserved addresses: a stride for each local rank. Windows share them, since each would otherwise take 4 GiB a rank.
 */
struct window_region {
    struct window_region *next;
    char *base;
    size_t stride;
};

struct window_slot {
    struct window window;
    enum { SLOT_FREE, SLOT_JOINING, SLOT_LIVE, SLOT_RETIRED, SLOT_RELEASED } state;
    uint64_t serial; /* counts registrations, from 1 */

    struct window_region *region;
    size_t start, span; /* within each stride of the region */
    struct window_mapping {
        char *address; /* NULL until mapped */
        size_t bytes;
    } *mappings; /* by local rank */

    /* The last calls that may use a retired window. */
    uint64_t last_call, last_one_sided;
};

struct windows {
    int nlocal, local_rank;
    struct window_mapper *mapper;
    char *seats; /* NULL if no data may pass through shared memory */
    size_t seat_bytes;
    _Atomic uint64_t one_sided_issued;
    uint64_t registrations;
    _Atomic uint64_t first_made_at; /* the calls issued by then */

    /* What window_holding reads: the live windows' ranges, by slot. */
    _Atomic int slots_used;
    struct window_range {
        _Atomic uintptr_t base;
        _Atomic size_t bytes;
    } *ranges;

    pthread_mutex_t lock; /* guards the rest, and is never held while a window is mapped or unmapped */
    pthread_cond_t changed;
    struct team *team; /* NULL once closed */
    int holds;
    struct window_slot *slots; /* NULL until the first registration, which also starts the reaper */
    struct window_region *regions;
    pthread_t reaper;

    struct windows *next; /* among the process's that have slots */
};

static inline struct window_seat *window_seat_of(const struct windows *windows, int local_rank)
{
    return (struct window_seat *)(windows->seats + local_rank * windows->seat_bytes);
}

/* Makes the slots and starts the reaper, unless that has been done. */
ncclResult_t windows_prepare(struct windows *windows);
/* Unmaps whatever a slot has mapped, and frees it. Called without the lock. */
void window_slot_clear(struct windows *windows, struct window_slot *slot);
