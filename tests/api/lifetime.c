/* Making, pausing and ending communicators. */
#include "api/cases.h"
#include <sys/wait.h>
#include <unistd.h>

static ncclResult_t join_in_background(struct rank *rank, int nranks)
{
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return ncclCommInitRankConfig(&rank->comm, nranks, job_id(rank->job), rank->rank, &config);
}

BODY(non_blocking)
{
    ncclResult_t state;
    if (rank->rank == 1)
        job_barrier(rank, 1);
    CHECK(join_in_background(rank, 2) == ncclInProgress && rank->comm);
    if (rank->rank == 0) {
        OK(ncclCommGetAsyncError(rank->comm, &state));
        CHECK(state == ncclInProgress);
        job_barrier(rank, 1);
    }
    CHECK(settle(rank, rank->comm) == ncclSuccess && sum_over(rank, rank->comm, 1) == 2);

    /* PyTorch accepts only success from these. */
    void *memory, *handle;
    ncclWindow_t window;
    OK(ncclMemAlloc(&memory, 4096));
    OK(ncclCommRegister(rank->comm, memory, 4096, &handle));
    OK(ncclCommDeregister(rank->comm, handle));
    OK(ncclCommWindowRegister(rank->comm, memory, 4096, &window, 0));
    OK(ncclCommWindowDeregister(rank->comm, window));
    OK(ncclMemFree(memory));
    CHECK(ncclCommFinalize(rank->comm) == ncclInProgress && settle(rank, rank->comm) == ncclSuccess);
}

BODY(the_environment_overrides_blocking)
{
    setenv("NCCL_COMM_BLOCKING", "1", 1);
    OK(join_in_background(rank, 1));
}

BODY(abort_ends_a_background_init)
{
    CHECK(join_in_background(rank, 2) == ncclInProgress);
    OK(ncclGroupStart());
    OK(ncclCommAbort(rank->comm));
    OK(ncclGroupEnd());
    rank->comm = NULL;
}

static void *abort_soon(void *argument)
{
    struct rank *rank = argument;
    ncclComm_t comm;
    while (!(comm = __atomic_load_n(&rank->comm, __ATOMIC_ACQUIRE)))
        sleep_seconds(0.001);
    sleep_seconds(0.03);
    await_blocked(getpid());
    OK(ncclCommAbort(comm));
    return NULL;
}

BODY(abort_ends_a_blocking_init)
{
    pthread_t thread;
    pthread_create(&thread, NULL, abort_soon, rank);
    REFUSED(ncclCommInitRank(&rank->comm, 2, job_id(rank->job), 0), ncclRemoteError, "This rank has aborted");
    pthread_join(thread, NULL);
    CHECK(rank->comm == NULL);
}

/* Rank 0 is aborted while it waits in `wait`, which rank 1 never joins. */
static void abort_during(struct rank *rank, ncclResult_t (*wait)(struct rank *rank))
{
    if (rank->rank == 0) {
        pthread_t thread;
        pthread_create(&thread, NULL, abort_soon, rank);
        REFUSED(wait(rank), ncclRemoteError, "This rank has aborted");
        pthread_join(thread, NULL);
        rank->comm = NULL;
        return;
    }
    while (settle(rank, rank->comm) == ncclSuccess)
        sleep_seconds(0.001);
    REFUSED(settle(rank, rank->comm), ncclRemoteError, "rank 0 (");
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclRemoteError, "aborted");
}

static ncclResult_t wait_in_call(struct rank *rank)
{
    return tuttiBarrier(rank->comm, NULL);
}

static ncclResult_t wait_in_group(struct rank *rank)
{
    ncclGroupStart();
    tuttiBarrier(rank->comm, NULL);
    for (int count; ncclCommCount(rank->comm, &count) == ncclSuccess;)
        sleep_seconds(0.001);
    return ncclGroupEnd();
}

static ncclResult_t wait_in_split(struct rank *rank)
{
    return ncclCommSplit(rank->comm, 0, 0, &(ncclComm_t){0}, NULL);
}

BODY(abort_ends_a_call)
{
    abort_during(rank, wait_in_call);
}

BODY(abort_does_not_wait_for_an_open_group)
{
    abort_during(rank, wait_in_group);
}

BODY(abort_ends_a_split)
{
    abort_during(rank, wait_in_split);
}

