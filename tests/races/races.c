/* Orders of events that a random test seldom meets, each forced by barriers outside the library. */
#include "harness/runner.h"
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void await_failure(const struct rank *rank, ncclComm_t comm)
{
    for (ncclResult_t state = ncclSuccess; state == ncclSuccess; sleep_seconds(0.01))
        MUST(rank, ncclCommGetAsyncError(comm, &state));
}

static ncclComm_t duplicate(const struct rank *rank)
{
    ncclComm_t copy;
    MUST(rank, ncclCommSplit(rank->comm, 0, rank->rank, &copy, NULL));
    return copy;
}

static ncclResult_t sum_on_both(ncclComm_t first, ncclComm_t second, int values[2], void *stream)
{
    ncclGroupStart();
    ncclAllReduce(&values[0], &values[0], 1, ncclInt32, ncclSum, first, stream);
    ncclAllReduce(&values[1], &values[1], 1, ncclInt32, ncclSum, second, stream);
    return ncclGroupEnd();
}

/* Rank 2 is in another call, and writes to shared memory after the root has and before rank 0 reads. Earlier calls
 * move the broadcast to the second lap of the slots. */
BODY(bystander_of_a_mismatch)
{
    enum { COUNT = 1024, LAP = 8 };
    static int data[3 * COUNT], spare[3 * COUNT];
    for (int i = 0; i < LAP; i++)
        MUST(rank, ncclAllReduce(spare, spare, COUNT / 4, ncclInt32, ncclSum, rank->comm, NULL));
    for (int i = 0; i < 3 * COUNT; i++)
        data[i] = rank->rank;
    job_barrier(rank, 1);
    ncclResult_t result = ncclSuccess;
    for (int turn = 0; turn < 3; turn++, job_barrier(rank, 1)) {
        if (turn == 0 && rank->rank == 1)
            result = ncclBroadcast(data, data, COUNT, ncclInt32, 1, rank->comm, NULL);
        if (turn == 1 && rank->rank == 2)
            result = ncclScatter(data, spare, COUNT / 4, ncclInt32, 2, rank->comm, NULL);
        if (turn == 2 && rank->rank == 0)
            result = ncclBroadcast(data, data, COUNT, ncclInt32, 1, rank->comm, NULL);
    }
    for (int i = 0; i < COUNT && rank->rank == 0 && result == ncclSuccess; i++)
        REQUIRE(rank, data[i] == 1, "success, but element %d is %d", i, data[i]);
    while (result == ncclSuccess) {
        sleep_seconds(0.01);
        MUST(rank, ncclCommGetAsyncError(rank->comm, &result));
    }
    REQUIRE(rank, result == ncclInvalidUsage, "the mismatch gave %s", ncclGetErrorString(result));
}

/* The ranks make a window and a sum in opposite orders, so only rank 1 offers its buffer for the sum. */
BODY(window_out_of_order)
{
    enum { COUNT = 256 * 1024 };
    int *data;
    ncclWindow_t window;
    MUST(rank, ncclMemAlloc((void **)&data, COUNT * sizeof *data));
    for (int i = 0; i < COUNT; i++)
        data[i] = 1;
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank->rank)
            MUST(rank, ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, rank->comm, rank->stream));
        else
            ncclCommWindowRegister(rank->comm, data, COUNT * sizeof *data, &window, 0);
    }
    ncclResult_t result = rank_wait(rank);
    REQUIRE(rank, result == ncclInvalidUsage, "the sum gave %d, and starts with %d", result, data[0]);
    MUST(rank, ncclMemFree(data));
}

/* Rank 1 never makes the calls. */
BODY(abort_one_of_a_queued_group)
{
    ncclComm_t other = duplicate(rank);
    int values[2] = {0};
    if (rank->rank == 0) {
        MUST(rank, sum_on_both(rank->comm, other, values, rank->stream));
        sleep_seconds(0.1);
        rank_doing(rank, "aborting");
        MUST(rank, ncclCommAbort(rank->comm));
        rank->comm = NULL;
    }
    job_barrier(rank, 1);
    MUST(rank, ncclCommAbort(other));
}

/* TSan cannot follow a thread that starts in the child of a threaded process. */
#ifndef __SANITIZE_THREAD__
static void use_a_new_stream(const struct rank *rank)
{
    ncclUniqueId id;
    ncclComm_t comm;
    tuttiStream_t stream;
    MUST(rank, ncclGetUniqueId(&id));
    MUST(rank, ncclCommInitRank(&comm, 1, id, 0));
    MUST(rank, tuttiHostStreamCreate(&stream));
    for (int i = 1, sum = 0; i <= 20; i++) {
        MUST(rank, ncclAllReduce(&i, &sum, 1, ncclInt32, ncclSum, comm, (void *)stream));
        MUST(rank, tuttiHostStreamSynchronize(stream));
        REQUIRE(rank, sum == i, "the sum is %d, not %d", sum, i);
    }
    MUST(rank, tuttiHostStreamDestroy(stream));
    MUST(rank, ncclCommDestroy(comm));
}

