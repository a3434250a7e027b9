#include "net/teams.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct runner {
    pthread_t thread;
    struct teams *teams;
    int index;
    ncclResult_t (*step)(struct teams *teams, struct team *team);
};

void teams_create(struct teams *teams, int count, int hosts)
{
    setenv("NCCL_SOCKET_IFNAME", "lo", 1);
    *teams = (struct teams){count};
    assert_int_equal(team_make_id(&teams->id), ncclSuccess);
    for (int rank = 0; rank < count; rank++) {
        assert_int_equal(team_create(&teams->at[rank]), ncclSuccess);
        teams->at[rank]->rank = rank;
        teams->at[rank]->nranks = count;
        if (hosts)
            sprintf(teams->at[rank]->settings.host_id, "host %d", rank % hosts);
    }
}

static void *run(void *argument)
{
    struct runner *runner = argument;
    runner->teams->results[runner->index] = runner->step(runner->teams, runner->teams->at[runner->index]);
    return NULL;
}

void teams_run(struct teams *teams, ncclResult_t (*step)(struct teams *teams, struct team *team))
{
    struct runner runners[MOST_TEAMS];
    int count = 0;
    for (int i = 0; i < teams->count; i++) {
        if (!teams->at[i])
            continue;
        struct runner *runner = &runners[count++];
        *runner = (struct runner){.teams = teams, .index = i, .step = step};
        assert_int_equal(pthread_create(&runner->thread, NULL, run, runner), 0);
    }
    while (count)
        pthread_join(runners[--count].thread, NULL);
}

ncclResult_t teams_join_step(struct teams *teams, struct team *team)
{
    return team_join(team, &teams->id);
}

void teams_expect(const struct teams *teams, ncclResult_t result, const char *text)
{
    for (int i = 0; i < teams->count; i++) {
        if (teams->at[i] && teams->results[i] != result)
            fail_msg("rank %d got %d, not %d: %s", i, teams->results[i], result, team_failure_text(teams->at[i]));
        if (teams->at[i] && text)
            assert_mentions(team_failure_text(teams->at[i]), text);
    }
}

void teams_start(struct teams *teams, int count, int hosts)
{
    teams_create(teams, count, hosts);
    teams_run(teams, teams_join_step);
    teams_expect(teams, ncclSuccess, NULL);
}

void teams_drop(struct teams *teams, int rank)
{
    team_destroy(teams->at[rank]);
    teams->at[rank] = NULL;
}

void teams_destroy(struct teams *teams)
{
    for (int rank = 0; rank < teams->count; rank++)
        teams_drop(teams, rank);
}
