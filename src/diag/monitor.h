/* Keeps each rank's summary up to date, on the watchdog's thread. */
#pragma once

#include "bootstrap/team.h"

struct monitor {
    struct monitor *next;
    struct team *team;
    struct period_start {
        uint64_t at, calls, waited_ns;
    } starts[PERIOD_LENGTHS];
    uint64_t ticks;
    bool (*is_waiting)(const void *context);
    const void *context;
    uint64_t sampled_at, active_at, calls_seen;
    int census_fd; /* or -1 */
    uint64_t census_at;
    int nlinks; /* one for each rank, or none if the team uses no network */
    struct link_summary links[];
};

/* The process's monitors. The lock covers their fields too, and is taken before the event loop's. */
extern struct monitor *monitors;
extern pthread_mutex_t monitors_lock;

ncclResult_t monitor_open(struct team *team);
void monitor_close(struct team *team);
void monitor_tick(struct team *team);
/* After team_label. */
void monitor_relabel(struct team *team);

/* For an engine whose waits run no host code: the watchdog estimates their time from samples. `is_waiting` must only
 * read memory. NULL ends the sampling. */
void monitor_sample_with(struct team *team, bool (*is_waiting)(const void *context), const void *context);
/* Takes the samples, and gives the time until the next are due: UINT64_MAX if all such ranks are idle or stalled. */
uint64_t monitors_sample(void);
