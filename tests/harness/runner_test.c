/* A case for each way to end, so that the runner's verdicts can be checked. */
#include "harness/runner.h"
#include <signal.h>
#include <unistd.h>

BODY(passes)
{
    OK(tuttiBarrier(rank->comm, NULL));
}

BODY(fails)
{
    CHECK(rank->rank == 0);
}

BODY(crashes)
{
    if (rank->rank == 1)
        raise(SIGKILL);
}

BODY(hangs)
{
    if (rank->rank == 1)
        pause();
}

static int skip(struct job *job)
{
    (void)job;
    return skipped("it always is");
}

int main(int argc, char **argv)
{
    static const struct test_case cases[] = {CASE(passes, .nranks = 2),
                                             CASE(fails, .nranks = 2, .unjoined = true),
                                             CASE(crashes, .nranks = 2, .unjoined = true),
                                             CASE(hangs, .nranks = 2, .unjoined = true, .seconds = 1),
                                             {"skips", {.nranks = 1}, .run = skip}};
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
