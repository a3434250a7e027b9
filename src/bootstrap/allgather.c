/* Set-up collectives. This is Bruck's all-gather: in round k a rank sends all that it holds to rank + 2^k. */
#include "bootstrap/control.h"

enum { RANKS_LISTED = 12 };

/* A rank that is kept waiting calls the roll. Those that have come as far answer, at most once in REPLY_TIME. */
struct allgather {
    uint64_t step; /* set-up collectives begun */
    struct kept_list blocks;
    struct kept_list sent; /* to other hosts, in the last two steps: no rank can be further behind */
    uint64_t roll_call_step;
    int roll_caller;
    struct {
        uint64_t step, heard_at;
    } answers[]; /* each rank's last */
};

struct allgather *allgather_create(int nranks)
{
    struct allgather *allgather = calloc(1, sizeof *allgather + nranks * sizeof *allgather->answers);
    if (!allgather)
        return NULL;
    TAILQ_INIT(&allgather->blocks);
    TAILQ_INIT(&allgather->sent);
    return allgather;
}

void allgather_free(struct allgather *allgather)
{
    if (!allgather)
        return;
    kept_free_all(&allgather->blocks);
    kept_free_all(&allgather->sent);
    free(allgather);
}

static void drop_before(struct kept_list *list, struct allgather_head first)
{
    for (struct kept *kept = TAILQ_FIRST(list), *next; kept; kept = next) {
        next = TAILQ_NEXT(kept, entry);
        if (kept->allgather.step > first.step ||
            (kept->allgather.step == first.step && kept->allgather.round >= first.round))
            continue;
        TAILQ_REMOVE(list, kept, entry);
        free(kept);
    }
}

void allgather_send_again(struct team_control *control, struct connection *connection)
{
    const struct team *team = control->team;
    const struct kept *kept;
    TAILQ_FOREACH(kept, &control->allgather->sent, entry)
    if ((team->rank + (1 << kept->allgather.round)) % team->nranks == connection->peer)
        frame_send(connection,
                   &(struct frame){FRAME_ALLGATHER, .allgather = kept->allgather, .body = kept->body, kept->size});
}

void allgather_hear(struct team_control *control, const struct frame *frame)
{
    struct allgather *allgather = control->allgather;
    if (frame->type == FRAME_ALLGATHER) {
        control_keep(control, frame, &allgather->blocks);
        pthread_cond_broadcast(&control->changed);
        return;
    }
    uint64_t step, now = now_ns();
    memcpy(&step, frame->body, sizeof step);
    int origin = frame->news.origin, rank = control->team->rank;
    allgather->answers[origin].step = step;
    allgather->answers[origin].heard_at = now;
    if (frame->news.kind != NEWS_ROLL_CALL)
        return;
    if (step > allgather->roll_call_step || (step == allgather->roll_call_step && origin < allgather->roll_caller)) {
        allgather->roll_call_step = step;
        allgather->roll_caller = origin;
    }
    if (allgather->step >= step &&
        (allgather->answers[rank].step < step || now - allgather->answers[rank].heard_at > REPLY_TIME))
        gossip_spread(control->gossip, NEWS_PRESENT, EVERYONE, &allgather->step, sizeof allgather->step);
}

/* Of the ranks that call the roll for a warning, only the lowest prints it. */
static void call_roll(struct team_control *control, enum lateness lateness, const struct deadline *deadline)
{
    const struct team *team = control->team;
    struct allgather *allgather = control->allgather;
    if (lateness == LATE_NOT_YET || (lateness == LATE_WARN && allgather->roll_call_step == allgather->step))
        return;
    uint64_t called_at = now_ns();
    gossip_spread(control->gossip, NEWS_ROLL_CALL, EVERYONE, &allgather->step, sizeof allgather->step);
    while (!team->failure && loop_wait(&control->changed, called_at + GRACE_TIME))
        ;
    char text[ERROR_TEXT_BYTES], who[RANK_TEXT_BYTES], *end = text;
    int absent = 0;
    for (int rank = 0; rank < team->nranks; rank++)
        if ((allgather->answers[rank].step < allgather->step ||
             allgather->answers[rank].heard_at + 2 * REPLY_TIME < called_at) &&
            absent++ < RANKS_LISTED)
            end += sprintf(end, "%s%s", absent > 1 ? ", " : "", team_describe(team, rank, who));
    if (absent > RANKS_LISTED)
        end += sprintf(end, " and %d more", absent - RANKS_LISTED);
    sprintf(end, " %s not reached a set-up call (init, split or registration) of communicator \"%s\" after %.1f s",
            absent == 1 ? "has" : "have", team->name, (double)deadline->clock.elapsed / SECOND);
    if (absent && !team->failure && (lateness == LATE_TIME_OUT || allgather->roll_caller == team->rank))
        control_report_late(control, lateness, text);
}

