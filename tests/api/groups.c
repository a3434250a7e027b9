#include "api/cases.h"

BODY(only_the_outermost_end_starts)
{
    int value = 1;
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");
    OK(ncclGroupStart());
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL));
    OK(ncclGroupEnd());
    job_barrier(rank, 1);
    CHECK(value == 1);
    OK(ncclGroupEnd());
    CHECK(value == 2);
}

BODY(a_bad_call_drops_its_group)
{
    int value = 1;
    ncclComm_t child = NULL;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL));
    OK(ncclCommInitRank(&child, 2, job_id(rank->job), 0));
    REFUSED(ncclSend(&value, 1, ncclInt, 9, rank->comm, NULL), ncclInvalidArgument, "the peer is 9");
    REFUSED(ncclGroupEnd(), ncclInvalidArgument, "the peer is 9");
    CHECK(value == 1 && child == NULL && sum_over(rank, rank->comm, 5) == 10);
}

BODY(sends_to_self_pair_up)
{
    ncclComm_t comm = rank->comm;
    int in[] = {1, 2}, out[2] = {0}, self = rank->rank;
    REFUSED(ncclSend(in, 1, ncclInt, self, comm, NULL), ncclInvalidUsage, "no matching ncclRecv");
    REFUSED(ncclRecv(out, 1, ncclInt, self, comm, NULL), ncclInvalidUsage, "no matching ncclSend");
    OK(ncclGroupStart());
    OK(ncclSend(in, 2, ncclInt, self, comm, NULL));
    OK(ncclRecv(out, 1, ncclInt, self, comm, NULL));
    REFUSED(ncclGroupEnd(), ncclInvalidUsage, "sends itself 8 bytes, but receives 4");
    CHECK(out[0] == 0);
    OK(ncclGroupStart());
    OK(ncclRecv(out + 1, 1, ncclInt, self, comm, NULL));
    OK(ncclRecv(out, 1, ncclInt, self, comm, NULL));
    OK(ncclSend(in, 1, ncclInt, self, comm, NULL));
    OK(ncclSend(in + 1, 1, ncclInt, self, comm, NULL));
    OK(ncclSend(in, 2, ncclInt, self, comm, NULL));
    OK(ncclRecv(in, 2, ncclInt, self, comm, NULL));
    OK(ncclGroupEnd());
    CHECK(out[0] == 2 && out[1] == 1 && in[0] == 1 && in[1] == 2);
}

/* Short sends skip the queues until a ring is full or a long one comes. */
BODY(short_sends_overtake_nothing)
{
    enum { MESSAGES = 200, LONG = 3000 };
    static int out[MESSAGES][LONG], in[MESSAGES][LONG];
    for (int i = 0; i < MESSAGES; i++)
        out[i][0] = i + 1;
    for (int long_every = 3; long_every < 2 * MESSAGES; long_every *= 5) {
        OK(ncclGroupStart());
        for (int i = 0; i < MESSAGES; i++) {
            size_t count = (i + 1) % long_every ? 1 : LONG;
            in[i][0] = 0;
            OK(ncclRecv(in[i], count, ncclInt, !rank->rank, rank->comm, NULL));
            OK(ncclSend(out[i], count, ncclInt, !rank->rank, rank->comm, NULL));
        }
        OK(ncclGroupEnd());
        for (int i = 0; i < MESSAGES; i++)
            CHECK(in[i][0] == i + 1);
    }
}

