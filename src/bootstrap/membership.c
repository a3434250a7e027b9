#include "bootstrap/membership.h"
#include "base/log.h"

enum { RANKS_LISTED = 8 };

static void send_vote(const struct team_control *control)
{
    gossip_spread(control->gossip, NEWS_VOTE, EVERYONE, &control->agreement->voters[control->team->rank].vote,
                  sizeof(struct vote));
}

/* The lowest rank that has come gives the warning. After the timeout the late ranks are left out, if that leaves a
 * majority. */
static ncclResult_t judge_late(struct team *team, enum lateness lateness, uint64_t waited)
{
    const struct agreement *agreement = team->control->agreement;
    char text[ERROR_TEXT_BYTES] = "", who[RANK_TEXT_BYTES];
    int late = 0, first = -1;
    for (int rank = 0; rank < team->nranks; rank++) {
        bool awaited = agreement_awaits(agreement, rank);
        if (awaited && late++ < RANKS_LISTED)
            APPEND(text, sizeof text, "%s%s", late > 1 ? ", " : "", team_describe(team, rank, who));
        if (!awaited && first < 0 && agreement->voters[rank].standing == STANDING_PRESENT)
            first = rank;
    }
    if (late > RANKS_LISTED)
        APPEND(text, sizeof text, " and %d more", late - RANKS_LISTED);
    APPEND(text, sizeof text, " %s not answered in tuttiCommRecover after %.1f s", late == 1 ? "has" : "have",
           (double)waited / SECOND);
    if (lateness == LATE_WARN) {
        if (late && first == team->rank)
            log_notice("%s", text);
        return ncclSuccess;
    }
    if (agreement->npresent - late <= agreement->nsuspected + late)
        return fail(ncclTimeout, "%s, and the others are no majority", text);
    for (int rank = 0; rank < team->nranks; rank++)
        if (agreement_awaits(agreement, rank))
            gossip_report_loss(team->control->gossip, rank, STANDING_SUSPECTED);
    return ncclSuccess;
}

static ncclResult_t await_votes(struct team *team, struct deadline *deadline)
{
    struct agreement *agreement = team->control->agreement;
    enum lateness lateness = control_wait(team->control, deadline);
    if (lateness == LATE_NOT_YET || agreement_has_moved(agreement) || agreement->decided)
        return ncclSuccess;
    /* Ranks that are still building may only be waiting for the late one. A new attempt shows which that is. */
    if (lateness == LATE_TIME_OUT && agreement->voters[team->rank].vote.stage == VOTE_BUILT &&
        agreement_retry(agreement))
        return ncclSuccess;
    return judge_late(team, lateness, deadline->clock.elapsed);
}

ncclResult_t membership_advance(struct team *team, struct membership *membership, enum agreement_step *step)
{
    LOOP_GUARD();
    struct agreement *agreement = team->control->agreement;
    while ((*step = agreement_next(agreement)) == AGREEMENT_VOTE) {
        send_vote(team->control);
        membership->deadline = (struct deadline){0};
    }
    switch (*step) {
    case AGREEMENT_WAIT:
        return await_votes(team, &membership->deadline);
    case AGREEMENT_LEFT_OUT:
        return fail(ncclRemoteError,
                    "tuttiCommRecover: rank %d has been left out, since it was cut off, came too late or gave up",
                    team->rank);
    case AGREEMENT_NO_MAJORITY:
        return fail(ncclRemoteError,
                    "tuttiCommRecover: rank %d has been left out, since its side has no majority: it has at most %d of "
                    "the %d ranks that may be running",
                    team->rank, agreement->npresent, agreement->npresent + agreement->nsuspected);
    case AGREEMENT_BUILD:
        membership->salt = hash_mix(agreement->view.gone, agreement->view.attempt);
        membership->nranks = 0;
        for (int rank = 0; rank < team->nranks; rank++)
            if (agreement->voters[rank].standing == STANDING_PRESENT)
                membership->ranks[membership->nranks++] = rank;
        return ncclSuccess;
    default:
        return ncclSuccess;
    }
}

bool membership_has_moved(const struct team *team)
{
    LOOP_GUARD();
    return agreement_has_moved(team->control->agreement);
}

int membership_find_recovering(const struct team *team, const int *ranks, int nranks)
{
    LOOP_GUARD();
    const struct voter *voters = team->control->agreement->voters;
    for (int i = 0; i < (ranks ? nranks : team->nranks) && voters[team->rank].vote.stage == VOTE_NONE; i++) {
        int rank = ranks ? ranks[i] : i;
        if (voters[rank].vote.stage == VOTE_PROPOSED)
            return rank;
    }
    return -1;
}

bool membership_report(struct team *team, bool built)
{
    LOOP_GUARD();
    if (built)
        agreement_built(team->control->agreement);
    return built || agreement_retry(team->control->agreement);
}

void membership_withdraw(struct team *team)
{
    LOOP_GUARD();
    if (agreement_withdraw(team->control->agreement))
        send_vote(team->control);
}
