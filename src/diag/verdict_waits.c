/* Follows who waits for whom, to a rank that has left, a rank that is late, or a cycle. */
#include "diag/verdict.h"
#include "diag/wording.h"

enum { RANKS_LISTED = 6 };

/* The ranks [first, end) that take part in a call. */
struct partners {
    int first, end;
};

static struct partners partners_of(const struct survey *survey, const struct recorder_entry *call)
{
    if (kind_is_transfer(call->kind))
        return (struct partners){call->peer, call->peer + 1};
    return (struct partners){0, entry_can_wait(call) ? survey->team->nranks : 0};
}

static bool has_left(const struct snapshot *snapshot)
{
    return snapshot && snapshot->state == RANK_LEFT;
}

static bool all_wait_or_have_left(const struct survey *survey)
{
    for (int rank = 0; rank < survey->team->nranks; rank++) {
        const struct snapshot *snapshot = survey->of[rank];
        if (!snapshot || snapshot->stalled_ns == 0 ||
            !(has_left(snapshot) || (snapshot->waiting && !snapshot->stopped)))
            return false;
    }
    return true;
}

/* A graph's calls are not on record. */
static bool graph_needs(const struct survey *survey, int peer)
{
    const struct team *team = survey->team;
    const struct snapshot *own = survey->of[team->rank];
    /* Between hosts, what it waits for may still be on its way. */
    return own->completed == own->issued && own->waiting && team->nhosts == 1 && own->stalled_ns > 0 &&
           survey->of[peer]->stalled_ns > own->stalled_ns / 2 &&
           (team->recorder->waiting_for == peer || all_wait_or_have_left(survey));
}

static void say_rank_left(char text[ERROR_TEXT_BYTES], const struct survey *survey, int peer,
                          const struct recorder_entry *call)
{
    text[0] = 0;
    say(text, "a rank left ");
    say_communicator(text, survey->team);
    if (call)
        say_call(text, " before ", call);
    else
        say(text, " while another still needed it");
    say_rank(text, survey->team, peer);
    say_last_call(text, survey->of[peer]);
    const char *cause = team_cause_of_leaving(survey->team, peer);
    say(text, "%s",
        *cause ? cause : "\n  A rank must make all its calls before it destroys the communicator or exits.");
}

bool verdict_rank_left(const struct survey *survey, char text[ERROR_TEXT_BYTES])
{
    const struct team *team = survey->team;
    const struct snapshot *own = survey->of[team->rank];
    for (uint64_t index = MAX(own->completed, own->issued - own->nentries) + 1; index <= own->issued; index++) {
        const struct recorder_entry *call = snapshot_entry(own, index);
        struct partners partners = partners_of(survey, call);
        for (int peer = partners.first; peer < partners.end; peer++) {
            if (has_left(survey->of[peer]) && !snapshot_has_reached(survey->of[peer], team->rank, call)) {
                say_rank_left(text, survey, peer, call);
                return true;
            }
        }
    }
    for (int peer = 0; peer < team->nranks; peer++) {
        if (peer != team->rank && has_left(survey->of[peer]) && graph_needs(survey, peer)) {
            say_rank_left(text, survey, peer, NULL);
            return true;
        }
    }
    return false;
}

/* The ranks that this one waits for, directly or through others. */
struct chain {
    int count;
    struct waiting_rank {
        int rank;
        const struct recorder_entry *unmet; /* a call of its own that some rank has not reached, or NULL */
        bool certain;                       /* its group cannot end until an unmet call is met */
    } *ranks;
    bool *included; /* by rank; in the same allocation */
    /* One pass over the ranks serves all who wait in the same collective. */
    uint64_t fewest_collectives, followed;
};

