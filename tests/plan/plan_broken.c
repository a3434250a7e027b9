/* The checker must reject each way of breaking a plan, and for the right reason. */
#include "checker.h"
#include <setjmp.h>
#include <stdarg.h>
#undef fail
#include <cmocka.h>

enum { NRANKS = 6 };

static void drop_send(int rank, int k, struct round *round)
{
    round->nsends -= rank == 2 && k == 1;
}

static void wrong_peer(int rank, int k, struct round *round)
{
    if (rank == 0 && k == 0)
        round->sends[0].peer = 3;
}

/* Everybody sends first and receives a round later, which only buffers can hide. */
static void send_before_receiving(int rank, int k, struct round *round)
{
    (void)rank;
    round->nrecvs *= k != 0;
}

static void short_receive(int rank, int k, struct round *round)
{
    round->recvs[0].span.count -= rank == 1 && k == 0;
}

static void skip_busy_round(int rank, int k, struct round *round)
{
    round->skip += rank == 3 && k == 0;
}

static void shift_chunk(int rank, int k, struct round *round)
{
    if (rank == 1 && k == 2)
        round->recvs[0].span.first = (round->recvs[0].span.first + NRANKS - 1) % NRANKS;
}

static void drop_reduction(int rank, int k, struct round *round)
{
    round->reduce.nsources *= rank != 4 || k != 1;
}

static void forget_partial_sum(int rank, int k, struct round *round)
{
    if (rank == 0 && k == 1)
        round->reduce.own.buffer = BUFFER_INPUT;
}

static void divide_early(int rank, int k, struct round *round)
{
    round->reduce.completes |= rank == 0 && k == 0;
}

static void never_divide(int rank, int k, struct round *round)
{
    (void)rank, (void)k;
    round->reduce.completes = false;
}

static void own_source_first(int rank, int k, struct round *round)
{
    (void)rank, (void)k;
    round->reduce.own_at = 0;
}

static void receive_without_inbox(int rank, int k, struct round *round)
{
    (void)rank, (void)k;
    for (int i = 0; i < round->nrecvs; i++)
        round->recvs[i].span.buffer = BUFFER_OUTPUT;
    round->ncopies *= round->ncopies == 1;
}

static void share_slot(int rank, int k, struct round *round)
{
    (void)k;
    round->recvs[1].span.slot = rank == 5 ? round->recvs[0].span.slot : round->recvs[1].span.slot;
}

static void overrun_inbox(int rank, int k, struct round *round)
{
    (void)k;
    round->recvs[0].span.slot += rank == 0 ? 2 : 0;
}

static void reduce_into_input(int rank, int k, struct round *round)
{
    if (rank == 0 && k == 0)
        round->reduce.out.buffer = BUFFER_INPUT;
}

static void use_absent_output(int rank, int k, struct round *round)
{
    if (rank == 2 && k == 0)
        round->reduce.out.buffer = BUFFER_OUTPUT;
}

