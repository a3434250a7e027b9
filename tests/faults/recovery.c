/* Survivors that agree on who is gone, errors in the calls that make children, and groups that are dropped or fail. */
#include "faults/scenario.h"
#include <signal.h>

enum { SMALL = 16, MOST_RANKS = 32 };

static bool is_among(unsigned ranks, int rank)
{
    return ranks >> rank & 1;
}

static void require_ranks(const struct rank *rank, const int *list, int count, unsigned wanted)
{
    REQUIRE(rank, count == __builtin_popcount(wanted), "it has %d ranks, where %#x are right", count, wanted);
    for (int i = 0; i < count; i++)
        REQUIRE(rank, is_among(wanted, list[i]) && (i == 0 || list[i] > list[i - 1]), "item %d is %d", i, list[i]);
}

static void await_failed(const struct rank *rank, unsigned victims)
{
    int failed[MOST_RANKS], count = 0;
    rank_doing(rank, "waiting to hear of every death");
    for (; count < __builtin_popcount(victims); sleep_seconds(0.002))
        OK(tuttiCommGetFailedRanks(rank->comm, failed, &count));
    require_ranks(rank, failed, count, victims);
}

static void replace(struct rank *rank, ncclComm_t survivors, const int *old_ranks, unsigned gone)
{
    int count, own;
    OK(ncclCommAbort(rank->comm));
    rank->comm = survivors;
    OK(ncclCommCount(survivors, &count));
    OK(ncclCommUserRank(survivors, &own));
    require_ranks(rank, old_ranks, count, ~gone & ((1u << rank->nranks) - 1));
    CHECK(old_ranks[own] == rank->rank);
    expect_working(rank, survivors);
}

static void recover_without(struct rank *rank, unsigned gone)
{
    ncclComm_t survivors;
    int old_ranks[MOST_RANKS];
    rank_doing(rank, "recovering");
    OK(tuttiCommRecover(rank->comm, &survivors, old_ranks, NULL));
    replace(rank, survivors, old_ranks, gone);
}

/* All stop before any dies, so that none passes on the news of another. */
static void kill_at_once(const struct job *job)
{
    cue_await(job, job->nranks);
    for (int pass = 0; pass < 2; pass++)
        for (int rank = 0; rank < job->nranks; rank++)
            if (is_among(stage_of(job)->scenario->variant, rank))
                job_signal(job, rank, pass ? SIGKILL : SIGSTOP);
}

static void outlive_several(struct rank *rank)
{
    unsigned victims = variant_of(rank);
    int count;
    OK(tuttiCommGetFailedRanks(rank->comm, NULL, &count));
    CHECK(count == 0);
    cue_give(rank->job);
    while (is_among(victims, rank->rank))
        pause();
    EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, "has died");
    await_failed(rank, victims);
    recover_without(rank, victims);
}

/* Rank 0 is inside the call when it dies, and rank 3 has left. */
static void die_in_recovery(struct rank *rank)
{
    if (rank->rank == 3) {
        OK(ncclCommDestroy(rank->comm));
        rank->comm = NULL;
        return;
    }
    if (rank->rank == 2) {
        sleep_seconds(0.3);
        job_signal(rank->job, 0, SIGKILL);
        await_failed(rank, 1 << 0 | 1 << 3);
    }
    recover_without(rank, 1 << 0 | 1 << 3);
}

/* With no fault, one rank's call brings the others. */
static void recover_all(struct rank *rank)
{
    ncclComm_t survivors, again;
    int old_ranks[MOST_RANKS];
    if (rank->rank != 0)
        EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, named(rank->job, 0), "revoked");
    OK(tuttiCommRecover(rank->comm, &survivors, old_ranks, NULL));
    EXPECT_FAILURE(rank, tuttiCommRecover(rank->comm, &again, NULL, NULL), ncclInvalidUsage, "recovered already");
    CHECK(again == NULL);
    replace(rank, survivors, old_ranks, 0);
}