static struct kept *find_blocks(struct allgather *allgather, uint64_t round)
{
    struct kept *kept;
    TAILQ_FOREACH(kept, &allgather->blocks, entry)
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it does not follow TAILQ_REMOVE */
    if (kept->allgather.step == allgather->step && kept->allgather.round == round)
        break;
    return kept;
}

/* A round ends only when the kernel has its blocks, so that a rank may exit straight after the last. */
static ncclResult_t run_round(struct team_control *control, struct deadline *deadline, int round, char *held,
                              size_t each)
{
    const struct team *team = control->team;
    struct allgather *allgather = control->allgather;
    int distance = 1 << round, to = (team->rank + distance) % team->nranks;
    int from = (team->rank + team->nranks - distance) % team->nranks;
    size_t size = MIN(distance, team->nranks - distance) * each;
    struct connection *out = gossip_find(control->gossip, to, true);
    struct frame frame = {FRAME_ALLGATHER, .allgather = {allgather->step, round}, .body = held, size};
    drop_before(&allgather->sent, (struct allgather_head){allgather->step - 1});
    drop_before(&allgather->blocks, frame.allgather); /* after a repair, some come twice */
    if (out)
        frame_send(out, &frame);
    if (out && out->over_tcp)
        control_keep(control, &frame, &allgather->sent);
    struct kept *kept;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    while (!(kept = find_blocks(allgather, round)) ||
           ((out = gossip_find(control->gossip, to, true)) && !connection_is_drained(out))) {
        if (!kept && gossip_has_left(control->gossip, from) && !gossip_find(control->gossip, from, false))
            control_fail(control, ncclRemoteError, "%s has left communicator \"%s\", but a set-up call needs it%s",
                         team_describe(team, from, who), team->name, gossip_cause_of_leaving(team, from));
        TRY(team->failure);
        call_roll(control, control_wait(control, deadline), deadline);
    }
    bool fits = kept->size == size;
    if (fits && size)
        memcpy(held + distance * each, kept->body, size);
    TAILQ_REMOVE(&allgather->blocks, kept, entry);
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
        return team_fail(team, ncclInvalidArgument, "%d ranks cannot gather %zu bytes each: the limit is 1 GiB in all",
                         team->nranks, bytes_each);
    /* Block i is that of rank - i. */
    char *held = malloc(team->nranks * bytes_each + 1);
    if (!held)
        return team_fail(team, ncclSystemError, "out of host memory for %d blocks of %zu bytes", team->nranks,
                         bytes_each);
    if (bytes_each)
        memcpy(held, mine, bytes_each);
    struct deadline deadline = {0};
    ncclResult_t result = ncclSuccess;
    loop_lock();
    team->control->allgather->step++;
    for (int round = 0; 1 << round < team->nranks && result == ncclSuccess; round++)
        result = run_round(team->control, &deadline, round, held, bytes_each);
    loop_unlock();
    for (int i = 0; i < team->nranks && bytes_each && result == ncclSuccess; i++)
        memcpy((char *)all + (team->rank + team->nranks - i) % team->nranks * bytes_each, held + i * bytes_each,
               bytes_each);
    free(held);
    return result == ncclSuccess ? ncclSuccess : team_check(team);
}
