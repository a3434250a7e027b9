#include "diag/diagnose.h"
#include "diag/inquiry.h"
#include "diag/wording.h"

/* Fails the team if the recorders known so far show a cause. */
static bool find_cause(struct team *team, uint64_t round, const struct difference *seen, bool departures_too)
{
    struct survey survey;
    char text[ERROR_TEXT_BYTES];
    if (!team->failure && inquiry_survey(team, round, &survey)) {
        survey.seen = seen;
        if (verdict_mismatch(&survey, text))
            team_fail(team, ncclInvalidUsage, "%s", text);
        else if (departures_too && verdict_rank_left(&survey, text))
            team_fail(team, ncclRemoteError, "%s", text);
        survey_free(&survey);
    }
    return team->failure;
}

/* If no answer comes, an older one may do: a call that is on record never changes. */
static bool ask_for_cause(struct team *team, int peer)
{
    uint64_t round = inquiry_ask(team, peer);
    return find_cause(team, inquiry_await(team, peer, round, now_ns() + REPLY_TIME) ? round : 0, NULL, false);
}

/* The other rank has gone too far ahead, does not answer, or replays another graph. Not inlined, since its text would
 * lie on a small stack beside find_cause's. */
__attribute__((noinline)) static void fail_off_record(struct team *team, int peer, uint64_t index)
{
    struct recorder_entry entry;
    char text[ERROR_TEXT_BYTES] = "ranks disagree on a call", other[RANK_TEXT_BYTES];
    say_rank(text, team, team->rank);
    if (recorder_read_own(team->recorder, index, &entry))
        say_call(text, "", &entry);
    else
        say(text, "a call not on record");
    team_fail(team, ncclInvalidUsage,
              "%s\n  %s: a different call, not on record\n"
              "  Every rank must make the same calls, and launch the same graphs, in the same order.",
              text, peer < 0 ? "another rank" : team_describe(team, peer, other));
}

void diagnose_mismatch(struct team *team, int peer, uint64_t index)
{
    if (!team->inquiry || !(ask_for_cause(team, peer < 0 ? team->rank : peer) || ask_for_cause(team, EVERYONE) ||
                            find_cause(team, 0, NULL, false)))
        fail_off_record(team, peer, index);
}

void diagnose_difference(struct team *team, const struct difference *seen)
{
    if (!find_cause(team, 0, seen, false))
        fail_off_record(team, seen->peer, 0);
}

/* A link usually ends because its peer has failed, died or left, and that news is then on its way. */
ncclResult_t diagnose_lost_link(struct team *team, int peer)
{
    char how[ERROR_TEXT_BYTES], own[RANK_TEXT_BYTES], other[RANK_TEXT_BYTES];
    snprintf(how, sizeof how, "%s", error_text());
    uint64_t deadline = now_ns() + REPLY_TIME;
    for (unsigned examined = 0; team->inquiry && !team->failure && now_ns() < deadline; usleep(1000)) {
        unsigned departures = inquiry_departures(team);
        if (departures != examined)
            find_cause(team, UINT64_MAX, NULL, true);
        examined = departures;
    }
    return team_fail(team, ncclRemoteError, "%s lost its link to %s: %s", team_describe(team, team->rank, own),
                     team_describe(team, peer, other), how);
}