/* The last rank is stopped until the others have ended their recovery, and left the old communicator. */
static void go_on_without_stopped(struct rank *rank)
{
    int last = rank->nranks - 1;
    ncclComm_t survivors;
    if (rank->rank == last) {
        job_signal(rank->job, last, SIGSTOP);
        ncclResult_t result = tuttiCommRecover(rank->comm, &survivors, NULL, NULL);
        EXPECT_FAILURE(rank, result, ncclRemoteError, "left out");
        CHECK(survivors == NULL);
        return;
    }
    if (rank->nranks == 2)
        EXPECT_FAILURE(rank, tuttiCommRecover(rank->comm, &survivors, NULL, NULL), ncclTimeout, named(rank->job, last),
                       "no majority");
    else
        recover_without(rank, 1u << last);
    if (rank->rank == 0)
        job_signal(rank->job, last, SIGCONT);
}

static void abort_recovery(struct rank *rank)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm, survivors;
    ncclResult_t state = ncclInProgress;
    OK(ncclCommSplit(rank->comm, 0, 0, &comm, &config));
    job_barrier(rank, 1);
    cue_await(rank->job, rank->rank);
    CHECK(tuttiCommRecover(comm, &survivors, NULL, NULL) == ncclInProgress);
    for (; rank->rank == 1 && state == ncclInProgress; sleep_seconds(0.002))
        OK(ncclCommGetAsyncError(comm, &state));
    OK(ncclCommAbort(comm));
    cue_give(rank->job);
    CHECK(rank->rank == 0 ? !survivors : state == ncclSuccess && survivors);
    OK(ncclCommDestroy(survivors));
}

/* Without rank 0, rank 3 would be rank 2. */
static void die_in_shrink(struct rank *rank)
{
    ncclComm_t child;
    job_barrier(rank, 1);
    if (rank->rank == 0) {
        sleep_seconds(0.3);
        job_signal(rank->job, 3, SIGKILL);
        cue_give(rank->job);
        return;
    }
    cue_await(rank->job, rank->rank == 4);
    ncclResult_t result = ncclCommShrink(rank->comm, (int[]){0}, 1, &child, NULL, NCCL_SHRINK_ABORT);
    EXPECT_FAILURE(rank, result, ncclRemoteError, named(rank->job, 3), "!rank 2", "!ncclCommInitRank");
}

/* Rank 0 has noticed the death, and rank 1 is already on its way into a shrink that leaves the dead rank out. */
static void recover_instead_of_shrink(struct rank *rank)
{
    ncclComm_t child;
    job_barrier(rank, 1);
    if (rank->rank == 2)
        job_signal(rank->job, 2, SIGKILL);
    CHECK(all_reduce(rank, SMALL) == ncclRemoteError);
    if (rank->rank == 1) {
        CHECK(ncclCommShrink(rank->comm, (int[]){2}, 1, &child, NULL, NCCL_SHRINK_DEFAULT) == ncclRemoteError);
        EXPECT_TEXT(rank, ncclGetLastError(NULL), named(rank->job, 0), "tuttiCommRecover instead", named(rank->job, 2));
    }
    OK(tuttiCommRecover(rank->comm, &child, NULL, NULL));
    expect_working(rank, child);
    OK(ncclCommDestroy(child));
}

static void miss_shrink(struct rank *rank)
{
    ncclComm_t child;
    job_barrier(rank, 1);
    if (rank->rank == 1 || rank->rank == 2) {
        ncclResult_t result = ncclCommShrink(rank->comm, (int[]){0}, 1, &child, NULL, NCCL_SHRINK_ABORT);
        EXPECT_FAILURE(rank, result, ncclTimeout, "rank 3 has not reached ncclCommShrink");
    }
    job_barrier(rank, 1);
}

