/* Ranks that are late, stopped or wait on each other, and valid programs that look as if they might. */
#include "faults/scenario.h"
#include <signal.h>
#include <stdlib.h>

enum { LATE = 2, SMALL = 16, HALF = MEMORY_BYTES / 2 };

static ncclResult_t send_to(const struct rank *rank, int peer, size_t bytes)
{
    return ncclSend(memory_of(rank), bytes, ncclChar, peer, rank->comm, rank->stream);
}

static ncclResult_t receive_from(const struct rank *rank, int peer, size_t bytes)
{
    return ncclRecv(memory_of(rank) + HALF, bytes, ncclChar, peer, rank->comm, rank->stream);
}

static void come_late(struct rank *rank)
{
    for (int i = 0; i < 4; i++)
        MUST(rank, all_reduce(rank, SMALL));
    job_barrier(rank, 1);
    if (rank->rank == LATE) {
        output_await(named(rank->job, LATE));
        sleep_seconds(1); /* time for a second warning, which must not come */
    }
    expect_working(rank, rank->comm);
}

static void warned_once(const char *output)
{
    EXPECT_TEXT(NULL, output, "\"world\"", "operation 5, AllReduce count=1000", "its last call was operation 4");
    REQUIRE(NULL, occurrences(output, "has waited") == 1 && occurrences(output, ", pid ") == 1,
            "there must be one warning, which names one rank");
}

static void never_come(struct rank *rank)
{
    expect_working(rank, rank->comm);
    job_barrier(rank, 1);
    fault_begins(rank->job);
    if (rank->rank % 2 == 0)
        EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclTimeout, "operation 2, AllReduce", named(rank->job, 1),
                       named(rank->job, 3), "!rank 0 (", "!rank 2 (");
    job_barrier(rank, 1);
}

/* Rank 0 waits for rank 1, which has not made the call only because it waits for the late rank. */
static void late_behind_another(struct rank *rank)
{
    if (rank->rank != LATE)
        EXPECT_FAILURE(rank, outcome(rank, receive_from(rank, rank->rank + 1, SMALL)), ncclTimeout,
                       named(rank->job, LATE), "has made no call", "!rank 0 (", "!rank 1 (");
    job_barrier(rank, 1);
}

static void stop_midway(const struct job *job)
{
    cue_await(job, job->nranks);
    job_signal(job, LATE, SIGSTOP);
    fault_begins(job);
    cue_await(job, 2 * job->nranks - 1);
    job_signal(job, LATE, SIGKILL);
}

static void run_until_stopped(struct rank *rank)
{
    ncclResult_t result;
    for (int round = 0; (result = all_reduce(rank, variant_of(rank))) == ncclSuccess; round++)
        if (round == 2)
            cue_give(rank->job);
    EXPECT_FAILURE(rank, result, ncclTimeout, named(rank->job, LATE), "!rank 0 (", "!rank 1 (");
    cue_give(rank->job);
}

/* The recorder of the stopped rank looks like any waiting rank's. It has the larger part of a transfer left to do. */
static void wait_and_be_stopped(struct rank *rank)
{
    if (rank->rank == 0)
        setenv("TUTTI_TIMEOUT", "1.2", 1);
    rank_join(rank);
    if (rank->rank == LATE) {
        cue_give(rank->job);
        send_to(rank, 0, HALF);
    } else if (rank->rank == 0) {
        cue_await(rank->job, 1);
        sleep_seconds(0.1);
        job_signal(rank->job, LATE, SIGSTOP);
        ncclResult_t result = receive_from(rank, LATE, HALF);
        job_signal(rank->job, LATE, SIGCONT);
        EXPECT_FAILURE(rank, result, ncclTimeout, named(rank->job, LATE), "stopped");
    }
}

/* As Ctrl-Z and fg do. */
static void suspend_all(const struct job *job)
{
    cue_await(job, job->nranks);
    sleep_seconds(0.3);
    for (int rank = 0; rank < job->nranks; rank++)
        job_signal(job, rank, SIGSTOP);
    sleep_seconds(4.5);
    for (int rank = 0; rank < job->nranks; rank++)
        job_signal(job, rank, SIGCONT);
    sleep_seconds(0.3);
    cue_give(job);
}

static void wait_through_suspension(struct rank *rank)
{
    cue_give(rank->job);
    if (rank->rank == 0)
        cue_await(rank->job, rank->nranks + 1);
    expect_working(rank, rank->comm);
}

static void expect_deadlock(const struct rank *rank, ncclResult_t result, const char *call)
{
    EXPECT_FAILURE(rank, outcome(rank, result), ncclInvalidUsage, "wait on each other", call, named(rank->job, 0),
                   named(rank->job, 1));
}

