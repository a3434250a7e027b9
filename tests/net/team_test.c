/* Membership, through team.h. */
#include "mem/shared.h"
#include "net/census.h"
#include "net/teams.h"
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <unistd.h>

static struct teams all;

static ncclResult_t gather_blocks(struct teams *teams, struct team *team)
{
    const size_t sizes[] = {0, 1, 13, teams->count < 10 ? 300000 : 100};
    for (size_t s = 0; s < COUNT_OF(sizes); s++) {
        char *mine = malloc(sizes[s] + 1), *blocks = malloc(team->nranks * sizes[s] + 1);
        for (size_t i = 0; i < sizes[s]; i++)
            mine[i] = (char)hash_mix(team->rank, i << 8);
        ncclResult_t result = bootstrap_allgather(team, mine, blocks, sizes[s]);
        for (size_t i = 0; i < team->nranks * sizes[s] && result == ncclSuccess; i++)
            if (blocks[i] != (char)hash_mix(i / sizes[s], i % sizes[s] << 8))
                result = ncclInternalError;
        free(mine);
        free(blocks);
        TRY(result);
    }
    return ncclSuccess;
}

static void any_number_of_ranks_join_and_allgather(void **state)
{
    (void)state;
    static const int counts[] = {1, 2, 3, 7, 8, 9, 10, 37};
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        teams_start(&all, counts[i], i % 3);
        teams_run(&all, gather_blocks);
        teams_expect(&all, ncclSuccess, NULL);
        teams_destroy(&all);
    }
}

static void many_threads_need_few_descriptors(void **state)
{
    (void)state;
    int before = count_descriptors("");
    teams_start(&all, MOST_TEAMS, 0);
    assert_soon(count_descriptors("") - before <= 2 * MOST_TEAMS + 8);
    assert_true(all.at[0]->oversubscribed || sysconf(_SC_NPROCESSORS_ONLN) >= MOST_TEAMS);
    teams_destroy(&all);
}

static ncclResult_t count_in_shared_memory(struct teams *teams, struct team *team)
{
    (void)teams;
    _Atomic int *count;
    TRY(shared_memory_map(team, "test", GIB, (void **)&count, NULL));
    ++*count;
    TRY(bootstrap_allgather(team, NULL, NULL, 0));
    bool right = *count == team->nlocal;
    munmap(count, GIB);
    return right ? ncclSuccess : ncclInternalError;
}

static void hosts_are_numbered_and_share_memory(void **state)
{
    (void)state;
    teams_start(&all, 8, 3);
    for (int rank = 0; rank < 8; rank++) {
        const struct team *team = all.at[rank];
        assert_int_equal(team->nhosts, 3);
        assert_int_equal(team->nlocal, rank % 3 == 2 ? 2 : 3);
        assert_int_equal(team->local_rank, rank / 3);
        assert_int_equal(team->local_ranks[1], rank % 3 + 3);
        assert_int_equal(all.at[5]->members[rank].host, rank % 3);
        assert_int_equal(team->job, all.at[0]->job);
    }
    teams_run(&all, count_in_shared_memory);
    teams_expect(&all, ncclSuccess, NULL);
    teams_destroy(&all);
}

static ncclResult_t pass_descriptor(struct teams *teams, struct team *team)
{
    (void)teams;
    int fd;
    eventfd_t value = 0;
    if (team->rank == 0) {
        usleep(20000);
        fd = eventfd(42, 0);
        TRY(team_offer_fd(team, 7, fd));
    } else {
        TRY(team_fetch_fd(team, 0, 7, &fd));
        eventfd_read(fd, &value);
    }
    close(fd);
    return team->rank == 0 || value == 42 ? ncclSuccess : ncclInternalError;
}

static void a_fetch_waits_for_its_offer(void **state)
{
    (void)state;
    teams_start(&all, 2, 0);
    teams_run(&all, pass_descriptor);
    teams_expect(&all, ncclSuccess, NULL);
    teams_drop(&all, 0);
    assert_int_equal(team_fetch_fd(all.at[1], 0, 7, &(int){0}), ncclRemoteError);
    assert_mentions(error_text(), "has left");
    teams_destroy(&all);
}