BODY(a_stale_handle_is_refused)
{
    ncclComm_t stale = rank->comm;
    OK(ncclCommDestroy(stale));
    /* As PyTorch does for a send to itself: one rank, and an id that nobody made. */
    ncclUniqueId junk;
    memset(&junk, 0x5a, sizeof junk);
    OK(ncclCommInitRank(&rank->comm, 1, junk, 0));
    CHECK(sum_over(rank, rank->comm, 7) == 7);
    REFUSED(tuttiBarrier(stale, NULL), ncclInvalidArgument, "destroyed or aborted");
    REFUSED(ncclCommDestroy(stale), ncclInvalidArgument, "destroyed or aborted");
}

BODY(finalize_flushes)
{
    int value = 1;
    sleep_seconds(0.02 * rank->rank);
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, rank->stream));
    OK(ncclCommFinalize(rank->comm));
    CHECK(value == 2);
    REFUSED(ncclCommFinalize(rank->comm), ncclInvalidArgument, "finalized");
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidArgument, "finalized");
}

BODY(suspend_and_resume)
{
    uint64_t suspended, total;
    REFUSED(ncclCommResume(rank->comm), ncclInvalidUsage, "not suspended");
    OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
    OK(ncclCommMemStats(rank->comm, ncclStatGpuMemSuspended, &suspended));
    OK(ncclCommMemStats(rank->comm, ncclStatGpuMemTotal, &total));
    CHECK(suspended == 1 && total == 0);
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "ncclCommResume");
    OK(ncclCommResume(rank->comm));
    OK(ncclCommMemStats(rank->comm, ncclStatGpuMemSuspended, &suspended));
    CHECK(suspended == 0 && sum_over(rank, rank->comm, 1) == 2);
}

BODY(scalable_init)
{
    ncclComm_t comm;
    ncclUniqueId ids[2];
    ids[0] = share_id(rank, 2);
    ids[1] = share_id(rank, 0);
    OK(ncclCommInitRankScalable(&comm, 3, 2 - rank->rank, 2, ids, NULL));
    expect_seat(rank, comm, 2 - rank->rank, 3);
    CHECK(sum_over(rank, comm, 1) == 3);
    OK(ncclCommDestroy(comm));
}

BODY(a_rank_with_no_device_tells_the_others)
{
    setenv("HIP_VISIBLE_DEVICES", "-1", 1);
    OK(tuttiSetDeviceKind(rank->rank ? tuttiDeviceHip : tuttiDeviceHost));
    REFUSED(ncclCommInitRank(&rank->comm, 2, job_id(rank->job), rank->rank),
            rank->rank ? ncclUnhandledCudaError : ncclRemoteError, "HIP was asked for");
    CHECK(rank->comm == NULL);
}

BODY(a_rank_with_a_bad_setting_tells_the_others)
{
    ncclUniqueId id = job_id(rank->job);
    if (rank->rank == 1)
        setenv("TUTTI_SIMD", "mmx", 1);
    REFUSED(ncclCommInitRank(&rank->comm, 3, id, rank->rank), rank->rank == 1 ? ncclInvalidArgument : ncclRemoteError,
            "TUTTI_SIMD is \"mmx\"");
    CHECK(rank->comm == NULL && (rank->rank == 1 || strstr(ncclGetLastError(NULL), "rank 1 (")));
    job_barrier(rank, 1);
}

BODY(a_forked_child_leaves_the_job_alone)
{
    int status;
    pid_t child = fork();
    if (child == 0) {
        REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "forked");
        OK(ncclCommDestroy(rank->comm));
        _exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(sum_over(rank, rank->comm, 1) == 2);
}

const struct test_case lifetime[] = {CASE(non_blocking, .nranks = 2, .unjoined = true),
                                     CASE(the_environment_overrides_blocking, .nranks = 1, .unjoined = true),
                                     CASE(abort_ends_a_background_init, .nranks = 1, .unjoined = true),
                                     CASE(abort_ends_a_blocking_init, .nranks = 1, .unjoined = true),
                                     CASE(abort_ends_a_call, .nranks = 2),
                                     CASE(abort_does_not_wait_for_an_open_group, .nranks = 2),
                                     CASE(abort_ends_a_split, .nranks = 2),
                                     CASE(a_stale_handle_is_refused, .nranks = 1),
                                     CASE(finalize_flushes, .nranks = 2, .host_streams = true),
                                     CASE(suspend_and_resume, .nranks = 2),
                                     CASE(scalable_init, .nranks = 3),
                                     CASE(a_rank_with_no_device_tells_the_others, .nranks = 2, .unjoined = true),
                                     CASE(a_rank_with_a_bad_setting_tells_the_others, .nranks = 3, .unjoined = true),
                                     CASE(a_forked_child_leaves_the_job_alone, .nranks = 2),
                                     {0}};
