/* The choice between staging and CMA, on made-up times. */
#include "base/util.h"
#include "host/autotune.h"
#include <setjmp.h>
#include <stdarg.h>
#undef fail
#include <cmocka.h>

enum { LONGEST_PERIOD = AUTOTUNE_SHORTEST_PERIOD << AUTOTUNE_DOUBLINGS };

/* Counts the exchanges that went by CMA. The one numbered `late` takes far longer. */
static int run(struct autotune *autotune, size_t bytes, int exchanges, uint64_t staged_ns, uint64_t cma_ns, int late)
{
    int copied = 0;
    for (int i = 0; i < exchanges; i++) {
        bool by_cma = autotune_favours_cma(autotune, bytes);
        autotune_record(autotune, bytes, (by_cma ? cma_ns : staged_ns) * (i == late ? 100 : 1));
        copied += by_cma;
    }
    return copied;
}

static void the_loser_is_left_with_one_trial_a_period(void **state)
{
    (void)state;
    static const struct {
        uint64_t staged_ns, cma_ns;
        bool cma_wins;
    } phases[] = {{100, 200, false}, {900, 700, true}, {900, 1000, false}, {200, 100, true}, {900, 890, false}};
    struct autotune autotune = {0};
    for (size_t i = 0; i < COUNT_OF(phases); i++) {
        run(&autotune, MIB, 3 * LONGEST_PERIOD, phases[i].staged_ns, phases[i].cma_ns, -1);
        assert_int_equal(run(&autotune, MIB, LONGEST_PERIOD, phases[i].staged_ns, phases[i].cma_ns, -1),
                         phases[i].cma_wins ? LONGEST_PERIOD - AUTOTUNE_TRIAL : AUTOTUNE_TRIAL);
    }
}

static void one_late_exchange_changes_nothing(void **state)
{
    (void)state;
    for (int late = 0; late < AUTOTUNE_TRIAL; late++) {
        struct autotune autotune = {0};
        assert_int_equal(run(&autotune, MIB, AUTOTUNE_SHORTEST_PERIOD, 100, 200, late), AUTOTUNE_TRIAL);
    }
}

static void a_cold_start_is_soon_put_right(void **state)
{
    (void)state;
    struct autotune autotune = {0};
    run(&autotune, MIB, AUTOTUNE_SHORTEST_PERIOD, 900, 200, -1);
    assert_true(autotune_favours_cma(&autotune, MIB));
    run(&autotune, MIB, AUTOTUNE_SHORTEST_PERIOD, 100, 200, -1);
    assert_false(autotune_favours_cma(&autotune, MIB));
}

static void each_size_has_its_own_winner(void **state)
{
    (void)state;
    for (int winner = 0; winner < AUTOTUNE_SIZES; winner++) {
        struct autotune autotune = {0};
        run(&autotune, (size_t)CMA_FROM_BYTES << winner, AUTOTUNE_SHORTEST_PERIOD, 200, 100, -1);
        for (int size = 0; size < 40; size++)
            assert_int_equal(autotune_favours_cma(&autotune, (size_t)CMA_FROM_BYTES << size),
                             MIN(size, AUTOTUNE_SIZES - 1) == winner);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_loser_is_left_with_one_trial_a_period), cmocka_unit_test(a_cold_start_is_soon_put_right),
        cmocka_unit_test(one_late_exchange_changes_nothing), cmocka_unit_test(each_size_has_its_own_winner)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
