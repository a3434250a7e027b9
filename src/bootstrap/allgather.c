/* Set-up collectives. The exchange is Bruck's all-gather: in round k a rank sends all that it holds to rank + 2^k. */
#include "bootstrap/control.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* A rank that is kept waiting calls the roll. Those that have come as far answer, at most once in ANSWER_LIFE. */
#define ROLL_CALL_TIME (400 * MILLISECOND)
#define ANSWER_LIFE SECOND

enum { RANKS_LISTED = 12 };

void exchange_hear_roll_call(struct team_control *control, const struct frame *frame)
{
    uint64_t step, now = now_ns();
    memcpy(&step, frame->body, sizeof step);
    int origin = frame->news.origin;
    control->peers[origin].step = step;
    control->peers[origin].step_heard_at = now;
    if (frame->news.kind != NEWS_ROLL_CALL)
        return;
    if (step > control->roll_call_step || (step == control->roll_call_step && origin < control->roll_caller)) {
        control->roll_call_step = step;
        control->roll_caller = origin;
    }
    const struct peer *self = &control->peers[control->team->rank];
    if (control->step >= step && (self->step < step || now - self->step_heard_at > ANSWER_LIFE))
        gossip_spread(control, NEWS_PRESENT, EVERYONE, &control->step, sizeof control->step);
}

/* Of the ranks that call the roll for a warning, only the lowest prints it. */
static void call_roll(struct team_control *control, enum vigil_outcome outcome, uint64_t start)
{
    const struct team *team = control->team;
    if (outcome == VIGIL_WOKEN || (outcome == VIGIL_WARN && control->roll_call_step == control->step))
        return;
    uint64_t called_at = now_ns();
    gossip_spread(control, NEWS_ROLL_CALL, EVERYONE, &control->step, sizeof control->step);
    while (!team->failure && loop_wait(&control->changed, called_at + ROLL_CALL_TIME))
        ;
    char text[ERROR_TEXT_BYTES], who[RANK_TEXT_BYTES], *end = text;
    int absent = 0;
    for (int rank = 0; rank < team->nranks; rank++) {
        const struct peer *peer = &control->peers[rank];
        if ((peer->step < control->step || peer->step_heard_at + 2 * ANSWER_LIFE < called_at) &&
            absent++ < RANKS_LISTED)
            end += sprintf(end, "%s%s", absent > 1 ? ", " : "", team_describe(team, rank, who));
    }
    if (absent > RANKS_LISTED)
        end += sprintf(end, " and %d more", absent - RANKS_LISTED);
    sprintf(end, " %s not reached a set-up call (init, split or registration) of communicator \"%s\" after %.1f s",
            absent == 1 ? "has" : "have", team->name, (double)(called_at - start) / SECOND);
    if (absent && !team->failure && (outcome == VIGIL_TIME_OUT || control->roll_caller == team->rank))
        control_report_late(control, outcome, text);
}

static struct kept *find_blocks(struct team_control *control, uint64_t round)
{
    struct kept *kept;
    TAILQ_FOREACH(kept, &control->blocks, entry)
    if (kept->allgather.step == control->step && kept->allgather.round == round)
        break;
    return kept;
}

/* A round ends only when the kernel has its blocks, so that a rank may exit straight after the last. */
static ncclResult_t run_round(struct team_control *control, struct vigil *vigil, int round, char *held, size_t each)
{
    const struct team *team = control->team;
    int distance = 1 << round, to = (team->rank + distance) % team->nranks;
    int from = (team->rank + team->nranks - distance) % team->nranks;
    size_t size = MIN(distance, team->nranks - distance) * each;
    struct connection *out = gossip_find(control, to, true);
    if (out)
        frame_send(out, &(struct frame){FRAME_ALLGATHER, .allgather = {control->step, round}, .body = held, size});
    struct kept *kept;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    while (!(kept = find_blocks(control, round)) ||
           ((out = gossip_find(control, to, true)) && !connection_is_drained(out))) {
        if (!kept && control->peers[from].presence == PEER_LEFT && !gossip_find(control, from, false))
            control_fail(control, ncclRemoteError, "%s has left communicator \"%s\", but a set-up call needs it",
                         team_describe(team, from, who), team->name);
        TRY(team->failure);
        call_roll(control, control_wait(control, vigil), vigil->start);
    }
    bool fits = kept->size == size;
    if (fits && size)
        memcpy(held + distance * each, kept->body, size);
    TAILQ_REMOVE(&control->blocks, kept, entry);
    free(kept);
    return fits ? ncclSuccess
                : control_fail(control, ncclInvalidUsage,
                               "%s and %s are in different set-up calls of communicator \"%s\". Every rank must "
                               "split, shrink and register in the same order",
                               team_describe(team, from, who), team_describe(team, team->rank, self), team->name);
}

ncclResult_t bootstrap_allgather(struct team *team, const void *mine, void *all, size_t bytes_each)
{
    TRY(team_check(team));
    if (bytes_each > FRAME_MAX_BYTES / team->nranks)
        return team_fail(team, ncclInvalidArgument,
                         "%d ranks cannot exchange %zu bytes each: the limit is 1 GiB in all", team->nranks,
                         bytes_each);
    /* Block i is that of rank - i. */
    char *held = malloc(team->nranks * bytes_each + 1);
    if (!held)
        return team_fail(team, ncclSystemError, "out of host memory for %d blocks of %zu bytes", team->nranks,
                         bytes_each);
    if (bytes_each)
        memcpy(held, mine, bytes_each);
    struct vigil vigil = {now_ns()};
    ncclResult_t result = ncclSuccess;
    loop_lock();
    team->control->step++;
    for (int round = 0; 1 << round < team->nranks && result == ncclSuccess; round++)
        result = run_round(team->control, &vigil, round, held, bytes_each);
    loop_unlock();
    for (int i = 0; i < team->nranks && bytes_each && result == ncclSuccess; i++)
        memcpy((char *)all + (team->rank + team->nranks - i) % team->nranks * bytes_each, held + i * bytes_each,
               bytes_each);
    free(held);
    return result == ncclSuccess ? ncclSuccess : team_check(team);
}
