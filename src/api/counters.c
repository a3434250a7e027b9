/* The calls that read a rank's counters. */
#include "api/checks.h"
#include "diag/monitor.h"
#include <tutti.h>

static ncclResult_t give(void *theirs, size_t size, const void *ours, size_t known)
{
    memset(theirs, 0, size);
    memcpy(theirs, ours, MIN(size, known));
    return ncclSuccess;
}

ncclResult_t tuttiCommGetCounters(ncclComm_t comm, tuttiCounters_t *counters, size_t size)
{
    HOLD(comm);
    REQUIRE(counters);
    TRY(comm_pass_obstacles(comm, ~(unsigned)OBSTACLE_UNBUILT, __func__));
    const struct recorder *recorder = comm->team->recorder;
    tuttiCounters_t ours = {recorder->issued, recorder->counters.bytes, recorder->counters.waited_ns,
                            recorder->counters.refused_calls + (comm->team->failure != ncclSuccess)};
    return give(counters, size, &ours, sizeof ours);
}

ncclResult_t tuttiCommGetLinkCounters(ncclComm_t comm, int peer, tuttiLinkCounters_t *counters, size_t size)
{
    HOLD(comm);
    REQUIRE(counters);
    TRY(comm_pass_obstacles(comm, ~(unsigned)OBSTACLE_UNBUILT, __func__));
    const struct team *team = comm->team;
    REJECT(peer < 0 || peer >= team->nranks, "the peer is %d, but the ranks are 0 to %d", peer, team->nranks - 1);
    const struct link_counters *link = &team->recorder->counts[peer].link;
    tuttiLinkCounters_t ours = {link->sent_bytes, link->received_bytes, .starvedNs = link->starved_ns,
                                .repairs = link->repairs};
    LOCK_GUARD(&monitors_lock);
    uint64_t ns = team->recorder->counters.summary.recent[PERIOD_SHORT][1].ns;
    if (ns && team->monitor->nlinks) {
        const struct link_period *last = &team->monitor->links[peer].recent[1];
        ours.sentPerSecond = (uint64_t)((double)last->sent_bytes * SECOND / (double)ns);
        ours.receivedPerSecond = (uint64_t)((double)last->received_bytes * SECOND / (double)ns);
    }
    return give(counters, size, &ours, sizeof ours);
}
