/* Proves a transport with real data. Each rank swaps a message with its counterparts, the ranks of the same local rank,
 * on the hosts before and after its own. */
#include "bootstrap/control.h"

#define LONGEST_TRIAL (10 * SECOND)
/* Long enough for a provider's protocol for long messages. */
enum { TRIAL_BYTES = 256 * KIB };

struct trial {
    int peer;
    struct link *link;
    size_t moved[2]; /* these two by `sending` */
    uint64_t words[2][TRIAL_BYTES / sizeof(uint64_t)];
};

static bool is_counterpart(const struct team *team, int rank)
{
    const struct member *own = &team->members[team->rank], *other = &team->members[rank];
    return other->local_rank == own->local_rank &&
           (other->host == (own->host + 1) % team->nhosts || own->host == (other->host + 1) % team->nhosts);
}

/* Counts the directions that are not finished. */
static ncclResult_t advance(struct team *team, struct trial *trial, int *unfinished)
{
    TRY(links_trial(team->control, trial->peer, &trial->link));
    struct link *link = trial->link;
    for (int sending = 0; sending < 2; sending++) {
        size_t *done = &trial->moved[sending];
        for (size_t moved = 1; link && moved && *done < TRIAL_BYTES; *done += moved)
            TRY(link_move(link, sending, &(struct iovec){(char *)trial->words[sending] + *done, TRIAL_BYTES - *done}, 1,
                          &moved));
        *unfinished += *done < TRIAL_BYTES;
    }
    for (size_t i = 0; !*unfinished && i < COUNT_OF(trial->words[0]); i++)
        if (trial->words[false][i] != hash_mix(i, trial->peer))
            return fail(ncclRemoteError, "the data came altered");
    return ncclSuccess;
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
                result = fail(ncclRemoteError, "the data did not pass within %g s", (double)limit / SECOND);
            waiting |= unfinished > 0;
            if (result == ncclSuccess)
                continue;
            char why[ERROR_TEXT_BYTES], who[RANK_TEXT_BYTES];
            snprintf(why, sizeof why, "%s", error_text());
            return fail(result, "its trial with %s failed: %s", team_describe(team, trial->peer, who), why);
        }
    }
    return ncclSuccess;
}

ncclResult_t trial_run(struct team *team)
{
    struct trial *trials = TRY_ALLOC(calloc(2, sizeof *trials), "a trial's messages");
    int count = 0;
    for (int rank = 0; rank < team->nranks; rank++) {
        if (!is_counterpart(team, rank))
            continue;
        struct trial *trial = &trials[count++];
        trial->peer = rank;
        for (size_t i = 0; i < COUNT_OF(trial->words[0]); i++)
            trial->words[true][i] = hash_mix(i, team->rank);
    }
    ncclResult_t result = run(team, trials, count);
    for (int i = 0; result != ncclSuccess && i < 2 * count; i++)
        link_withdraw(trials[i / 2].link, i % 2);
    free(trials);
    return result;
}
