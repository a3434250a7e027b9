#include "diag/diagnose.h"
#include "diag/inquiry.h"
#include <stdio.h>
#include <unistd.h>

static void pause_briefly(void)
{
    usleep(1000);
}

/* Fails the team if the recorders known so far show a cause. */
static bool find_cause(struct team *team, uint64_t round, bool departures_too)
{
    struct survey survey;
    char text[ERROR_TEXT_BYTES];
    if (!team->failure && inquiry_survey(team, round, &survey)) {
        if (verdict_mismatch(&survey, text))
            team_fail(team, ncclInvalidUsage, "%s", text);
        else if (departures_too && verdict_rank_left(&survey, text))
            team_fail(team, ncclRemoteError, "%s", text);
        survey_free(&survey);
    }
    return team->failure;
}

static void await_answer(struct team *team, int peer, uint64_t round, uint64_t deadline)
{
    while (!team->failure && !inquiry_answered(team, peer, round) && now_ns() < deadline)
        pause_briefly();
}

static bool ask_for_cause(struct team *team, int peer)
{
    uint64_t round = inquiry_ask(team, peer);
    await_answer(team, peer, round, now_ns() + INQUIRY_PATIENCE);
    return find_cause(team, round, false);
}

void diagnose_mismatch(struct team *team, int peer, uint64_t index)
{
    if (team->watchdog && (ask_for_cause(team, peer < 0 ? team->rank : peer) || ask_for_cause(team, EVERYONE)))
        return;

    /* The other rank has gone too far ahead, does not answer, or replays another graph. */
    struct recorder_entry entry;
    char own[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES] = "another rank", call[ENTRY_TEXT_BYTES] = "a call not on record";
    if (peer >= 0)
        team_describe(team, peer, other);
    if (recorder_read(team->recorder, index, &entry))
        entry_describe_numbered(&entry, call);
    team_fail(team, ncclInvalidUsage,
              "ranks disagree on a call\n  %s: %s\n  %s: a different call, not on record\n"
              "  Every rank must make the same calls, and launch the same graphs, in the same order.",
              team_describe(team, team->rank, own), call, other);
}

void diagnose_audit(struct team *team)
{
    struct recorder_entry own[RECORDER_MILESTONES], other[RECORDER_MILESTONES];
    recorder_read_milestones(team->recorder, own);
    for (int side = 0; side < NEIGHBOURS && !team->failure; side++) {
        inquiry_milestones(team, side, other);
        for (int m = 0; m < RECORDER_MILESTONES && !team->failure; m++) {
            if (own[m].sequence && own[m].sequence == other[m].sequence && own[m].signature != other[m].signature) {
                team->watchdog->audit_failed = true;
                diagnose_mismatch(team, neighbour_of(team, side), 0);
            }
        }
    }
}

/* Of two neighbours, the later one to get here sees all of the other's calls. */
ncclResult_t diagnose_last_audit(struct team *team)
{
    if (!team->watchdog || team->recorder->collectives == 0)
        return ncclSuccess;
    uint64_t rounds[NEIGHBOURS], deadline = now_ns() + INQUIRY_PATIENCE;
    for (int side = 0; side < NEIGHBOURS; side++)
        rounds[side] = inquiry_ask(team, neighbour_of(team, side));
    for (int side = 0; side < NEIGHBOURS; side++)
        await_answer(team, neighbour_of(team, side), rounds[side], deadline);
    diagnose_audit(team);
    return team->watchdog->audit_failed && !team->failure_reported ? team_check(team) : ncclSuccess;
}

/* A link usually ends because its peer has failed, died or left, and that news is then on its way. */
ncclResult_t diagnose_lost_link(struct team *team, int peer)
{
    char how[ERROR_TEXT_BYTES], own[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES];
    snprintf(how, sizeof how, "%s", error_text());
    uint64_t deadline = now_ns() + INQUIRY_PATIENCE;
    for (unsigned examined = 0; team->watchdog && !team->failure && now_ns() < deadline; pause_briefly()) {
        unsigned departures = team->watchdog->departures;
        if (departures != examined)
            find_cause(team, UINT64_MAX, true);
        examined = departures;
    }
    return team_fail(team, ncclRemoteError, "%s lost its link to %s: %s", team_describe(team, team->rank, own),
                     team_describe(team, peer, other), how);
}
