/* A copy of what matters in a journal, in one block that can be sent as a note. */
#pragma once

#include "diag/recorder.h"

struct snapshot_tally {
    uint64_t sent, received;
    int64_t peer;
};

/* A rank has "reached" the calls that have ended and, if it is running, those of its oldest pending group. */
struct snapshot {
    uint64_t issued, completed;
    uint64_t group_end;   /* the index of that group's last call; `completed` if it is too old for the journal */
    uint64_t collectives; /* reached */
    uint64_t stalled_ns;  /* since it last moved, whether or not a call is pending */
    uint32_t nentries, ntallies;
    uint8_t standing;
    uint8_t stopped;     /* its watch has not run lately */
    uint8_t waiting;     /* its engine cannot move */
    uint8_t all_tallies; /* a peer with no tally has had no transfer */
    struct journal_entry milestones[JOURNAL_MILESTONES];
    /* The last calls issued, followed by the tallies of the transfers reached, in ascending order of peer. */
    struct journal_entry entries[];
};

/* A rank whose watch has been silent for this long is stopped, rather than just short of a processor. */
#define STOPPED_AFTER (1500 * MILLISECOND)

/* It holds the pending calls and `history` before them, as far as the journal does. NULL if out of memory, or if the
 * journal is not open yet. The caller frees it. */
struct snapshot *snapshot_take(const struct journal *journal, int nranks, int history, int most_tallies,
                               uint64_t stopped_after);
size_t snapshot_bytes(const struct snapshot *snapshot);
/* A copy of a snapshot from elsewhere, or NULL if it is not sound. */
struct snapshot *snapshot_copy(const void *bytes, size_t size, int nranks);

/* Counts through the milestones and then the entries. NULL after the last. */
static inline const struct journal_entry *snapshot_call(const struct snapshot *snapshot, uint32_t i)
{
    if (!snapshot || i >= JOURNAL_MILESTONES + snapshot->nentries)
        return NULL;
    return i < JOURNAL_MILESTONES ? &snapshot->milestones[i] : &snapshot->entries[i - JOURNAL_MILESTONES];
}

/* NULL if the snapshot does not hold that call. */
const struct journal_entry *snapshot_entry(const struct snapshot *snapshot, uint64_t index);
/* Whether the snapshot's rank has reached its side of a call that `caller` made. True if there is no telling. */
bool snapshot_has_reached(const struct snapshot *snapshot, int caller, const struct journal_entry *call);

/* A number that changes whenever the rank moves. */
static inline uint64_t journal_position(const struct journal *journal)
{
    uint64_t completed = journal->completed;
    return 2 * (completed + journal->naps) + (journal->issued > completed);
}

/* An empty collective waits for nobody. */
static inline bool entry_can_wait(const struct journal_entry *entry)
{
    return !call_is_empty(&(struct call){.kind = entry->kind, .count = entry->count});
}

enum { ENTRY_TEXT_BYTES = 128 };
/* Writes "AllReduce count=409600 float32 sum". */
const char *entry_describe(const struct journal_entry *entry, char text[ENTRY_TEXT_BYTES]);
/* Writes "operation 7, AllReduce count=409600 float32 sum", or "transfer 2, Send ...". */
const char *entry_describe_numbered(const struct journal_entry *entry, char text[ENTRY_TEXT_BYTES]);