static void drop_children(struct rank *rank)
{
    ncclComm_t child;
    ncclUniqueId before, after;
    OK(ncclCommGetUniqueId(rank->comm, &before));
    if (rank->rank == 0) {
        OK(ncclGroupStart());
        OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
        OK(ncclCommShrink(rank->comm, (int[]){2}, 1, &child, NULL, NCCL_SHRINK_ABORT));
        OK(ncclCommGrow(rank->comm, 4, NULL, -1, &child, NULL));
        OK(tuttiCommRecover(rank->comm, &child, NULL, NULL));
        OK(ncclCommRevoke(rank->comm, NCCL_REVOKE_DEFAULT));
        CHECK(ncclAllReduce(NULL, NULL, 1, ncclInt, ncclSum, rank->comm, rank->stream) == ncclInvalidArgument);
        CHECK(ncclGroupEnd() == ncclInvalidArgument);
    }
    OK(ncclCommGetUniqueId(rank->comm, &after));
    CHECK(memcmp(&before, &after, sizeof before) == 0);
    expect_working(rank, rank->comm);
    OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    OK(ncclCommDestroy(child));
    if (rank->rank != 2) {
        OK(ncclCommShrink(rank->comm, (int[]){2}, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
        OK(ncclCommDestroy(child));
    }
    recover_without(rank, 0);
}

/* Rank 0's group cannot be launched on one communicator. Their order is random, so it is tried several times. */
static void fail_within_group(struct rank *rank)
{
    char *memory = memory_of(rank);
    for (int round = 0; round < 6; round++) {
        ncclComm_t doomed;
        void *captured, *graph;
        OK(ncclCommSplit(rank->comm, 0, 0, &doomed, NULL));
        job_barrier(rank, 1);
        if (rank->rank == 0) {
            OK(runtime_stream_create(&rank->gpu, &captured));
            OK(runtime_capture_begin(&rank->gpu, captured, CAPTURE_THREAD_LOCAL));
            OK(ncclGroupStart());
            OK(ncclAllReduce(memory, memory, SMALL, ncclFloat, ncclSum, doomed, captured));
            OK(ncclAllReduce(memory, memory, SMALL, ncclFloat, ncclSum, doomed, rank->stream));
            OK(ncclAllReduce(memory, memory, SMALL, ncclFloat, ncclSum, rank->comm, rank->stream));
            EXPECT_FAILURE(rank, ncclGroupEnd(), ncclInvalidUsage, "same graph");
            OK(runtime_capture_end(&rank->gpu, captured, &graph));
            runtime_graph_destroy(&rank->gpu, graph);
            runtime_stream_destroy(&rank->gpu, captured);
        } else {
            OK(all_reduce(rank, SMALL));
        }
        expect_working(rank, rank->comm);
        OK(ncclCommAbort(doomed));
    }
}

const struct scenario recovery_scenarios[] = {
    {"group_fails_midway", 2, ON_GPU, fail_within_group},
    {"recover_without_stopped", 3, ANYWHERE, go_on_without_stopped, 0, "TUTTI_TIMEOUT=3"},
    {"recover_without_majority", 2, ON_HOST, go_on_without_stopped, 0, "TUTTI_TIMEOUT=3"},
    {"recover_one_of_two", 2, ANYWHERE, outlive_several, 1 << 0, .supervise = kill_at_once},
    {"recover_from_three", 5, ANYWHERE, outlive_several, 1 << 0 | 1 << 2 | 1 << 3, .supervise = kill_at_once},
    {"recover_many", 20, ON_HOST, outlive_several, 1 << 4 | 1 << 5 | 1 << 13, .supervise = kill_at_once},
    {"recover_despite_death", 4, ANYWHERE, die_in_recovery},
    {"recover_among_threads", 3, ON_ANY | THREADS, recover_all},
    {"recover_aborted", 2, ON_ANY, abort_recovery},
    {"shrink_names_the_dead", 5, ANYWHERE, die_in_shrink},
    {"recover_instead_of_shrink", 3, ANYWHERE, recover_instead_of_shrink},
    {"shrink_names_the_late", 4, ON_ANY, miss_shrink, 0, "TUTTI_TIMEOUT=3"},
    {"dropped_group", 3, ON_ANY, drop_children},
    {0},
};