/* The parent's stream thread is asleep on a condition, which the child must not wait for it to leave. */
BODY(streams_after_fork)
{
    sleep_seconds(0.1);
    pid_t child = fork();
    if (child == 0) {
        alarm(20);
        use_a_new_stream(rank);
        REQUIRE(rank, tuttiHostStreamSynchronize(rank->stream) == ncclInvalidArgument, "it has its parent's stream");
        _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    REQUIRE(rank, status == 0, "the child ended with status %#x", status);
}
#endif

/* Ranks 2 and 3 die, and the survivors know of one. */
BODY(shrink_past_a_second_death)
{
    job_barrier(rank, 1);
    if (rank->rank >= 2) {
        job_signal(rank->job, rank->rank, SIGKILL);
        pause();
    }
    ncclComm_t child;
    await_failure(rank, rank->comm);
    rank_doing(rank, "shrinking");
    ncclResult_t result = ncclCommShrink(rank->comm, (int[]){3}, 1, &child, NULL, NCCL_SHRINK_ABORT);
    REQUIRE(rank, result == ncclRemoteError && strstr(ncclGetLastError(NULL), "rank 2"), "Shrink gave %d: %s", result,
            ncclGetLastError(NULL));
    MUST(rank, ncclCommShrink(rank->comm, (int[]){2, 3}, 2, &child, NULL, NCCL_SHRINK_ABORT));
    int one = 1, sum = 0;
    MUST(rank, ncclAllReduce(&one, &sum, 1, ncclInt32, ncclSum, child, NULL));
    REQUIRE(rank, sum == 2, "the sum is %d", sum);
    MUST(rank, ncclCommDestroy(child));
}

/* Rank 0 has started a group when one of its communicators fails, and rank 1 has not. Both then try again on the
 * other communicator, and neither may be paired with the group's call. */
BODY(retry_after_a_failed_group)
{
    ncclComm_t doomed = duplicate(rank);
    int values[2] = {1, 1};
    if (rank->rank == 1) {
        sleep_seconds(0.2);
        MUST(rank, ncclCommRevoke(doomed, NCCL_REVOKE_DEFAULT));
    }
    ncclResult_t result = sum_on_both(doomed, rank->comm, values, NULL);
    REQUIRE(rank,
            result == (rank->rank ? ncclInvalidUsage : ncclRemoteError) && strstr(ncclGetLastError(NULL), "revoked"),
            "the group gave %d: %s", result, ncclGetLastError(NULL));
    MUST(rank, ncclCommAbort(doomed));
    int ten = 10, sum = 0;
    result = ncclAllReduce(&ten, &sum, 1, ncclInt32, ncclSum, rank->comm, NULL);
    if (result == ncclSuccess)
        REQUIRE(rank, sum == 20, "success, but the sum is %d", sum);
    else
        REQUIRE(rank, result == ncclRemoteError && strstr(ncclGetLastError(NULL), "a group was dropped"),
                "the retry gave %d: %s", result, ncclGetLastError(NULL));
    if (result != ncclSuccess && rank->rank == 0)
        REQUIRE(rank, strstr(ncclGetLastError(NULL), "rank 1") && !strstr(ncclGetLastError(NULL), "This rank"),
                "rank 1 revoked, but rank 0 was told: %s", ncclGetLastError(NULL));
}

/* Frameworks abort as an ordinary way to end. */
BODY(abort_after_the_last_call)
{
    int value = 7;
    if (rank->rank == 0) {
        MUST(rank, ncclSend(&value, 1, ncclInt32, 1, rank->comm, NULL));
        MUST(rank, ncclCommAbort(rank->comm));
        rank->comm = NULL;
    }
    job_barrier(rank, 1);
    if (rank->rank == 1) {
        sleep_seconds(0.2);
        value = 0;
        MUST(rank, ncclRecv(&value, 1, ncclInt32, 0, rank->comm, NULL));
        REQUIRE(rank, value == 7, "it received %d", value);
        REQUIRE(rank, ncclRecv(&value, 1, ncclInt32, 0, rank->comm, NULL) == ncclRemoteError, "a second one came");
    }
}

static const struct test_case cases[] = {
    CASE(bystander_of_a_mismatch, .nranks = 3),
    CASE(window_out_of_order, .nranks = 2, .host_streams = true),
    CASE(abort_one_of_a_queued_group, .nranks = 2, .host_streams = true),
#ifndef __SANITIZE_THREAD__
    CASE(streams_after_fork, .nranks = 1, .host_streams = true),
#endif
    CASE(shrink_past_a_second_death, .nranks = 4),
    CASE(retry_after_a_failed_group, .nranks = 2),
    CASE(abort_after_the_last_call, .nranks = 2),
};

int main(int argc, char **argv)
{
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