static void all_receive_first(struct rank *rank)
{
    fault_begins(rank->job);
    expect_deadlock(rank, receive_from(rank, (rank->rank + 1) % rank->nranks, SMALL), "Recv count=16");
}

static void receive_against_collective(struct rank *rank)
{
    fault_begins(rank->job);
    expect_deadlock(rank, rank->rank == 1 ? receive_from(rank, 0, SMALL) : all_reduce(rank, SMALL),
                    "AllReduce count=16");
}

/* Whether a send ends before its receive begins depends on its size and its route, but a hang is never right. */
static void both_send_first(struct rank *rank)
{
    int peer = 1 - rank->rank;
    for (size_t bytes = 4;; bytes = MIN(8 * bytes, HALF)) {
        ncclResult_t result = ncclSuccess;
        for (int i = 0; i < (bytes == HALF ? 16 : 1) && result == ncclSuccess; i++)
            result = send_to(rank, peer, bytes);
        if (rank->stream && bytes == 4) {
            MUST(rank, result);
            job_barrier(rank, 1); /* so enqueueing did not wait for the receive */
        }
        for (int i = 0; i < (bytes == HALF ? 16 : 1) && result == ncclSuccess; i++)
            result = receive_from(rank, peer, bytes);
        if (outcome(rank, result) != ncclSuccess || bytes == HALF) {
            expect_deadlock(rank, result, "Send count=");
            return;
        }
    }
}

/* Ranks 0 and 1 have each sent what the other has yet to ask for, while both wait for a late rank. */
static void seem_to_wait_on_each_other(struct rank *rank)
{
    if (rank->rank == LATE) {
        sleep_seconds(3.5);
        MUST(rank, ncclGroupStart());
        MUST(rank, send_to(rank, 0, SMALL));
        MUST(rank, send_to(rank, 1, SMALL));
        MUST(rank, outcome(rank, ncclGroupEnd()));
        return;
    }
    MUST(rank, ncclGroupStart());
    MUST(rank, send_to(rank, 1 - rank->rank, SMALL));
    MUST(rank, receive_from(rank, LATE, SMALL));
    MUST(rank, ncclGroupEnd());
    MUST(rank, outcome(rank, receive_from(rank, 1 - rank->rank, SMALL)));
}

/* As above, but the sends are too large to end early, and the rest of each group ends at once. */
static void send_first_in_groups(struct rank *rank)
{
    MUST(rank, ncclGroupStart());
    if (rank->rank == LATE) {
        MUST(rank, send_to(rank, 0, SMALL));
        MUST(rank, send_to(rank, 1, SMALL));
        MUST(rank, outcome(rank, ncclGroupEnd()));
        return;
    }
    MUST(rank, send_to(rank, 1 - rank->rank, MEMORY_BYTES));
    MUST(rank, receive_from(rank, LATE, SMALL));
    expect_deadlock(rank, ncclGroupEnd(), "Send count=");
}

static void await_cue(void *job)
{
    cue_await(job, 1);
}

static void cue_after_warning(const struct job *job)
{
    output_await(named(job, 1));
    cue_give(job);
}

static void cue_later(const struct job *job)
{
    sleep_seconds(3);
    cue_give(job);
}

enum { ONE_STREAM, ALL_STREAMS };

/* Every rank has made the call, but a stream is held up by the application, as it is behind a cudaFree. */
static void hold_up_stream(struct rank *rank)
{
    expect_working(rank, rank->comm);
    if (rank->rank == 1 || variant_of(rank) == ALL_STREAMS)
        MUST(rank, runtime_stream_call(&rank->gpu, rank->stream, await_cue, (void *)rank->job));
    expect_working(rank, rank->comm);
}

static void warned_of_stream(const char *output)
{
    EXPECT_TEXT(NULL, output, "has not finished operation 2", "!rank 0 (");
}

static void late_to_replay(struct rank *rank)
{
    void *graph = capture_all_reduce(rank);
    job_barrier(rank, 1);
    if (rank->rank == 0)
        EXPECT_FAILURE(rank, outcome(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream)), ncclTimeout, "graph",
                       named(rank->job, 1));
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
}

/* Rank 0 waits for rank 1, and rank 2 for rank 3. Neither comes until both have been named. */
static void stall_twice(struct rank *rank)
{
    if (rank->rank % 2 == 0) {
        MUST(rank, outcome(rank, receive_from(rank, rank->rank + 1, SMALL)));
        return;
    }
    output_await(named(rank->job, 1));
    output_await(named(rank->job, 3));
    MUST(rank, outcome(rank, send_to(rank, rank->rank - 1, SMALL)));
}

