/* Waits beside a busy neighbour, which is pretended: here every yield takes a time slice. */
#include "harness/runner.h"
#include <sched.h>
#include <unistd.h>

static _Thread_local int yields;

__attribute__((visibility("default"))) int sched_yield(void)
{
    yields++;
    return usleep(2000);
}

BODY(slow_yields_are_given_up)
{
    enum { CALLS = 300 };
    yields = 0;
    for (int i = 0; i < CALLS; i++) {
        int value = i;
        if (rank->rank == 1)
            usleep(200);
        OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL));
        CHECK(value == 2 * i);
    }
    CHECK(rank->rank == 1 || yields < CALLS / 10);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(slow_yields_are_given_up, .nranks = 2)};
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