/* By receiver and sender: the notes heard in order, and then 100 for the news that the sender has left. */
static _Atomic int heard[32][32];

static void on_note(struct team *team, int from, const void *note, size_t size)
{
    if (size == 0 || *(const int *)note == heard[team->rank][from])
        heard[team->rank][from] += size ? 1 : 100;
}

/* Ranks 0 and 11 of 32 are not neighbours in the graph. */
static void ranks_that_leave_cut_nobody_off(void **state)
{
    (void)state;
    teams_start(&all, 32, 0);
    team_on_note(all.at[0], on_note);
    for (int rank = 1; rank < 32; rank++) {
        team_send_note(all.at[rank], EVERYONE, &(int){0}, sizeof(int));
        team_send_note(all.at[rank], 0, &(int){1}, sizeof(int));
        if (rank == 11)
            continue;
        teams_drop(&all, rank);
        assert_soon(heard[0][rank] == 102);
    }
    team_send_note(all.at[11], 0, &(int){2}, sizeof(int));
    assert_soon(heard[0][11] == 3);
    team_on_note(all.at[11], on_note);
    assert_soon(heard[11][31] == 101);
    assert_int_equal(team_check(all.at[0]), ncclSuccess);
    team_abandon(all.at[11], "aborted here", "aborted there");
    assert_soon(team_check(all.at[0]) == ncclRemoteError);
    assert_string_equal(error_text(), "aborted there");
    team_send_note(all.at[11], 0, &(int){3}, sizeof(int));
    assert_soon(heard[0][11] == 4);
    teams_destroy(&all);
}

static _Atomic int replies;

static void reply_or_count(struct team *team, int from, const void *note, size_t size)
{
    if (size && team->rank == 7)
        replies += *(const int *)note == from;
    else if (size)
        team_send_note(team, from, &team->rank, sizeof team->rank);
}

static void every_reply_comes_once(void **state)
{
    (void)state;
    teams_start(&all, 50, 0);
    for (int rank = 0; rank < 50; rank++)
        team_on_note(all.at[rank], reply_or_count);
    team_send_note(all.at[7], EVERYONE, "?", 1);
    assert_soon(replies >= 49);
    teams_destroy(&all);
    assert_int_equal(replies, 49);
}

static void count_call(void *calls)
{
    ++*(_Atomic int *)calls;
}

static void a_failure_reaches_every_rank(void **state)
{
    (void)state;
    static const ncclResult_t own[] = {ncclInvalidUsage, ncclSystemError}, seen[] = {ncclInvalidUsage, ncclRemoteError};
    for (int i = 0; i < 2; i++) {
        _Atomic int calls = 0;
        teams_start(&all, 12, 5);
        team_observe(all.at[9], &(struct team_observer){.failed = count_call, .context = &calls});
        assert_int_equal(team_fail(all.at[4], own[i], "first"), own[i]);
        assert_int_equal(team_fail(all.at[4], ncclInternalError, "second"), own[i]);
        teams_drop(&all, 4);
        for (int rank = 0; rank < 12; rank += 3) {
            assert_int_equal(poll(&(struct pollfd){all.at[rank]->doorbell.fd, POLLIN}, 1, 20000), 1);
            assert_int_equal(team_check(all.at[rank]), seen[i]);
            assert_mentions(error_text(), i ? "rank 4 (" : "first");
        }
        team_observe(all.at[9], NULL);
        assert_int_equal(calls, 1);
        teams_destroy(&all);
    }
}

struct ticks {
    _Atomic int under_way, overlaps, done, released;
};

static void tick_slowly(void *context)
{
    struct ticks *ticks = context;
    ticks->overlaps += ticks->under_way++ > 0;
    usleep(20000);
    ticks->under_way--;
    ticks->done++;
}

