#include "diag/audit.h"
#include "diag/diagnose.h"
#include "diag/inquiry.h"

enum { BEFORE, AFTER, NEIGHBOURS };

static int neighbour(const struct team *team, int side)
{
    return (team->rank + (side == AFTER ? 1 : team->nranks - 1)) % team->nranks;
}

static void compare(struct audit *audit, struct team *team, int peer)
{
    struct recorder_entry own[RECORDER_MILESTONES], other[RECORDER_MILESTONES];
    recorder_read_milestones(team->recorder, own);
    inquiry_milestones(team, peer, other);
    for (int m = 0; m < RECORDER_MILESTONES && !team->failure; m++) {
        if (own[m].sequence && own[m].sequence == other[m].sequence && own[m].signature != other[m].signature) {
            audit->failed = true;
            diagnose_mismatch(team, peer, 0);
        }
    }
}

void audit_tick(struct audit *audit, struct team *team)
{
    uint64_t collectives = team->recorder->collectives;
    if (collectives != audit->published)
        inquiry_send_milestones(team, neighbour(team, AFTER));
    audit->published = collectives;
    for (int side = 0; side < NEIGHBOURS; side++)
        compare(audit, team, neighbour(team, side));
}

/* Of two neighbours, the later one to get here sees all of the other's calls. */
ncclResult_t audit_finish(struct audit *audit, struct team *team)
{
    uint64_t rounds[] = {inquiry_ask(team, neighbour(team, BEFORE)), inquiry_ask(team, neighbour(team, AFTER))};
    uint64_t deadline = now_ns() + REPLY_TIME;
    for (int side = 0; side < NEIGHBOURS; side++) {
        inquiry_await(team, neighbour(team, side), rounds[side], deadline);
        compare(audit, team, neighbour(team, side));
    }
    return audit->failed && !team->failure_reported ? team_check(team) : ncclSuccess;
}
