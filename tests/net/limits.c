/* Large jobs, jobs that lose ranks early or late, and jobs short of descriptors. */
#include "net/census.h"
#include "net/lab.h"
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

enum { STARTED, JOINED, SOCKETS, MEMORY };

static void pretend_host(int number)
{
    char name[16];
    sprintf(name, "%d", number);
    setenv("NCCL_HOSTID", name, 1);
}

static void limit_descriptors(rlim_t most)
{
    struct rlimit limit;
    getrlimit(RLIMIT_NOFILE, &limit);
    limit.rlim_cur = MIN(most, limit.rlim_max);
    REQUIRE(NULL, setrlimit(RLIMIT_NOFILE, &limit) == 0, "cannot set the limit: %m");
}

static int nhosts;

static void measure(int rank, int nranks)
{
    double *figures = board->figures[rank];
    int sockets = count_descriptors("socket:");
    pretend_host(rank % nhosts);
    lab_id(rank);
    lab_barrier(nranks);
    figures[STARTED] = seconds_now();
    ncclComm_t comm = lab_join(rank, nranks);
    figures[JOINED] = seconds_now();
    MUST(NULL, lab_sum(comm, 2));
    MUST(NULL, lab_sum(comm, MIB / sizeof(int)));
    lab_barrier(nranks);
    figures[SOCKETS] = count_descriptors("socket:") - sockets;
    figures[MEMORY] = proportional_memory();
    lab_barrier(nranks);
    MUST(NULL, ncclCommDestroy(comm));
}

static void scale(int nranks, int hosts)
{
    nhosts = hosts;
    limit_descriptors(1024);
    lab_run(nranks, measure);
    double most[4] = {0};
    for (int rank = 0; rank < nranks; rank++)
        for (int i = 0; i < 4; i++)
            most[i] = MAX(most[i], board->figures[rank][i]);
    printf("%d ranks on %d hosts: init ended %.1f ms after the last call; at most %.0f sockets and %.1f MiB a rank\n",
           nranks, hosts, (most[JOINED] - most[STARTED]) * 1000, most[SOCKETS], most[MEMORY] / 1024);
    int rounds = 32 - __builtin_clz(nranks - 1);
    REQUIRE(NULL, most[SOCKETS] <= 8 * rounds + 4, "that is more sockets than log n allows");
}

static void small_jobs(void)
{
    scale(8, 1);
    scale(25, 25);
}

static void scale_256(void)
{
    scale(256, 256);
}

static void await_death(int rank, int nranks)
{
    pretend_host(rank);
    ncclComm_t comm = lab_join(rank, nranks);
    MUST(NULL, lab_sum(comm, 2));
    board->arrived++;
    if (rank == 77)
        pause();
    REFUSED(lab_sum(comm, 2), ncclRemoteError, "rank 77 (");
    board->figures[rank][0] = seconds_now();
    lab_barrier(2 * nranks - 1);
    MUST(NULL, ncclCommAbort(comm));
}

static void death_among_many(void)
{
    lab_start(256, await_death);
    lab_await(&board->arrived, 256);
    double killed = seconds_now(), last = 0;
    lab_kill(77);
    lab_finish(256);
    for (int rank = 0; rank < 256; rank++)
        last = MAX(last, board->figures[rank][0]);
    printf("256 hosts: the last survivor's call returned %.0f ms after the kill\n", (last - killed) * 1000);
}

/* Ranks come in order, so that the last waits behind another rank, and not at the root. */
static int victim;

static void wait_for_one_more(int rank, int nranks)
{
    char name[32];
    sprintf(name, "rank %d (", victim);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm;
    ncclUniqueId id = lab_id(rank);
    lab_await(&board->arrived, rank);
    ncclResult_t state = ncclCommInitRankConfig(&comm, nranks + 1, id, rank, &config);
    sleep_seconds(rank == nranks - 1 ? 1 : 0.002);
    board->arrived++;
    while (state == ncclInProgress && ncclCommGetAsyncError(comm, &state) == ncclSuccess)
        sleep_seconds(0.005);
    REQUIRE(NULL, state == ncclRemoteError && strstr(ncclGetLastError(comm), name), "rank %d got %d: %s", rank, state,
            ncclGetLastError(comm));
    MUST(NULL, ncclCommAbort(comm));
}

static void death_at_init(void)
{
    static const int victims[] = {0, 1, 19};
    for (size_t i = 0; i < COUNT_OF(victims); i++) {
        victim = victims[i];
        lab_start(20, wait_for_one_more);
        lab_await(&board->arrived, 20);
        lab_kill(victim);
        lab_finish(20);
    }
}

/* All but ranks 0 and 5, which are not neighbours in the graph, leave at once, and half of them just exit. */
static void outlive_the_others(int rank, int nranks)
{
    static ncclComm_t volatile comm; /* where a leak checker finds it */
    pretend_host(rank % 4);
    comm = lab_join(rank, nranks);
    if (rank != 0 && rank != 5) {
        if (rank % 2)
            MUST(NULL, ncclCommDestroy(comm));
        board->arrived++;
        return;
    }
    lab_await(&board->arrived, nranks - 2);
    sleep_seconds(0.5);
    int number = rank;
    MUST(NULL, rank ? ncclSend(&number, 1, ncclInt, 0, comm, NULL) : ncclRecv(&number, 1, ncclInt, 5, comm, NULL));
    REQUIRE(NULL, number == 5, "received %d", number);
    if (rank == 5)
        pause();
    board->stage = 1;
    ncclResult_t state = ncclSuccess;
    while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclSuccess)
        sleep_seconds(0.002);
    REQUIRE(NULL, state == ncclRemoteError && strstr(ncclGetLastError(comm), "rank 5 ("), "%s", ncclGetLastError(comm));
    MUST(NULL, ncclCommAbort(comm));
}

static void death_among_the_last(void)
{
    lab_start(16, outlive_the_others);
    lab_await(&board->stage, 1);
    lab_kill(5);
    lab_finish(16);
}

static int spare;

/* With three descriptors or more, the short rank must report its own shortage. shortage.c goes down to none. */
static void join_short_of_descriptors(int rank, int nranks)
{
    pretend_host(rank / 2);
    ncclUniqueId id = lab_id(rank);
    if (rank == 1) {
        int lowest = open("/dev/null", O_RDONLY);
        close(lowest);
        limit_descriptors(lowest + spare);
    }
    ncclComm_t comm = NULL;
    ncclResult_t result = ncclCommInitRank(&comm, nranks, id, rank);
    if (result == ncclSuccess)
        result = lab_sum(comm, 1000);
    if (result != ncclSuccess)
        REFUSED(result, rank == 1 ? ncclSystemError : ncclRemoteError, "Too many open files");
    limit_descriptors(1024);
    board->stage += result == ncclSuccess;
    lab_barrier(nranks);
    MUST(NULL, ncclCommAbort(comm));
}

static void descriptors(void)
{
    for (spare = 3; board->stage < 3; spare++)
        lab_run(3, join_short_of_descriptors);
    REQUIRE(NULL, spare > 6, "the limit never bit");
}

const struct scenario limit_scenarios[] = {
    {"limits_small_jobs", small_jobs},
    {"limits_death_among_the_last", death_among_the_last},
    {"limits_descriptors", descriptors},
    {"slow_death_at_init", death_at_init},
    {"scale_256_hosts", scale_256},
    {"scale_death_among_256", death_among_many},
    {0},
};
