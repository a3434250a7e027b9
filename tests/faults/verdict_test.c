/* Verdicts on made-up recorders: teams too large to run here, and snapshots that a peer has garbled. */
#include "diag/verdict.h"
#include "harness/random.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#include <cmocka.h>

struct world {
    struct team team; /* rank 0's */
    struct survey survey;
};

static struct recorder *recorder_of(struct world *world, int rank)
{
    return recorder_at(world->team.recorders, world->team.nranks, rank);
}

static void world_open(struct world *world, int nranks)
{
    size_t bytes = nranks * recorder_bytes(nranks);
    *world = (struct world){.team = {.nranks = nranks, .nhosts = 1, .name = "w"}};
    world->team.members = calloc(nranks, sizeof(struct member));
    world->team.recorder = world->team.recorders = memset(aligned_alloc(CACHE_LINE, bytes), 0, bytes);
    world->survey = (struct survey){&world->team, calloc(nranks, sizeof(struct snapshot *))};
    for (int rank = 0; rank < nranks; rank++) {
        memset(world->team.members[rank].hostname, 'h', sizeof world->team.members->hostname - 1);
        recorder_open(&(struct team){.rank = rank, .nranks = nranks, .recorder = recorder_of(world, rank)});
    }
}

static void world_close(struct world *world)
{
    for (int rank = 0; rank < world->team.nranks; rank++)
        free(world->survey.of[rank]);
    free(world->survey.of);
    free(world->team.members);
    free(world->team.recorders);
}

static void issue(struct world *world, int rank, enum call_kind kind, int peer, size_t count)
{
    struct team team = {.recorder = recorder_of(world, rank)};
    recorder_add(&team, &(struct call){.kind = kind, .type = ELEMENT_FLOAT32, .peer = peer, .count = count});
    recorder_end_group(team.recorder);
}

/* Every rank has been as it is for a minute. */
static void look(struct world *world)
{
    for (int rank = 0; rank < world->team.nranks; rank++) {
        struct recorder *recorder = recorder_of(world, rank);
        recorder_wait(recorder, recorder->completed < recorder->issued ? WAITING_FOR_SOMEONE : WAITING_FOR_NOBODY);
        recorder->heartbeat = UINT64_MAX;
        recorder->stalled_at = recorder_position(recorder);
        recorder->stalled_ns = 60 * SECOND;
        free(world->survey.of[rank]);
        world->survey.of[rank] = snapshot_take(recorder, world->team.nranks, 8, 64, STALL_TIME);
    }
}

static void many_late_ranks_are_counted(void **state __attribute__((unused)))
{
    struct world world;
    char text[ERROR_TEXT_BYTES];
    world_open(&world, 1000);
    for (int rank = 0; rank < 900; rank++)
        issue(&world, rank, CALL_ALL_REDUCE, 0, 8);
    look(&world);
    assert_false(verdict_mismatch(&world.survey, text) || verdict_deadlock(&world.survey, text));
    assert_true(verdict_late(&world.survey, text));
    assert_true(strstr(text, "rank 900 (") && strstr(text, "and 94 more") && !strstr(text, "rank 899 ("));
    world_close(&world);
}

/* Both have really got past their sends, and wait for rank 2. */
static void an_old_count_proves_nothing(void **state __attribute__((unused)))
{
    struct world world;
    char text[ERROR_TEXT_BYTES];
    world_open(&world, 3);
    for (int rank = 0; rank < 2; rank++) {
        issue(&world, rank, CALL_SEND, !rank, 8);
        issue(&world, rank, CALL_RECV, !rank, 8);
        issue(&world, rank, CALL_ALL_REDUCE, 0, 8);
    }
    look(&world);
    assert_true(verdict_deadlock(&world.survey, text));
    recorder_of(&world, 0)->completed_as_of = recorder_of(&world, 1)->completed_as_of = 1;
    look(&world);
    assert_false(verdict_deadlock(&world.survey, text));
    assert_true(verdict_late(&world.survey, text));
    assert_true(strstr(text, "rank 2 (") && !strstr(text, "rank 1 ("));
    recorder_of(&world, 1)->state = RANK_LEFT;
    look(&world);
    assert_false(verdict_rank_left(&world.survey, text));
    world_close(&world);
}