/* Adds the ranks that have not reached a call, and says whether there are any. */
static bool follow_call(const struct survey *survey, struct chain *chain, int caller, const struct recorder_entry *call)
{
    bool collective = !kind_is_transfer(call->kind), unmet = false;
    if (collective && call->sequence <= chain->followed)
        return call->sequence > chain->fewest_collectives;
    if (collective)
        chain->followed = call->sequence;
    struct partners partners = partners_of(survey, call);
    for (int peer = partners.first; peer < partners.end; peer++) {
        if (survey->of[peer] && snapshot_has_reached(survey->of[peer], caller, call))
            continue;
        unmet = true;
        if (!chain->included[peer])
            chain->ranks[chain->count++].rank = peer;
        chain->included[peer] = true;
    }
    return unmet;
}

/* A send, or a rooted collective, can end before all its partners reach it, and the recorder does not say if it has. */
static void follow_rank(const struct survey *survey, struct chain *chain, struct waiting_rank *link)
{
    const struct snapshot *snapshot = survey->of[link->rank];
    if (!snapshot || snapshot->stopped || has_left(snapshot))
        return;
    bool all_unmet = !snapshot->group_is_cut;
    for (uint64_t index = snapshot->completed + 1; index <= snapshot->group_end; index++) {
        const struct recorder_entry *call = snapshot_entry(snapshot, index);
        if (!entry_can_wait(call))
            continue;
        if (!follow_call(survey, chain, link->rank, call)) {
            all_unmet = false;
            continue;
        }
        link->unmet = link->unmet ? link->unmet : call;
        link->certain |= call->kind != CALL_SEND && !kind_has_root(call->kind);
    }
    link->certain |= link->unmet && all_unmet;
}

static bool chain_follow(const struct survey *survey, struct chain *chain)
{
    int nranks = survey->team->nranks;
    *chain = (struct chain){1, calloc(nranks, sizeof *chain->ranks + sizeof(bool)), .fewest_collectives = UINT64_MAX};
    if (!chain->ranks)
        return false;
    chain->included = (bool *)(chain->ranks + nranks);
    for (int rank = 0; rank < nranks; rank++)
        chain->fewest_collectives =
            MIN(chain->fewest_collectives, survey->of[rank] ? survey->of[rank]->collectives : 0);
    chain->ranks[0].rank = survey->team->rank;
    chain->included[survey->team->rank] = true;
    for (int i = 0; i < chain->count; i++)
        follow_rank(survey, chain, &chain->ranks[i]);
    return true;
}

static void say_omitted(char text[ERROR_TEXT_BYTES], int count)
{
    if (count > RANKS_LISTED)
        say(text, "\n  and %d more", count - RANKS_LISTED);
}

static void say_cycle(char text[ERROR_TEXT_BYTES], const struct survey *survey, const struct chain *chain)
{
    for (int i = 0; i < MIN(chain->count, RANKS_LISTED); i++) {
        say_rank(text, survey->team, chain->ranks[i].rank);
        say_call(text, "waits in ", chain->ranks[i].unmet);
    }
    say_omitted(text, chain->count);
    say(text,
        "\n  Put sends and receives that must go on together in one group, between ncclGroupStart and ncclGroupEnd.");
}

static bool is_stuck(const struct snapshot *snapshot)
{
    return snapshot && !snapshot->stopped && !snapshot->is_stale && snapshot->waiting &&
           snapshot->stalled_ns >= STALL_TIME;
}

/* No rank is at work, or has been so lately that a waiting one may not have noticed yet. */
static bool all_are_still(const struct survey *survey)
{
    for (int rank = 0; rank < survey->team->nranks; rank++) {
        const struct snapshot *snapshot = survey->of[rank];
        if (!snapshot || snapshot->stalled_ns < STALL_TIME ||
            (snapshot->completed < snapshot->issued && !is_stuck(snapshot)))
            return false;
    }
    return true;
}

