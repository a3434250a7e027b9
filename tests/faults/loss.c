/* Ranks that die, leave or abort. */
#include "faults/scenario.h"
#include <signal.h>
#include <stdlib.h>
#include <unistd.h>

enum { VICTIM = 2, SMALL = 16, LARGE = 1 << 20 };

static ncclResult_t reduce_until_failure(const struct rank *rank, size_t count)
{
    for (int round = 0;; round++) {
        ncclResult_t result = all_reduce(rank, count);
        if (result != ncclSuccess)
            return result;
        if (round == 2)
            cue_give(rank->job);
    }
}

static void kill_victim(const struct job *job)
{
    cue_await(job, job->nranks);
    fault_begins(job);
    job_signal(job, VICTIM, SIGKILL);
}

static void outlive(struct rank *rank)
{
    EXPECT_FAILURE(rank, reduce_until_failure(rank, variant_of(rank)), ncclRemoteError, named(rank->job, VICTIM));
    EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, named(rank->job, VICTIM));
}

/* Like a data loader, the child holds copies of all the victim's descriptors until the survivors are done. */
static void outlive_parent(struct rank *rank)
{
    if (rank->rank == VICTIM && fork() == 0) {
        alarm(60);
        cue_await(rank->job, 2 * rank->nranks - 1);
        _exit(0);
    }
    outlive(rank);
    cue_give(rank->job);
}

static void child_exits(struct rank *rank)
{
    if (fork() == 0)
        exit(0);
    sleep_seconds(0.5);
    expect_working(rank, rank->comm);
}

static void idle_survivor(struct rank *rank)
{
    cue_give(rank->job);
    EXPECT_FAILURE(rank, await_failure(rank, ncclSuccess), ncclRemoteError, named(rank->job, VICTIM));
}

static void stop_victim(const struct job *job)
{
    cue_await(job, job->nranks);
    job_signal(job, VICTIM, SIGSTOP);
    cue_give(job);
    cue_await(job, 2 * job->nranks);
    job_signal(job, VICTIM, SIGKILL);
}

static void destroy_beside_stopped(struct rank *rank)
{
    expect_working(rank, rank->comm);
    cue_give(rank->job);
    cue_await(rank->job, rank->nranks + 1 + (rank->rank == VICTIM ? rank->nranks : 0));
    MUST(rank, ncclCommDestroy(rank->comm));
    rank->comm = NULL;
    cue_give(rank->job);
}

static void shrink_and_go_on(struct rank *rank)
{
    outlive(rank);
    ncclComm_t survivors;
    MUST(rank, ncclCommShrink(rank->comm, (int[]){VICTIM}, 1, &survivors, NULL, NCCL_SHRINK_ABORT));
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = survivors;
    expect_working(rank, survivors);
}

enum { BY_DESTROY, BY_EXIT };

static void leave(struct rank *rank)
{
    if (variant_of(rank) == BY_EXIT)
        exit(0);
    MUST(rank, ncclCommDestroy(rank->comm));
    rank->comm = NULL;
}

static void leave_too_soon(struct rank *rank)
{
    expect_working(rank, rank->comm);
    job_barrier(rank, 1);
    if (rank->rank == VICTIM) {
        fault_begins(rank->job);
        leave(rank);
        return;
    }
    EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, named(rank->job, VICTIM), "left");
}

/* Rank 1 has no communicator with the victim, so only rank 0 can tell it who was at fault. */
static void leave_after_failure(struct rank *rank)
{
    ncclComm_t pair, world = rank->comm;
    MUST(rank, ncclCommSplit(world, rank->rank == VICTIM ? NCCL_SPLIT_NOCOLOR : 0, 0, &pair, NULL));
    expect_working(rank, world);
    if (rank->rank == 1) {
        MUST(rank, ncclCommDestroy(world));
        rank->comm = pair;
        cue_give(rank->job);
        EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, "left", named(rank->job, VICTIM), "has died");
        return;
    }
    idle_survivor(rank);
    if (variant_of(rank) == BY_EXIT)
        exit(0);
    MUST(rank, ncclCommAbort(pair));
}

static void leave_before_sending(struct rank *rank)
{
    if (rank->rank == VICTIM) {
        fault_begins(rank->job);
        leave(rank);
    } else if (rank->rank == 0) {
        ncclResult_t result = ncclRecv(memory_of(rank), SMALL, ncclFloat, VICTIM, rank->comm, rank->stream);
        EXPECT_FAILURE(rank, outcome(rank, result), ncclRemoteError, named(rank->job, VICTIM), "left");
    }
}

/* Rank 0's group is stuck on rank 1 well after the leaver has done its part of it. */
static void leave_when_done(struct rank *rank)
{
    char *memory = memory_of(rank);
    if (rank->rank == 0) {
        MUST(rank, ncclGroupStart());
        MUST(rank, ncclRecv(memory, SMALL, ncclFloat, 1, rank->comm, rank->stream));
        MUST(rank, ncclRecv(memory + LARGE, SMALL, ncclFloat, VICTIM, rank->comm, rank->stream));
        MUST(rank, outcome(rank, ncclGroupEnd()));
        return;
    }
    sleep_seconds(rank->rank == VICTIM ? 0 : 1.2);
    MUST(rank, outcome(rank, ncclSend(memory, SMALL, ncclFloat, 0, rank->comm, rank->stream)));
    if (rank->rank == VICTIM)
        leave(rank);
}

