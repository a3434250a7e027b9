/* Memory, descriptors and threads stay flat, and an idle rank takes no processor. */
#include "api/cases.h"
#include <dirent.h>
#include <malloc.h>

struct usage {
    long heap, mappings, descriptors, threads;
};

static long count_entries(const char *path)
{
    long count = 0;
    DIR *folder = opendir(path);
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}

static struct usage measure(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (struct usage){(long)(heap.uordblks + heap.hblkhd), count_entries("/proc/self/map_files"),
                          count_entries("/proc/self/fd"), count_entries("/proc/self/task")};
}

/* Background threads may still be closing things. The C library keeps a few stacks and freed blocks. */
static void expect_flat(const struct rank *rank, struct usage before)
{
    struct usage now = before;
    for (double end = seconds_now() + 5; seconds_now() < end; sleep_seconds(0.01)) {
        now = measure();
        if (now.heap <= before.heap + 32 * (long)KIB && now.mappings <= before.mappings + 4 &&
            now.descriptors <= before.descriptors && now.threads <= before.threads)
            return;
    }
    REQUIRE(rank, false, "gained %ld bytes of heap, %ld mappings, %ld descriptors and %ld threads",
            now.heap - before.heap, now.mappings - before.mappings, now.descriptors - before.descriptors,
            now.threads - before.threads);
}

static void run_groups(struct rank *ranks, int nranks, int ngroups)
{
    int values[2][3] = {0};
    while (ngroups--) {
        MUST(ranks, ncclGroupStart());
        for (struct rank *rank = ranks; rank < ranks + nranks; rank++) {
            int *own = values[rank->rank];
            OK(ncclAllReduce(own, own, 1, ncclInt, ncclSum, rank->comm, rank->stream));
            OK(ncclSend(own + 1, 1, ncclInt, !rank->rank, rank->comm, rank->stream));
            OK(ncclRecv(own + 2, 1, ncclInt, !rank->rank, rank->comm, rank->stream));
        }
        MUST(ranks, ncclGroupEnd());
        if (ngroups % 64 == 0)
            MUST(ranks, rank_wait(ranks));
    }
}

BODY(a_million_groups)
{
    run_groups(rank, nlocal, 1000);
    struct usage before = measure();
    run_groups(rank, nlocal, rank->stream ? 100000 : 1000000);
    expect_flat(rank, before);
}

/* Enough groups for a leak of one smallest block in each to show. */
BODY(groups_that_do_not_block)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    for (int i = 0; i < nlocal; i++)
        CHECK(ncclCommInitRankConfig(&rank[i].comm, nlocal, job_id(rank->job), i, &config) == ncclInProgress);
    for (int i = 0; i < nlocal; i++)
        CHECK(settle(rank, rank[i].comm) == ncclSuccess);
    run_groups(rank, nlocal, 1000);
    struct usage before = measure();
    run_groups(rank, nlocal, 10000);
    expect_flat(rank, before);
}

/* A thread that spins would take most of the second, or its share of it on a busy machine. */
BODY(an_idle_communicator_sleeps)
{
    CHECK(sum_over(rank, rank->comm, 1) == 2);
    double before = processor_seconds();
    sleep_seconds(1);
    CHECK(processor_seconds() - before < 0.05);
}

static void make_communicators(struct rank *rank, int rounds)
{
    for (int round = 0; round < rounds; round++) {
        ncclComm_t made, child;
        ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
        config.blocking = round % 2;
        ncclUniqueId ids[2];
        ids[0] = share_id(rank, 0);
        ids[1] = share_id(rank, 1);
        ncclCommInitRankScalable(&made, 2, rank->rank, 2, ids, &config);
        ncclCommSplit(made, 0, 0, &child, NULL);
        CHECK(settle(rank, made) == ncclSuccess && sum_over(rank, child, 1) == 2);
        sum_over(rank, rank->comm, 0);
        OK(ncclCommDestroy(made));
        OK(round % 3 ? ncclCommDestroy(child) : ncclCommAbort(child));
    }
}

BODY(a_thousand_communicators)
{
    /* Enough to fill the pool of spare handles. */
    make_communicators(rank, 150);
    struct usage before = measure();
    make_communicators(rank, 500);
    expect_flat(rank, before);
}

const struct test_case resources[] = {
    CASE(a_million_groups, .nranks = 2, .layout = AS_GROUP, .seconds = 120),
    CASE(a_million_groups, .nranks = 2, .layout = AS_GROUP, .host_streams = true, .seconds = 120),
    CASE(groups_that_do_not_block, .nranks = 2, .layout = AS_GROUP, .unjoined = true),
    CASE(groups_that_do_not_block, .nranks = 2, .layout = AS_GROUP, .unjoined = true, .host_streams = true),
    CASE(an_idle_communicator_sleeps, .nranks = 2),
    CASE(an_idle_communicator_sleeps, .nranks = 2, .hosts = "1", .host_streams = true),
    CASE(a_thousand_communicators, .nranks = 2, .seconds = 120),
    {0}};
