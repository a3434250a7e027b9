/* A copy of what matters in a recorder, in one piece that can be sent as a note. */
#pragma once

#include "base/timing.h"
#include "diag/recorder.h"

struct snapshot_counts {
    uint64_t sent, received;
    int64_t peer;
};

/* A rank has "reached" the calls that have ended and, if it is running, those of its oldest pending group. */
struct snapshot {
    uint64_t issued; /* or the last call that it holds, if too many were pending to hold them all */
    uint64_t completed;
    uint64_t group_end;   /* the index of that group's last call; `completed` if it is too old for the recorder */
    uint64_t collectives; /* reached */
    uint64_t stalled_ns;  /* since it last moved, whether or not a call is pending */
    uint32_t nentries, npeers;
    uint8_t state;
    uint8_t stopped;      /* its watchdog has not run lately */
    uint8_t waiting;      /* its engine cannot move */
    uint8_t all_peers;    /* a peer that is not listed has had no transfer */
    uint8_t group_is_cut; /* the group goes on after `group_end` */
    uint8_t is_stale;     /* its GPU cannot be asked, so it may be in any pending call. They count as one group. */
    struct recorder_entry milestones[RECORDER_MILESTONES];
    /* The last calls issued, followed by the counts of the transfers reached, in ascending order of peer. */
    struct recorder_entry entries[];
};

struct snapshot_request {
    int history, most_peers;
    uint64_t silence, stopped_after; /* how long its watchdog has not run, and how long is too long */
    /* In the rank's own process, it holds the oldest pending calls, and not the newest. */
    enum { READ_SHARED, READ_OWN, READ_OWN_WHOLE_GROUP } reading;
};

/* It holds the pending calls and `history` before them, up to RECORDER_ENTRIES. NULL if out of memory, or if the
 * recorder is not open yet. The caller frees it. */
struct snapshot *snapshot_take_for(const struct recorder *recorder, int nranks, struct snapshot_request request);
/* For a reader outside the job, which looks only once, and so must trust the rank's clock. */
struct snapshot *snapshot_take(const struct recorder *recorder, int nranks, int history, int most_peers,
                               uint64_t stopped_after);
size_t snapshot_bytes(const struct snapshot *snapshot);
/* A copy of a snapshot from elsewhere, or NULL if it is not sound. */
struct snapshot *snapshot_copy(const void *bytes, size_t size, int nranks);

/* Counts through the milestones and then the entries. NULL after the last. */
static inline const struct recorder_entry *snapshot_call(const struct snapshot *snapshot, uint32_t i)
{
    if (!snapshot || i >= RECORDER_MILESTONES + snapshot->nentries)
        return NULL;
    return i < RECORDER_MILESTONES ? &snapshot->milestones[i] : &snapshot->entries[i - RECORDER_MILESTONES];
}

/* NULL if the snapshot does not hold that call. */
const struct recorder_entry *snapshot_entry(const struct snapshot *snapshot, uint64_t index);
/* Whether the snapshot's rank has reached its side of a call that `caller` made. True if there is no telling. */
bool snapshot_has_reached(const struct snapshot *snapshot, int caller, const struct recorder_entry *call);

/* A number that changes whenever the rank moves. */
static inline uint64_t recorder_position(const struct recorder *recorder)
{
    uint64_t completed = recorder->completed;
    return 2 * (completed + recorder->waits) + (recorder->issued > completed);
}

/* An empty collective waits for nobody. */
static inline bool entry_can_wait(const struct recorder_entry *entry)
{
    return !call_is_empty(&(struct call){.kind = entry->kind, .count = entry->count});
}
