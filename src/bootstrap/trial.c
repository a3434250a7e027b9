/* Proves a transport with real data. Each rank swaps a message with its counterparts, the ranks of the same local rank,
 * on the hosts before and after its own. */
#include "bootstrap/control.h"

#define LONGEST_TRIAL (10 * SECOND)

struct trial {
    int peer;
    struct link *link;
    const struct trial_memory *in_place; /* NULL if the words themselves move */
    size_t moved[2];                     /* these three by `sending` */
    char *places[2];
    uint64_t words[2][TRIAL_BYTES / sizeof(uint64_t)];
};

static bool is_counterpart(const struct team *team, int rank)
{
    const struct member *own = &team->members[team->rank], *other = &team->members[rank];
    return other->local_rank == own->local_rank &&
           (other->host == (own->host + 1) % team->nhosts || own->host == (other->host + 1) % team->nhosts);
}

static ncclResult_t move(struct trial *trial, bool sending, size_t *moved)
{
    struct link *link = trial->link;
    struct iovec rest = {trial->places[sending] + trial->moved[sending], TRIAL_BYTES - trial->moved[sending]};
    if (!trial->in_place)
        return link_move(link, sending, &rest, 1, moved);
    if (!link->methods->move_in_place)
        return fail(ncclSystemError, "the link has to copy its messages");
    rest.iov_len = MIN(rest.iov_len, LONGEST_IN_PLACE);
    return link->methods->move_in_place(link, sending, trial->in_place->memory[sending], &rest, 1, moved);
}

/* Counts the directions that are not finished. */
static ncclResult_t advance(struct team *team, struct trial *trial, int *unfinished)
{
    TRY(links_trial(team->control, trial->peer, &trial->link));
    for (int sending = 0; sending < 2; sending++) {
        size_t *done = &trial->moved[sending];
        for (size_t moved = 1; trial->link && moved && *done < TRIAL_BYTES; *done += moved)
            TRY(move(trial, sending, &moved));
        *unfinished += *done < TRIAL_BYTES;
    }
    return ncclSuccess;
}

static ncclResult_t verify(struct trial *trial)
{
    const struct trial_memory *in_place = trial->in_place;
    if (in_place)
        TRY(in_place->copy(in_place->context, trial->words[false], trial->places[false], TRIAL_BYTES));
    for (size_t i = 0; i < COUNT_OF(trial->words[0]); i++)
        if (trial->words[false][i] != hash_mix(i, trial->peer))
            return fail(ncclRemoteError, "the data came altered");
    return ncclSuccess;
}

static ncclResult_t name_peer(struct team *team, const struct trial *trial, ncclResult_t result)
{
    if (result == ncclSuccess)
        return result;
    char who[RANK_TEXT_BYTES];
    return fail(result, "its trial with %s failed: %s", team_describe(team, trial->peer, who), error_text());
}

static ncclResult_t run(struct team *team, struct trial *trials, int count)
{
    uint64_t start = now_ns(), limit = MIN(team->settings.link_timeout ?: NEVER, LONGEST_TRIAL);
    for (bool waiting = true; waiting; usleep(MIN((now_ns() - start) / 16, MILLISECOND) / MICROSECOND)) {
        TRY(team_check(team));
        waiting = false;
        for (struct trial *trial = trials; trial < trials + count; trial++) {
            int unfinished = 0;
            ncclResult_t result = advance(team, trial, &unfinished);
            if (result == ncclSuccess && unfinished && now_ns() - start > limit)
                result = fail(ncclTimeout, "the data did not pass within %g s", (double)limit / SECOND);
            waiting |= unfinished > 0;
            TRY(name_peer(team, trial, result));
        }
    }
    /* Only now, or the other counterpart would be left to wait for its timeout. */
    for (struct trial *trial = trials; trial < trials + count; trial++)
        TRY(name_peer(team, trial, verify(trial)));
    return ncclSuccess;
}

/* The receiving side is cleared too, since it may hold the words of an earlier trial. */
static ncclResult_t prepare(const struct team *team, struct trial *trial, size_t offset)
{
    const struct trial_memory *in_place = trial->in_place;
    for (size_t i = 0; i < COUNT_OF(trial->words[0]); i++)
        trial->words[true][i] = hash_mix(i, team->rank);
    for (int sending = 0; sending < 2; sending++) {
        trial->places[sending] = in_place ? in_place->memory[sending]->start + offset : (char *)trial->words[sending];
        if (in_place)
            TRY(in_place->copy(in_place->context, trial->places[sending], trial->words[sending], TRIAL_BYTES));
    }
    return ncclSuccess;
}

ncclResult_t trial_run(struct team *team, const struct trial_memory *in_place)
{
    struct trial *trials = TRY_ALLOC(calloc(2, sizeof *trials), "a trial's messages");
    ncclResult_t result = ncclSuccess;
    int count = 0;
    for (int rank = 0; rank < team->nranks && result == ncclSuccess; rank++) {
        if (!is_counterpart(team, rank))
            continue;
        trials[count].peer = rank;
        trials[count].in_place = in_place;
        result = prepare(team, &trials[count], (size_t)count * TRIAL_BYTES);
        count++;
    }
    result = result ?: run(team, trials, count);
    for (int i = 0; result != ncclSuccess && i < 2 * count; i++)
        link_withdraw(trials[i / 2].link, i % 2);
    free(trials);
    return result;
}