/* As nccl-tests does it: made and registered in groups, and destroyed in turn. */
BODY(one_thread_drives_all_ranks)
{
    enum { RANKS = 4 };
    ncclComm_t comms[RANKS], halves[RANKS];
    int *values[RANKS], sums[RANKS];
    void *handles[RANKS];
    ncclWindow_t windows[RANKS];
    OK(ncclCommInitAll(comms, RANKS, NULL));
    OK(ncclGroupStart());
    for (int i = 0; i < RANKS; i++) {
        OK(ncclMemAlloc((void **)&values[i], 4096));
        OK(ncclCommRegister(comms[i], values[i], 4096, &handles[i]));
        OK(ncclCommWindowRegister(comms[i], values[i], 4096, &windows[i], NCCL_WIN_COLL_SYMMETRIC));
        OK(ncclCommSplit(comms[i], i / 2, 0, &halves[i], NULL));
    }
    OK(ncclGroupEnd());
    OK(ncclGroupStart());
    for (int i = 0; i < RANKS; i++) {
        *values[i] = sums[i] = i;
        OK(ncclAllReduce(values[i], values[i], 1, ncclInt, ncclSum, comms[i], NULL));
        OK(ncclAllReduce(&sums[i], &sums[i], 1, ncclInt, ncclSum, halves[i], NULL));
    }
    OK(ncclGroupEnd());
    for (int i = 0; i < RANKS; i++) {
        CHECK(*values[i] == 6 && sums[i] == (i < 2 ? 1 : 5));
        OK(ncclCommDeregister(comms[i], handles[i]));
        OK(ncclCommDeregister(comms[i], NULL));
        OK(ncclCommWindowDeregister(comms[i], windows[i]));
        OK(ncclMemFree(values[i]));
        OK(ncclCommFinalize(comms[i]));
        OK(ncclCommDestroy(comms[i]));
        OK(ncclCommDestroy(halves[i]));
    }
}

BODY(a_communicator_is_not_ready_inside_its_group)
{
    OK(ncclGroupStart());
    rank_join(rank);
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "not ready until the group");
    CHECK(ncclGroupEnd() == ncclInvalidUsage && rank->comm == NULL);
}

BODY(destroy_follows_the_groups_calls)
{
    int value = 1;
    OK(ncclGroupStart());
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL));
    OK(ncclCommDestroy(rank->comm));
    OK(ncclGroupEnd());
    rank->comm = NULL;
    CHECK(value == 2);
}

static void *intrude(void *argument)
{
    struct rank *rank = argument;
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "another thread");
    CHECK(settle(rank, rank->comm) == ncclSuccess);
    return NULL;
}

BODY(two_threads_cannot_issue_at_once)
{
    pthread_t thread;
    OK(ncclGroupStart());
    OK(tuttiBarrier(rank->comm, NULL));
    pthread_create(&thread, NULL, intrude, rank);
    pthread_join(thread, NULL);
    OK(ncclGroupEnd());
}

BODY(too_large_a_group_is_refused)
{
    OK(ncclGroupStart());
    for (int i = 0; i < 1 << 20; i++)
        OK(tuttiBarrier(rank->comm, NULL));
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "at most 1048576 calls");
    CHECK(ncclGroupEnd() == ncclInvalidUsage && sum_over(rank, rank->comm, 1) == 1);
}

static float simulate(struct rank *rank, int *data, size_t count, int repeats)
{
    ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
    OK(ncclGroupStart());
    while (repeats--)
        OK(ncclAllReduce(data, data, count, ncclInt, ncclSum, rank->comm, NULL));
    OK(ncclGroupSimulateEnd(&info));
    return info.estimatedTime;
}

BODY(simulation_runs_nothing)
{
    static int data[1 << 20] = {1};
    if (rank->rank == 0) {
        float small = simulate(rank, data, 1, 1), large = simulate(rank, data, COUNT_OF(data), 1);
        CHECK(small > 0 && large > small && simulate(rank, data, COUNT_OF(data), 2) > large && data[0] == 1);
        REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no open group");
        OK(ncclGroupStart());
        REFUSED(ncclGroupSimulateEnd(&(ncclSimInfo_t){0}), ncclInvalidArgument, "NCCL_SIM_INFO_INITIALIZER");
    }
    CHECK(sum_over(rank, rank->comm, 1) == 2);
}

const struct test_case groups[] = {CASE(only_the_outermost_end_starts, .nranks = 2),
                                   CASE(a_bad_call_drops_its_group, .nranks = 2),
                                   CASE(sends_to_self_pair_up, .nranks = 2),
                                   CASE(short_sends_overtake_nothing, .nranks = 2),
                                   CASE(one_thread_drives_all_ranks, .nranks = 1, .unjoined = true),
                                   CASE(a_communicator_is_not_ready_inside_its_group, .nranks = 1, .unjoined = true),
                                   CASE(destroy_follows_the_groups_calls, .nranks = 2),
                                   CASE(two_threads_cannot_issue_at_once, .nranks = 1),
                                   CASE(too_large_a_group_is_refused, .nranks = 1),
                                   CASE(simulation_runs_nothing, .nranks = 2),
                                   {0}};