static void a_long_chain_is_no_deadlock_until_it_closes(void **state __attribute__((unused)))
{
    struct world world;
    char text[ERROR_TEXT_BYTES];
    world_open(&world, 1000);
    for (int rank = 0; rank < 999; rank++)
        issue(&world, rank, CALL_RECV, rank + 1, 8);
    look(&world);
    assert_false(verdict_deadlock(&world.survey, text));
    assert_true(verdict_late(&world.survey, text));
    assert_true(strstr(text, "rank 999 (") && !strstr(text, "rank 1 ("));

    issue(&world, 999, CALL_RECV, 500, 8);
    look(&world);
    assert_true(verdict_deadlock(&world.survey, text));
    assert_non_null(strstr(text, "ncclGroupEnd."));
    world.survey.of[700]->stalled_ns = 0;
    assert_false(verdict_deadlock(&world.survey, text));
    world_close(&world);
}

/* Two other ranks may differ while this one is behind both. */
static void the_first_difference_is_found(void **state __attribute__((unused)))
{
    struct world world;
    char text[ERROR_TEXT_BYTES];
    world_open(&world, 100);
    for (int rank = 1; rank < 100; rank++)
        for (int call = 1; call <= 5; call++)
            issue(&world, rank, CALL_BROADCAST, 0, (rank == 77 && call == 3) || (rank == 5 && call == 4) ? 9 : 8);
    look(&world);
    assert_true(verdict_mismatch(&world.survey, text));
    assert_true(strstr(text, "operation 3 of") && strstr(text, "rank 77 (") && strstr(text, "like 97 others"));
    world_close(&world);
}

static void a_difference_off_record_is_not_pinned_on_a_later_call(void **state __attribute__((unused)))
{
    struct world world;
    char text[ERROR_TEXT_BYTES];
    world_open(&world, 2);
    for (int rank = 0; rank < 2; rank++)
        for (int call = 1; call <= 3 * RECORDER_ENTRIES; call++)
            issue(&world, rank, CALL_BROADCAST, 0, rank == 1 && call == 3 ? 9 : 8);
    look(&world);
    assert_true(verdict_mismatch(&world.survey, text));
    assert_non_null(strstr(text, "some operation before"));
    world_close(&world);
}

/* Whatever passes the check must be safe to judge; the sanitizer builds see to the rest. */
static void garbled_snapshots_are_refused_or_harmless(void **state __attribute__((unused)))
{
    enum { RANKS = 4, ROUNDS = 4000 };
    struct world world;
    uint64_t random = 1;
    world_open(&world, RANKS);
    for (int i = 0; i < 10 * RANKS; i++)
        issue(&world, i % RANKS, random_below(&random, CALL_KINDS), (int)random_below(&random, RANKS), 8);
    int refused = 0;
    for (int round = 0; round < ROUNDS; round++) {
        look(&world);
        struct snapshot **victim = &world.survey.of[1 + round % (RANKS - 1)], *garbled = *victim;
        size_t size = snapshot_bytes(garbled);
        for (int i = 0; i < 3; i++)
            ((uint8_t *)garbled)[random_below(&random, i == 0 ? sizeof *garbled : size)] =
                (uint8_t)random_bits(&random);
        *victim = snapshot_copy(garbled, random_one_in(&random, 16) ? random_below(&random, size) : size, RANKS);
        free(garbled);
        refused += !*victim;
        bool (*const verdicts[])(const struct survey *, char *) = {verdict_mismatch, verdict_rank_left,
                                                                   verdict_deadlock, verdict_late};
        for (size_t i = 0; i < COUNT_OF(verdicts); i++)
            verdicts[i](&world.survey, (char[ERROR_TEXT_BYTES]){0});
    }
    assert_in_range(refused, ROUNDS / 4, ROUNDS - ROUNDS / 20);
    world_close(&world);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(many_late_ranks_are_counted),
        cmocka_unit_test(an_old_count_proves_nothing),
        cmocka_unit_test(a_long_chain_is_no_deadlock_until_it_closes),
        cmocka_unit_test(the_first_difference_is_found),
        cmocka_unit_test(a_difference_off_record_is_not_pinned_on_a_later_call),
        cmocka_unit_test(garbled_snapshots_are_refused_or_harmless),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