static const struct {
    enum call_kind kind;
    enum algorithm algorithm;
    enum placing placing;
    void (*tamper)(int rank, int k, struct round *round);
    enum verdict verdict;
} cases[] = {
    {CALL_ALL_GATHER, ALGORITHM_RING, OUT_OF_PLACE, drop_send, PLAN_UNMATCHED},
    {CALL_ALL_GATHER, ALGORITHM_RING, OUT_OF_PLACE, wrong_peer, PLAN_UNMATCHED},
    {CALL_ALL_GATHER, ALGORITHM_RING, OUT_OF_PLACE, send_before_receiving, PLAN_UNMATCHED},
    {CALL_REDUCE_SCATTER, ALGORITHM_CIRCULANT, OUT_OF_PLACE, short_receive, PLAN_UNMATCHED},
    {CALL_BROADCAST, ALGORITHM_RING, OUT_OF_PLACE, skip_busy_round, PLAN_UNMATCHED},
    {CALL_ALL_GATHER, ALGORITHM_RING, OUT_OF_PLACE, shift_chunk, PLAN_WRONG_CHUNK},
    {CALL_ALL_REDUCE, ALGORITHM_CIRCULANT, IN_PLACE, drop_reduction, PLAN_WRONG_RESULT},
    {CALL_REDUCE_SCATTER, ALGORITHM_CIRCULANT, OUT_OF_PLACE, forget_partial_sum, PLAN_WRONG_RESULT},
    {CALL_ALL_REDUCE, ALGORITHM_RING, OUT_OF_PLACE, divide_early, PLAN_WRONG_RESULT},
    {CALL_ALL_REDUCE, ALGORITHM_RING, OUT_OF_PLACE, never_divide, PLAN_WRONG_RESULT},
    {CALL_ALL_REDUCE, ALGORITHM_EXCHANGE, OUT_OF_PLACE, own_source_first, PLAN_BITS_DIFFER},
    {CALL_REDUCE_SCATTER, ALGORITHM_DIRECT, OUT_OF_PLACE, own_source_first, PLAN_BITS_DIFFER},
    {CALL_ALL_TO_ALL, ALGORITHM_PAIRWISE, OUT_OF_PLACE, receive_without_inbox, PLAN_IS_SOUND},
    {CALL_ALL_TO_ALL, ALGORITHM_PAIRWISE, IN_PLACE, receive_without_inbox, PLAN_HAZARD},
    {CALL_REDUCE_SCATTER, ALGORITHM_DIRECT, OUT_OF_PLACE, share_slot, PLAN_HAZARD},
    {CALL_REDUCE_SCATTER, ALGORITHM_RING, OUT_OF_PLACE, overrun_inbox, PLAN_OUT_OF_BOUNDS},
    {CALL_REDUCE_SCATTER, ALGORITHM_CIRCULANT, OUT_OF_PLACE, reduce_into_input, PLAN_OUT_OF_BOUNDS},
    {CALL_REDUCE, ALGORITHM_KNOMIAL, OUT_OF_PLACE, use_absent_output, PLAN_OUT_OF_BOUNDS},
};

static struct layout layout;
static struct algorithm_table table;

static const struct plan *first_plan(enum call_kind kind, enum algorithm algorithm)
{
    algorithm_table_fill(&table, kind, &layout);
    const struct plan *plan = table.plans;
    while (plan->algorithm != algorithm)
        assert_true(++plan < table.plans + table.count);
    return plan;
}

static void each_fault_gets_its_verdict(void **state)
{
    (void)state;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct check check = {first_plan(cases[i].kind, cases[i].algorithm), .placing = cases[i].placing};
        assert_int_equal(check_plan(&check), PLAN_IS_SOUND);
        check.tamper = cases[i].tamper;
        enum verdict verdict = check_plan(&check);
        if (verdict != cases[i].verdict)
            fail_msg("case %zu: verdict %d instead of %d", i, verdict, cases[i].verdict);
    }
}

/* Running an all-reduce twice over delivers every contribution more than once. */
static void repeated_contributions_are_rejected(void **state)
{
    (void)state;
    struct plan twice = *first_plan(CALL_ALL_REDUCE, ALGORITHM_EXCHANGE);
    struct stage again = twice.stages[0];
    twice.stages[0].scope.completes = twice.in_rank_order = false;
    again.scope.input = BUFFER_OUTPUT;
    plan_add_stage(&twice, again);
    assert_int_equal(check_plan(&(struct check){&twice}), PLAN_WRONG_RESULT);
}

static int silent_round;

static void drop_round(int rank, int k, struct round *round)
{
    (void)rank;
    if (k == silent_round)
        *round = (struct round){.skip = round->skip};
}

/* All transfers still match, so this is for the symbols to find. */
static void no_plan_has_a_round_to_spare(void **state)
{
    (void)state;
    for (enum call_kind kind = 0; kind <= CALL_BARRIER; kind++) {
        algorithm_table_fill(&table, kind, &layout);
        for (const struct plan *plan = table.plans; plan < table.plans + table.count; plan++)
            for (silent_round = 0; silent_round < plan->nrounds; silent_round++)
                assert_int_not_equal(check_plan(&(struct check){plan, .tamper = drop_round}), PLAN_IS_SOUND);
    }
}

int main(void)
{
    if (layout_create(&layout, NRANKS, (int[]){0, 1, 0, 2, 1, 0}) != ncclSuccess)
        return 1;
    const struct CMUnitTest tests[] = {cmocka_unit_test(each_fault_gets_its_verdict),
                                       cmocka_unit_test(repeated_contributions_are_rejected),
                                       cmocka_unit_test(no_plan_has_a_round_to_spare)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
