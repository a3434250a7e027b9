/* Waits beside a busy neighbour or under a quota. Both are pretended: here every yield takes a time slice. */
#include "harness/runner.h"
#include <sched.h>
#include <stdio.h>
#include <unistd.h>

static _Thread_local int yields;

__attribute__((visibility("default"))) int sched_yield(void)
{
    yields++;
    return usleep(2000);
}

static bool has_quota;

__attribute__((visibility("default"))) FILE *fopen(const char *path, const char *mode)
{
    static char groups[] = "0::/\n", quota[] = "50000 100000\n";
    char *text = strcmp(path, "/proc/self/cgroup") == 0 ? groups : strstr(path, "/cpu.max") ? quota : NULL;
    return has_quota && text ? fmemopen(text, strlen(text), "r") : fopen64(path, mode);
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
        CHECK(value == rank->nranks * i);
    }
    CHECK(rank->rank == 1 || yields < CALLS / 10);
}

BODY(even_if_ranks_share_a_processor)
{
    cpu_set_t allowed, one = {0};
    CHECK(sched_getaffinity(0, sizeof allowed, &allowed) == 0);
    for (int number = 0; !CPU_COUNT(&one); number++)
        if (CPU_ISSET(number, &allowed))
            CPU_SET(number, &one);
    CHECK(sched_setaffinity(0, sizeof one, &one) == 0);
    rank_join(rank);
    slow_yields_are_given_up(rank, nlocal);
}

BODY(a_quota_is_not_spent_on_yields)
{
    has_quota = true;
    rank_join(rank);
    slow_yields_are_given_up(rank, nlocal);
    CHECK(yields == 0);
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(slow_yields_are_given_up, .nranks = 2),
                                             CASE(even_if_ranks_share_a_processor, .nranks = 2, .unjoined = true),
                                             CASE(a_quota_is_not_spent_on_yields, .nranks = 2, .unjoined = true)};
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
