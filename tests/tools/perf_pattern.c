/* The perf suite's inputs must pass under the least accurate correct reduction, which rounds to the element type after
 * each step as NCCL does, and must fail under a wrong one. */
#include "../reduce/from_double.h"
#include "common/tool.h"
#include "perf/options.h"
#include "perf/pattern.h"
#include "reduce/reduce.h"
#include <setjmp.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

#undef fail
#include <cmocka.h>

enum { COUNT = 1024, MOST_RANKS = 13 };

static const struct reduce_kernels *kernels;

/* Folds the ranks in a ring that starts at `first`, and leaves out `missing`. */
static size_t count_wrong(const struct pattern *ranks, int nranks, enum element type, int op, int first, int missing)
{
    static uint64_t total[COUNT], term[COUNT];
    bool scales = op == OP_MULSUM || (op == OP_AVG && !element_is_integer(type)), started = false;
    for (int i = 0; i < nranks; i++) {
        int rank = (first + i) % nranks;
        if (rank == missing)
            continue;
        uint64_t factor = op == OP_MULSUM ? pattern_factor(type, rank) : element_from_double(type, 1.0 / nranks);
        uint64_t *into = started ? term : total;
        memcpy(into, ranks[rank].input, COUNT * element_bytes(type));
        if (scales)
            kernels->scale(type, into, &factor, into, COUNT);
        if (started)
            kernels->reduce((struct reduction){type, op >= OP_AVG ? OP_SUM : op}, (const void *[]){total, term}, 2,
                            total, NULL, COUNT, false);
        started = true;
    }
    if (op == OP_AVG && !scales)
        kernels->reduce((struct reduction){type, OP_AVG, nranks}, (const void *[]){total}, 1, total, NULL, COUNT,
                        false);
    return pattern_count_wrong(ranks, ranks->result, 0, (const char *)total, COUNT);
}

static void judge(enum element type, int op, int nranks)
{
    struct pattern ranks[MOST_RANKS];
    for (int rank = 0; rank < nranks; rank++)
        pattern_create(&ranks[rank], type, op, rank, nranks);
    for (int rank = 0; rank < nranks; rank++) {
        assert_int_equal(count_wrong(ranks, nranks, type, op, rank, -1), 0);
        if (nranks > 1)
            assert_int_not_equal(count_wrong(ranks, nranks, type, op, 0, rank), 0);
    }
    for (int other = OP_SUM; nranks > 1 && other <= OP_MULSUM; other++)
        if (other != op)
            assert_in_range(count_wrong(ranks, nranks, type, other, 0, -1), COUNT / 16, COUNT);
    for (size_t shift = 1; shift <= MIB; shift *= 2)
        assert_in_range(pattern_count_wrong(ranks, ranks->result, shift, ranks->result, COUNT), COUNT / 8, COUNT);
    assert_int_equal(pattern_count_wrong(ranks, ranks->result, 0, ranks->poison, COUNT), COUNT);
    for (int rank = 0; rank < nranks; rank++)
        pattern_destroy(&ranks[rank]);
}

static void right_reductions_pass_and_wrong_ones_fail(void **state)
{
    (void)state;
    static const int sizes[] = {1, 2, 3, 4, 7, MOST_RANKS};
    assert_int_equal(reduce_kernels_for(SIMD_AUTO, &kernels), ncclSuccess);
    for (enum element type = 0; type < ELEMENTS; type++)
        for (int op = OP_SUM; op <= OP_MULSUM; op++)
            for (size_t i = 0; i < COUNT_OF(sizes); i++)
                judge(type, op, sizes[i]);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(right_reductions_pass_and_wrong_ones_fail)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