static void warned_twice(const char *output)
{
    REQUIRE(NULL, occurrences(output, "has waited") == 2, "each stall must have one warning");
}

enum { BEHIND_LATE_RANK, BEHIND_DEADLOCK, QUEUED_CALLS = 3000 };

/* The calls that matter are far older than the ring of entries, and later ones would seem to meet them. */
static void stall_with_long_queue(struct rank *rank)
{
    bool deadlock = variant_of(rank) == BEHIND_DEADLOCK;
    if (rank->rank != LATE) {
        int other = 1 - rank->rank;
        ncclResult_t result = receive_from(rank, deadlock || rank->rank == 0 ? other : LATE, SMALL);
        result = result ?: send_to(rank, other, SMALL);
        for (int i = 0; i < QUEUED_CALLS && result == ncclSuccess; i++)
            result = ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, rank->comm, rank->stream);
        if (deadlock)
            expect_deadlock(rank, result, "transfer 1, Recv count=16");
        else
            EXPECT_FAILURE(rank, outcome(rank, result), ncclTimeout, "in transfer 1, Recv", named(rank->job, LATE),
                           "!rank 0 (", "!rank 1 (");
    }
    job_barrier(rank, 1);
}

enum { IN_INIT, IN_SPLIT };

static void set_up_through_suspension(struct rank *rank)
{
    if (variant_of(rank) == IN_SPLIT)
        rank_join(rank);
    cue_give(rank->job);
    if (rank->rank == 1)
        cue_await(rank->job, rank->nranks + 1);
    ncclComm_t child = NULL;
    if (variant_of(rank) == IN_SPLIT)
        MUST(rank, ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    else
        rank_join(rank);
    expect_working(rank, child ?: rank->comm);
    MUST(rank, ncclCommDestroy(child));
}

const struct scenario stall_scenarios[] = {
    {"suspended_in_init", 2, ON_HOST | UNJOINED, set_up_through_suspension, IN_INIT, "TUTTI_TIMEOUT=4", suspend_all},
    {"suspended_in_split", 2, ON_HOST | UNJOINED, set_up_through_suspension, IN_SPLIT, "TUTTI_TIMEOUT=4", suspend_all},
    {"late_twice", 4, ANYWHERE, stall_twice, 0, "TUTTI_WARN_AFTER=2", .check_output = warned_twice},
    {"late_with_long_queue", 3, ANYWHERE | HOST_STREAMS, stall_with_long_queue, BEHIND_LATE_RANK, "TUTTI_TIMEOUT=3"},
    {"deadlock_with_long_queue", 3, ANYWHERE | HOST_STREAMS, stall_with_long_queue, BEHIND_DEADLOCK},
    {"suspended_job", 2, ON_HOST | ACROSS_HOSTS, wait_through_suspension, 0, "TUTTI_TIMEOUT=4", suspend_all},
    {"no_deadlock", 3, ON_HOST | ACROSS_HOSTS, seem_to_wait_on_each_other},
    {"deadlock_in_groups", 3, ON_HOST | ON_GPU, send_first_in_groups, 0, "TUTTI_GPU_STAGING=128K"},
    {"stopped_small", 3, ANYWHERE, run_until_stopped, SMALL, "TUTTI_TIMEOUT=3", stop_midway},
    {"stopped_large", 3, ANYWHERE, run_until_stopped, 1 << 20, "TUTTI_TIMEOUT=3", stop_midway},
    {"stopped_while_waiting", 3, ON_HOST | UNJOINED, wait_and_be_stopped},
    {"late_warning", 4, ANYWHERE, come_late, 0, "TUTTI_WARN_AFTER=2", .check_output = warned_once},
    {"late_timeout", 4, ANYWHERE, never_come, 0, "TUTTI_TIMEOUT=2"},
    {"late_behind_another", 3, ANYWHERE, late_behind_another, 0, "TUTTI_TIMEOUT=2"},
    {"late_stream", 2, ON_GPU, hold_up_stream, ONE_STREAM, "TUTTI_WARN_AFTER=2", cue_after_warning, warned_of_stream},
    {"late_to_replay", 2, ON_GPU, late_to_replay, 0, "TUTTI_TIMEOUT=2"},
    {"all_streams_busy", 2, ON_GPU, hold_up_stream, ALL_STREAMS, "TUTTI_TIMEOUT=2", cue_later},
    {"deadlock_of_receives", 3, ANYWHERE, all_receive_first},
    {"deadlock_with_collective", 3, ANYWHERE, receive_against_collective},
    {"deadlock_of_sends", 2, ANYWHERE, both_send_first, 0, "TUTTI_GPU_STAGING=128K"},
    {"deadlock_of_queued_sends", 2, ON_HOST | HOST_STREAMS, both_send_first},
    {0},
};