static ncclResult_t tick_first_rank(struct teams *teams, struct team *team)
{
    (void)team;
    team_tick(teams->at[0]);
    return ncclSuccess;
}

static void ticks_run_one_at_a_time(void **state)
{
    (void)state;
    struct ticks ticks = {0};
    teams_start(&all, 4, 0);
    team_observe(all.at[0], &(struct team_observer){.tick = tick_slowly, .context = &ticks});
    teams_run(&all, tick_first_rank);
    teams_destroy(&all);
    assert_int_equal(ticks.done, 4);
    assert_int_equal(ticks.overlaps, 0);
}

static void tick_until_released(void *context)
{
    struct ticks *ticks = context;
    ticks->overlaps += ticks->under_way++ > 0;
    while (!ticks->released && !ticks->overlaps)
        usleep(1000);
    ticks->under_way--;
    ticks->done++;
}

static void *tick_once(void *team)
{
    team_tick(team);
    return NULL;
}

static void the_watchdog_passes_over_a_tick_under_way(void **state)
{
    (void)state;
    struct ticks ticks = {0};
    pthread_t other;
    teams_start(&all, 1, 0);
    team_observe(all.at[0], &(struct team_observer){.tick = tick_until_released, .context = &ticks});
    assert_int_equal(pthread_create(&other, NULL, tick_once, all.at[0]), 0);
    assert_soon(ticks.under_way);
    team_tick_unless_ticking(all.at[0]);
    ticks.released = true;
    pthread_join(other, NULL);
    assert_int_equal(ticks.done, 1);
    team_tick_unless_ticking(all.at[0]);
    assert_int_equal(ticks.done, 2);
    teams_destroy(&all);
}

static ncclResult_t join_with_leader_late(struct teams *teams, struct team *team)
{
    usleep(team->rank == 0 ? 30000 : 0);
    return teams_join_step(teams, team);
}

static void a_derived_id_works_after_a_failure(void **state)
{
    (void)state;
    static struct teams children;
    teams_start(&all, 4, 2);
    team_fail(all.at[0], ncclRemoteError, "lost");
    teams_create(&children, 3, 0);
    team_discard_id(&children.id);
    ncclUniqueId other;
    team_derive_id(all.at[1], 2, 99, &children.id);
    team_derive_id(all.at[3], 2, 99, &other);
    assert_memory_equal(&children.id, &other, sizeof other);
    team_derive_id(all.at[3], 2, 98, &other);
    assert_memory_not_equal(&children.id, &other, sizeof other);
    teams_run(&children, join_with_leader_late);
    teams_expect(&children, ncclSuccess, NULL);
    assert_int_not_equal(children.at[0]->job, all.at[0]->job);
    teams_destroy(&children);
    teams_destroy(&all);
}

static ncclResult_t do_nothing(struct teams *teams, struct team *team)
{
    (void)teams, (void)team;
    return ncclSuccess;
}

static void nothing_is_left_behind(void **state)
{
    (void)state;
    /* A sanitizer may start a thread of its own along with the first. */
    teams_run(&(struct teams){1, {&(struct team){0}}}, do_nothing);
    int descriptors = count_descriptors(""), threads = count_threads();
    for (int round = 0; round < 20; round++) {
        teams_start(&all, 1 + round % 4, round % 3);
        teams_destroy(&all);
    }
    assert_soon(count_descriptors("") == descriptors && count_threads() <= threads);
}

static void expect_refusal(ncclResult_t result, const char *text)
{
    teams_run(&all, teams_join_step);
    teams_expect(&all, result, text);
    teams_destroy(&all);
}

