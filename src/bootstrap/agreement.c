#include "bootstrap/agreement.h"

enum { SPARE_ATTEMPTS = 3 };

struct agreement *agreement_create(int rank, int nranks)
{
    struct agreement *agreement = calloc(1, sizeof *agreement + nranks * sizeof(struct voter));
    if (agreement) {
        agreement->rank = rank;
        agreement->npresent = agreement->nranks = nranks;
    }
    return agreement;
}

static bool is_for(struct vote vote, struct vote view)
{
    return vote.stage != VOTE_NONE && vote.gone == view.gone && vote.attempt == view.attempt;
}

static bool is_present(const struct agreement *agreement, int rank)
{
    return agreement->voters[rank].standing == STANDING_PRESENT;
}

static struct vote own_vote(const struct agreement *agreement)
{
    return agreement->voters[agreement->rank].vote;
}

void agreement_lose(struct agreement *agreement, int rank, enum standing standing)
{
    if (!is_present(agreement, rank))
        return;
    agreement->voters[rank].standing = standing;
    agreement->npresent--;
    agreement->nsuspected += standing == STANDING_SUSPECTED;
    agreement->view.gone += hash_mix(hash_mix(0, rank + 1), rank);
}

void agreement_hear(struct agreement *agreement, int from, struct vote vote)
{
    /* A rank that has proposed a view without `from` has promised not to follow it. */
    if (!is_present(agreement, from) || !is_present(agreement, agreement->rank))
        return;
    agreement->voters[from].vote = vote;
    agreement->view.attempt = MAX(agreement->view.attempt, vote.attempt);
    if (vote.stage == VOTE_DECIDED && is_for(agreement->held, vote))
        agreement->decided = true;
    else if (vote.stage == VOTE_DECIDED)
        agreement_lose(agreement, agreement->rank, STANDING_SUSPECTED);
    else if (vote.stage == VOTE_WITHDRAWN)
        agreement_lose(agreement, from, STANDING_SUSPECTED);
}

bool agreement_has_moved(const struct agreement *agreement)
{
    return !is_for(own_vote(agreement), agreement->view);
}

bool agreement_awaits(const struct agreement *agreement, int rank)
{
    struct vote vote = agreement->voters[rank].vote, own = own_vote(agreement);
    return is_present(agreement, rank) && !(is_for(vote, own) && vote.stage >= own.stage);
}

static bool awaits_anyone(const struct agreement *agreement)
{
    for (int rank = 0; rank < agreement->nranks; rank++)
        if (agreement_awaits(agreement, rank))
            return true;
    return false;
}

static enum agreement_step cast(struct agreement *agreement, struct vote view, enum vote_stage stage)
{
    agreement->voters[agreement->rank].vote = (struct vote){view.gone, view.attempt, stage};
    agreement->building = false;
    return AGREEMENT_VOTE;
}

enum agreement_step agreement_next(struct agreement *agreement)
{
    enum vote_stage stage = own_vote(agreement).stage;
    if (agreement->decided)
        return stage == VOTE_DECIDED ? AGREEMENT_DONE : cast(agreement, agreement->held, VOTE_DECIDED);
    if (!is_present(agreement, agreement->rank))
        return AGREEMENT_LEFT_OUT;
    if (agreement->npresent <= agreement->nsuspected)
        return AGREEMENT_NO_MAJORITY;
    if (agreement_has_moved(agreement))
        return cast(agreement, agreement->view, VOTE_PROPOSED);
    if (stage == VOTE_PROPOSED && is_for(agreement->held, agreement->view))
        return cast(agreement, agreement->view, VOTE_BUILT);
    if (agreement->building || awaits_anyone(agreement))
        return AGREEMENT_WAIT;
    if (stage == VOTE_BUILT) {
        agreement->decided = true;
        return cast(agreement, agreement->held, VOTE_DECIDED);
    }
    agreement->held = (struct vote){0};
    agreement->building = true;
    return AGREEMENT_BUILD;
}

void agreement_built(struct agreement *agreement)
{
    agreement->held = own_vote(agreement);
}

bool agreement_retry(struct agreement *agreement)
{
    if (agreement_has_moved(agreement))
        return true;
    return ++agreement->view.attempt <= 2u * (agreement->nranks - agreement->npresent) + SPARE_ATTEMPTS;
}

bool agreement_withdraw(struct agreement *agreement)
{
    if (own_vote(agreement).stage >= VOTE_DECIDED)
        return false;
    agreement->decided = false;
    agreement_lose(agreement, agreement->rank, STANDING_SUSPECTED);
    cast(agreement, (struct vote){0}, VOTE_WITHDRAWN);
    return true;
}
