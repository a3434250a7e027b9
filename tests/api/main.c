/* The cases are named SUITE/CASE. */
#include "api/cases.h"

void expect_refusal(const struct rank *rank, const char *file, int line, const char *call, ncclResult_t result,
                    ncclResult_t code, const char *text)
{
    if (result != code || !strstr(ncclGetLastError(NULL), text))
        rank_fail(rank, file, line, "%s gave %d, \"%s\", not %d, \"%s\"", call, result, ncclGetLastError(NULL), code,
                  text);
}

int sum_over(const struct rank *rank, ncclComm_t comm, int mine)
{
    OK(ncclAllReduce(&mine, &mine, 1, ncclInt, ncclSum, comm, NULL));
    return mine;
}

ncclResult_t settle(const struct rank *rank, ncclComm_t comm)
{
    for (ncclResult_t state;; sleep_seconds(0.0005)) {
        OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress)
            return state;
    }
}

void expect_seat(const struct rank *rank, ncclComm_t comm, int own, int nranks)
{
    int got_own, got_nranks;
    OK(ncclCommUserRank(comm, &got_own));
    OK(ncclCommCount(comm, &got_nranks));
    REQUIRE(rank, got_own == own && got_nranks == nranks, "rank %d of %d, not %d of %d", got_own, got_nranks, own,
            nranks);
}

ncclUniqueId share_id(const struct rank *rank, int maker)
{
    ncclUniqueId id;
    if (rank->rank == maker)
        OK(ncclGetUniqueId(&id));
    OK(ncclBcast(&id, sizeof id, ncclChar, maker, rank->comm, NULL));
    return id;
}

int main(int argc, char **argv)
{
    static const struct {
        const char *name;
        const struct test_case *cases;
    } suites[] = {{"arguments", arguments}, {"calls", calls},
                  {"children", children},   {"configs", configs},
                  {"groups", groups},       {"lifetime", lifetime},
                  {"logging", logging},     {"resources", resources},
                  {"swaps", swaps},         {"gpu_swaps", gpu_swaps},
                  {"lanes", lanes},         {"gpu_lanes", gpu_lanes},
                  {"inference", inference}, {"gpu_inference", gpu_inference},
                  {"cuda", cuda},           {"gfx942", gfx942}};
    runner_parse(argc, argv, "", "");
    for (size_t i = 0; i < COUNT_OF(suites); i++) {
        for (const struct test_case *test = suites[i].cases; test->name; test++) {
            char name[128];
            snprintf(name, sizeof name, "%s/%s", suites[i].name, test->name);
            runner_add(&(struct test_case){name, test->job});
        }
    }
    return runner_finish();
}