bool verdict_deadlock(const struct survey *survey, char text[ERROR_TEXT_BYTES])
{
    struct chain chain;
    if (!is_stuck(survey->of[survey->team->rank]) || !chain_follow(survey, &chain))
        return false;
    bool deadlock = true, certain = true;
    for (int i = 0; i < chain.count; i++) {
        deadlock &= chain.ranks[i].unmet && is_stuck(survey->of[chain.ranks[i].rank]);
        certain &= chain.ranks[i].certain;
    }
    /* A rank might be waiting only for a partner that has reached its call but is slow, or for data on a network. */
    if (!certain || chain.followed > 0)
        deadlock = deadlock && all_are_still(survey) && (certain || survey->team->nhosts == 1);
    if (deadlock) {
        text[0] = 0;
        say(text, "ranks of ");
        say_communicator(text, survey->team);
        say(text, " wait on each other, and none can go on");
        say_cycle(text, survey, &chain);
    }
    free(chain.ranks);
    return deadlock;
}

static void mark_late(const struct survey *survey, int rank)
{
    if (survey->late)
        survey->late[rank] = true;
}

/* Counts it too. */
static void say_late_rank(char text[ERROR_TEXT_BYTES], const struct survey *survey, int rank, int *count)
{
    mark_late(survey, rank);
    if ((*count)++ >= RANKS_LISTED)
        return;
    const struct snapshot *snapshot = survey->of[rank];
    say_rank(text, survey->team, rank);
    if (!snapshot) {
        say(text, "does not answer; it may be stopped or cut off");
        return;
    }
    say(text, "%s", has_left(snapshot) ? "has left; " : snapshot->stopped ? "seems to be stopped; " : "");
    say_last_call(text, snapshot);
}

/* Every partner has made the call, or it is a graph's and in no recorder. Those who do not wait are the slow ones. */
static int say_slow_ranks(char text[ERROR_TEXT_BYTES], const struct survey *survey, bool in_graph)
{
    int count = 0;
    for (int rank = 0; rank < survey->team->nranks; rank++) {
        const struct snapshot *snapshot = survey->of[rank];
        bool slow = !snapshot || snapshot->stopped ||
                    (!snapshot->waiting && (in_graph || snapshot->completed < snapshot->issued));
        if (slow && rank != survey->team->rank)
            say_late_rank(text, survey, rank, &count);
    }
    return count;
}

bool verdict_late(const struct survey *survey, char text[ERROR_TEXT_BYTES])
{
    const struct snapshot *own = survey->of[survey->team->rank];
    struct chain chain;
    if (!chain_follow(survey, &chain))
        return false;
    const struct recorder_entry *call = chain.ranks[0].unmet;
    if (!call && !own->waiting) {
        free(chain.ranks);
        return false;
    }
    for (uint64_t index = own->completed + 1; index <= own->group_end && !call; index++)
        call = entry_can_wait(snapshot_entry(own, index)) ? snapshot_entry(own, index) : NULL;

    text[0] = 0;
    say_communicator(text, survey->team);
    say(text, " has waited %.1f s", (double)own->stalled_ns / SECOND);
    if (call)
        say_call(text, " in ", call);
    else if (own->completed == own->issued)
        say(text, " in a graph");
    say(text, ", for");

    int late = 0;
    for (int i = 1; i < chain.count; i++)
        if (!chain.ranks[i].unmet)
            say_late_rank(text, survey, chain.ranks[i].rank, &late);
    if (late == 0 && chain.ranks[0].unmet) {
        say(text, " ranks that seem to wait on each other");
        for (int i = 0; i < chain.count; i++)
            mark_late(survey, chain.ranks[i].rank);
        say_cycle(text, survey, &chain);
    } else if (late == 0 && (late = say_slow_ranks(text, survey, !call)) == 0) {
        say(text, " no rank that can be named: none is behind, yet no data moves."
                  "\n  Look at the network, and for a call that waits for a whole GPU, such as cudaFree.");
    }
    say_omitted(text, late);
    free(chain.ranks);
    return true;
}
