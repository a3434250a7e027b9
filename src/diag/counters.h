/* What a rank counts, and its summary of the last few seconds. All of it is part of the flight recorder.
 * Times are spans on the rank's own clock, so no two clocks are ever compared. */
#pragma once

#include "base/util.h"
#include <stdatomic.h>

/* For a counter with one writer at a time, which needs no locked instruction. */
static inline void counter_add(_Atomic uint64_t *counter, uint64_t amount)
{
    atomic_store_explicit(counter, atomic_load_explicit(counter, memory_order_relaxed) + amount, memory_order_relaxed);
}

/* Of all the network links to one peer. A link is starved while a message has begun to arrive and the rest has not.
 * A late rank starves no link, since its messages begin late. */
struct link_counters {
    _Atomic uint64_t sent_bytes, received_bytes, repairs;
    _Atomic uint64_t starved_ns, starved_since;
};

/* After each attempt to move bytes. `midway` is whether part of the message had moved before. */
static inline void link_count(struct link_counters *link, bool sending, bool midway, size_t moved)
{
    counter_add(sending ? &link->sent_bytes : &link->received_bytes, moved);
    if (sending || !midway)
        return;
    uint64_t since = atomic_load_explicit(&link->starved_since, memory_order_relaxed);
    if (moved && since)
        counter_add(&link->starved_ns, now_ns() - since);
    if (moved || !since)
        atomic_store_explicit(&link->starved_since, moved ? 0 : now_ns(), memory_order_relaxed);
}

/* A summary has the last two periods of each length, the older first. The long ones are for jobs with long steps. */
enum { PERIOD_SHORT, PERIOD_LONG, PERIOD_LENGTHS, PERIODS_KEPT = 2, SUMMARY_LINKS = 16 };

struct period {
    uint64_t ns, calls, waited_ns;
};

struct link_period {
    uint64_t sent_bytes, received_bytes, starved_ns;
};

struct link_summary {
    int64_t peer;
    uint64_t repairs;
    struct link_period total, recent[PERIODS_KEPT]; /* the short periods */
};

struct summary {
    uint64_t process;
    int32_t has_global_rank, global_rank; /* from tuttiCommSetLabels */
    char hostname[64];
    char failure[256]; /* the start of its text */
    struct period recent[PERIOD_LENGTHS][PERIODS_KEPT];
    uint64_t nlinks;
    struct link_summary links[SUMMARY_LINKS]; /* those most starved, and then those most used */
};

struct counters {
    _Alignas(CACHE_LINE) _Atomic uint64_t bytes; /* of the calls issued */
    _Atomic uint64_t waited_ns, refused_calls;
    /* `tutti status` raises `census_wanted`. The rank opens a file for the answers, and then raises `census_begun`. */
    _Alignas(CACHE_LINE) _Atomic uint64_t census_wanted;
    _Atomic uint64_t census_begun;
    _Atomic int census_fd;
    struct summary summary; /* under monitors_lock */
};