static void *abort_soon(void *argument)
{
    const struct rank *rank = argument;
    sleep_seconds(0.3);
    fault_begins(rank->job);
    MUST(rank, ncclCommAbort(rank->comm));
    return NULL;
}

/* The victim never makes the call, so ranks 0 and 1 are in the middle of it. */
static void abort_from_thread(struct rank *rank)
{
    expect_working(rank, rank->comm);
    job_barrier(rank, 1);
    char *memory = memory_of(rank);
    if (rank->rank == 0) {
        pthread_t thread;
        REQUIRE(rank, pthread_create(&thread, NULL, abort_soon, rank) == 0, "cannot start a thread");
        ncclResult_t result =
            ncclAllReduce(memory, memory, variant_of(rank), ncclFloat, ncclSum, rank->comm, rank->stream);
        pthread_join(thread, NULL);
        rank->comm = NULL;
        /* On a GPU the call was only enqueued, and its stream must drain. */
        if (rank->gpu.kind == DEVICE_HOST)
            EXPECT_FAILURE(rank, result, ncclRemoteError, "This rank has aborted");
        else
            MUST(rank, outcome(rank, result));
    } else if (rank->rank == 1) {
        EXPECT_FAILURE(rank, all_reduce(rank, variant_of(rank)), ncclRemoteError, named(rank->job, 0), "aborted");
    }
    job_barrier(rank, 1);
}

enum { FIRST_TO_LAST, LAST_TO_FIRST, IN_A_GROUP };

/* Both communicators have a call that rank 1 never makes, on one stream. */
static void abort_two(struct rank *rank)
{
    ncclComm_t comms[2] = {rank->comm};
    MUST(rank, ncclCommSplit(rank->comm, 0, rank->rank, &comms[1], NULL));
    expect_working(rank, comms[0]);
    expect_working(rank, comms[1]);
    job_barrier(rank, 1);
    char *memory = memory_of(rank);
    for (int i = 0; i < 2 && rank->rank == 0; i++)
        MUST(rank, ncclAllReduce(memory, memory, SMALL, ncclFloat, ncclSum, comms[i], rank->stream));
    if (rank->rank == 0)
        sleep_seconds(0.1);
    else
        cue_await(rank->job, 1);

    if (variant_of(rank) == IN_A_GROUP)
        MUST(rank, ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        rank_doing(rank, "in abort %d", i + 1);
        MUST(rank, ncclCommAbort(comms[variant_of(rank) == LAST_TO_FIRST ? 1 - i : i]));
    }
    if (variant_of(rank) == IN_A_GROUP)
        MUST(rank, ncclGroupEnd());
    rank->comm = NULL;
    rank_doing(rank, "waiting for its stream to drain");
    rank_wait(rank);
    cue_give(rank->job);
}

static void abort_inside_group(struct rank *rank)
{
    if (rank->rank == 1) {
        EXPECT_FAILURE(rank, all_reduce(rank, SMALL), ncclRemoteError, named(rank->job, 0), "aborted");
        return;
    }
    char *memory = memory_of(rank);
    MUST(rank, ncclGroupStart());
    MUST(rank, ncclRecv(memory, SMALL, ncclFloat, 1, rank->comm, rank->stream));
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
    outcome(rank, ncclGroupEnd());
}

static void abort_during_init(struct rank *rank)
{
    if (rank->rank == VICTIM)
        return;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclResult_t result = ncclCommInitRankConfig(&rank->comm, rank->nranks, job_id(rank->job), rank->rank, &config);
    REQUIRE(rank, result == ncclInProgress, "a non-blocking init gave \"%s\"", ncclGetErrorString(result));
    sleep_seconds(0.2);
    MUST(rank, ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

enum { DESTROY_IDLE, ABORT_IDLE, ABORT_STUCK };

static void close_before_graph(struct rank *rank)
{
    void *graph = capture_all_reduce(rank);
    MUST(rank, outcome(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream)));
    job_barrier(rank, 1);
    if (variant_of(rank) == ABORT_STUCK && rank->rank == 0)
        MUST(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream));
    else if (variant_of(rank) == ABORT_STUCK)
        cue_await(rank->job, 1);
    sleep_seconds(0.05);
    MUST(rank, (variant_of(rank) == DESTROY_IDLE ? ncclCommDestroy : ncclCommAbort)(rank->comm));
    rank->comm = NULL;
    MUST(rank, rank_wait(rank));
    cue_give(rank->job);
    runtime_graph_destroy(&rank->gpu, graph);
}