static void ranks_that_do_not_fit_are_named(void **state)
{
    (void)state;
    teams_create(&all, 12, 0);
    all.at[7]->rank = 3;
    expect_refusal(ncclInvalidUsage, "both claim to be rank 3");
    teams_create(&all, 3, 0);
    all.at[1]->nranks = 4;
    expect_refusal(ncclInvalidUsage, "disagree on nranks");
    teams_create(&all, 20, 0);
    all.at[13]->settings.shm_disable = true;
    expect_refusal(ncclInvalidUsage, "NCCL_SHM_DISABLE=1");
    teams_create(&all, 2, 2);
    for (int rank = 0; rank < 2; rank++)
        sprintf(all.at[rank]->settings.net, "IB");
    all.at[0]->settings.ib_disable = true;
    expect_refusal(ncclInvalidUsage, "NCCL_NET=IB, but rank 0");
}

static void ids_that_cannot_serve_are_refused(void **state)
{
    (void)state;
    teams_create(&all, 2, 0);
    team_discard_id(&all.id);
    expect_refusal(ncclRemoteError, "nobody is waiting for this unique id");
    for (int count = 1; count <= 2; count++) {
        teams_create(&all, count, 0);
        team_discard_id(&all.id);
        memset(&all.id, 0xa5, sizeof all.id);
        expect_refusal(count == 1 ? ncclSuccess : ncclInvalidArgument, count == 1 ? NULL : "did not come from");
    }
}

static void absent_ranks_are_listed(void **state)
{
    (void)state;
    teams_create(&all, 16, 0);
    for (int rank = 0; rank < 16; rank++) {
        all.at[rank]->settings.timeout = SECOND;
        if (rank == 2 || (rank >= 9 && rank <= 12))
            teams_drop(&all, rank);
    }
    expect_refusal(ncclTimeout, "ranks 2, 9-12 have not reached ncclCommInitRank");
}

static ncclResult_t join_or_abort(struct teams *teams, struct team *team)
{
    if (team->rank != teams->count - 1)
        return teams_join_step(teams, team);
    usleep(50000);
    team_abandon(teams->at[1], "gave up", "gave up");
    return team_fail(team, ncclRemoteError, "gave up");
}

static void an_abort_ends_every_join(void **state)
{
    (void)state;
    teams_create(&all, 20, 0);
    teams_run(&all, join_or_abort);
    teams_expect(&all, ncclRemoteError, "gave up");
    teams_destroy(&all);
}

static void a_set_up_call_names_who_is_not_there(void **state)
{
    (void)state;
    teams_start(&all, 9, 0);
    struct team *late = all.at[5];
    all.at[5] = NULL;
    all.at[2]->settings.timeout = 500 * MILLISECOND;
    teams_run(&all, gather_blocks);
    teams_expect(&all, ncclTimeout, "has not reached a set-up call");
    assert_int_equal(strncmp(team_failure_text(all.at[0]), "rank 5 (", 8), 0);
    team_destroy(late);
    teams_destroy(&all);

    teams_start(&all, 9, 0);
    teams_drop(&all, 5);
    teams_run(&all, gather_blocks);
    teams_expect(&all, ncclRemoteError, "rank 5 (");
    teams_destroy(&all);
}

int main(void)
{
    alarm(150);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nothing_is_left_behind),
        cmocka_unit_test(any_number_of_ranks_join_and_allgather),
        cmocka_unit_test(many_threads_need_few_descriptors),
        cmocka_unit_test(hosts_are_numbered_and_share_memory),
        cmocka_unit_test(a_fetch_waits_for_its_offer),
        cmocka_unit_test(ranks_that_leave_cut_nobody_off),
        cmocka_unit_test(every_reply_comes_once),
        cmocka_unit_test(a_failure_reaches_every_rank),
        cmocka_unit_test(ticks_run_one_at_a_time),
        cmocka_unit_test(the_watchdog_passes_over_a_tick_under_way),
        cmocka_unit_test(a_derived_id_works_after_a_failure),
        cmocka_unit_test(ranks_that_do_not_fit_are_named),
        cmocka_unit_test(ids_that_cannot_serve_are_refused),
        cmocka_unit_test(absent_ranks_are_listed),
        cmocka_unit_test(an_abort_ends_every_join),
        cmocka_unit_test(a_set_up_call_names_who_is_not_there),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
