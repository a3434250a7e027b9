#include "diag/audit.h"
#include "diag/diagnose.h"
#include "diag/inquiry.h"

enum { BEFORE, AFTER, NEIGHBOURS };

static int neighbour(const struct team *team, int side)
{
    return (team->rank + (side == AFTER ? 1 : team->nranks - 1)) % team->nranks;
}

static bool find_difference(struct team *team, const struct recorder_entry own[RECORDER_MILESTONES], int peer,
                            struct difference *difference)
{
    struct recorder_entry other[RECORDER_MILESTONES];
    inquiry_milestones(team, peer, other);
    uint64_t earliest = UINT64_MAX;
    for (int m = 0; m < RECORDER_MILESTONES; m++) {
        uint64_t sequence = own[m].sequence;
        if (sequence && sequence < earliest && sequence == other[m].sequence &&
            own[m].signature != other[m].signature) {
            earliest = sequence;
            *difference = (struct difference){peer, own[m], other[m]};
        }
    }
    return earliest != UINT64_MAX && !team->failure;
}

void audit_tick(struct audit *audit, struct team *team)
{
    /* Neighbours on one host read each other's recorders, so the one that has moved can compare them. */
    uint64_t issued = team->recorder->issued;
    if (issued == audit->issued && team->nhosts == 1 && !audit->round)
        return;
    audit->issued = issued;
    struct recorder_entry own[RECORDER_MILESTONES];
    recorder_read_milestones(team->recorder, own);
    uint64_t latest = 0;
    for (int m = 0; m < RECORDER_MILESTONES; m++)
        latest = MAX(latest, own[m].sequence);
    if (latest != audit->published)
        inquiry_send_milestones(team, neighbour(team, AFTER));
    audit->published = latest;
    for (int side = 0; side < NEIGHBOURS && !audit->round; side++) {
        if (find_difference(team, own, neighbour(team, side), &audit->difference)) {
            audit->failed = true;
            audit->round = inquiry_ask(team, audit->difference.peer);
            audit->asked_at = now_ns();
        }
    }
    if (audit->round && !team->failure &&
        (inquiry_answered(team, audit->difference.peer, audit->round) || now_ns() >= audit->asked_at + GRACE_TIME))
        diagnose_difference(team, &audit->difference);
}

/* Of two neighbours, the later one to get here sees all of the other's calls. */
ncclResult_t audit_finish(struct audit *audit, struct team *team)
{
    uint64_t rounds[] = {inquiry_ask(team, neighbour(team, BEFORE)), inquiry_ask(team, neighbour(team, AFTER))};
    uint64_t deadline = now_ns() + REPLY_TIME;
    struct recorder_entry own[RECORDER_MILESTONES];
    recorder_read_milestones(team->recorder, own);
    for (int side = 0; side < NEIGHBOURS; side++) {
        inquiry_await(team, neighbour(team, side), rounds[side], deadline);
        struct difference difference;
        if (find_difference(team, own, neighbour(team, side), &difference)) {
            audit->failed = true;
            diagnose_difference(team, &difference);
        }
    }
    return audit->failed && !team->failure_reported ? team_check(team) : ncclSuccess;
}