static void leave_before_replay(struct rank *rank)
{
    void *graph = capture_all_reduce(rank);
    job_barrier(rank, 1);
    fault_begins(rank->job);
    if (rank->rank == VICTIM)
        leave(rank);
    else
        EXPECT_FAILURE(rank, outcome(rank, runtime_graph_launch(&rank->gpu, graph, rank->stream)), ncclRemoteError,
                       named(rank->job, VICTIM), "left");
    runtime_graph_destroy(&rank->gpu, graph);
}

/* The receive from the leaver is the first of more calls than the recorder holds. */
static void leave_large_group(struct rank *rank)
{
    if (rank->rank == VICTIM)
        leave(rank);
    if (rank->rank != 0)
        return;
    char *memory = memory_of(rank);
    MUST(rank, ncclGroupStart());
    MUST(rank, ncclRecv(memory + LARGE, SMALL, ncclFloat, VICTIM, rank->comm, rank->stream));
    for (int i = 0; i < 600; i++) {
        MUST(rank, ncclSend(memory, 1, ncclChar, 0, rank->comm, rank->stream));
        MUST(rank, ncclRecv(memory + 1 + i, 1, ncclChar, 0, rank->comm, rank->stream));
    }
    EXPECT_FAILURE(rank, outcome(rank, ncclGroupEnd()), ncclRemoteError, named(rank->job, VICTIM), "left");
}

/* The victim exits while far more of its calls are pending than the ring of entries holds. */
static void exit_with_long_queue(struct rank *rank)
{
    char *memory = memory_of(rank);
    ncclResult_t result = ncclSuccess;
    cue_await(rank->job, rank->rank != VICTIM);
    sleep_seconds(rank->rank == VICTIM ? 0 : 0.3);
    for (int i = 0; i < 3000 && result == ncclSuccess; i++)
        result = ncclAllReduce(memory, memory, SMALL, ncclFloat, ncclSum, rank->comm, rank->stream);
    if (rank->rank == VICTIM) {
        cue_give(rank->job);
        exit(0);
    }
    EXPECT_FAILURE(rank, outcome(rank, result), ncclRemoteError, named(rank->job, VICTIM), "left");
}

const struct scenario loss_scenarios[] = {
    {"kill_small", 3, ANYWHERE, outlive, SMALL, .supervise = kill_victim},
    {"kill_large", 4, ANYWHERE, outlive, LARGE, .supervise = kill_victim},
    {"kill_with_child", 3, ANYWHERE, outlive_parent, SMALL, .supervise = kill_victim},
    {"kill_while_idle", 3, ANYWHERE, idle_survivor, .supervise = kill_victim},
    {"kill_then_shrink", 4, ANYWHERE, shrink_and_go_on, SMALL, .supervise = kill_victim},
    {"child_exits", 2, ON_HOST | ACROSS_HOSTS, child_exits},
    {"destroy_beside_stopped", 3, ANYWHERE, destroy_beside_stopped, .supervise = stop_victim},
    {"leave_too_soon", 3, ANYWHERE, leave_too_soon, BY_DESTROY},
    {"leave_too_soon_by_exit", 3, ANYWHERE, leave_too_soon, BY_EXIT},
    {"leave_after_failure", 3, ANYWHERE, leave_after_failure, BY_DESTROY, .supervise = kill_victim},
    {"exit_after_failure", 3, ANYWHERE, leave_after_failure, BY_EXIT, .supervise = kill_victim},
    {"leave_before_sending", 3, ANYWHERE, leave_before_sending, BY_DESTROY},
    {"leave_before_replay", 3, ON_GPU, leave_before_replay, BY_DESTROY},
    {"leave_large_group", 3, ON_HOST | ON_GPU, leave_large_group, BY_DESTROY},
    {"leave_long_queue", 3, ON_HOST | ACROSS_HOSTS | HOST_STREAMS, exit_with_long_queue},
    {"leave_when_done", 3, ANYWHERE, leave_when_done, BY_DESTROY},
    {"leave_when_done_by_exit", 3, ANYWHERE, leave_when_done, BY_EXIT},
    {"abort_small", 3, ANYWHERE, abort_from_thread, SMALL},
    {"abort_large", 3, ANYWHERE, abort_from_thread, LARGE},
    {"abort_among_threads", 3, ON_HOST | ON_GPU | THREADS, abort_from_thread, SMALL},
    {"abort_two_in_order", 2, ANYWHERE | HOST_STREAMS, abort_two, FIRST_TO_LAST},
    {"abort_two_in_reverse", 2, ANYWHERE | HOST_STREAMS, abort_two, LAST_TO_FIRST},
    {"abort_two_in_group", 2, ON_HOST | ON_GPU | HOST_STREAMS, abort_two, IN_A_GROUP},
    {"abort_inside_group", 2, ON_HOST | ON_GPU, abort_inside_group},
    {"abort_during_init", 3, ANYWHERE | UNJOINED, abort_during_init},
    {"destroy_before_graph", 2, ON_GPU, close_before_graph, DESTROY_IDLE},
    {"abort_before_graph", 2, ON_GPU, close_before_graph, ABORT_IDLE},
    {"abort_stuck_graph", 2, ON_GPU, close_before_graph, ABORT_STUCK},
    {0},
};
