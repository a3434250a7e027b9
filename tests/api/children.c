/* Split, shrink and grow. */
#include "api/cases.h"
#include <signal.h>

BODY(split_by_color_and_key)
{
    const int colors[] = {1684518034, -7, 1684518034, NCCL_SPLIT_NOCOLOR, 1684518034}, keys[] = {5, 0, -1, 0, 5};
    const int seats[] = {1, 0, 0, -1, 2}, sizes[] = {3, 1, 3, 0, 3}, sums[] = {6, 1, 6, 0, 6};
    ncclComm_t child = rank->comm, twin;
    OK(ncclCommSplit(rank->comm, colors[rank->rank], keys[rank->rank], &child, NULL));
    OK(ncclCommSplit(rank->comm, colors[rank->rank], keys[rank->rank], &twin, NULL));
    OK(ncclCommDestroy(rank->comm));
    rank->comm = child;
    CHECK(!child == !sizes[rank->rank]);
    if (child) {
        expect_seat(rank, child, seats[rank->rank], sizes[rank->rank]);
        CHECK(sum_over(rank, child, rank->rank) == sums[rank->rank] && sum_over(rank, twin, 1) == sizes[rank->rank]);
    }
    OK(ncclCommDestroy(twin));
}

/* As PyTorch does it: poll the parent, and then read the child. */
BODY(non_blocking_split_is_inherited)
{
    ncclComm_t child, grandchild;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&rank->comm, 2, job_id(rank->job), rank->rank, &config) == ncclInProgress);
    CHECK(ncclCommSplit(rank->comm, 0, -rank->rank, &child, NULL) == ncclInProgress);
    CHECK(settle(rank, rank->comm) == ncclSuccess && child);
    CHECK(ncclCommSplit(child, 0, 0, &grandchild, NULL) == ncclInProgress);
    CHECK(settle(rank, child) == ncclSuccess && sum_over(rank, grandchild, 1) == 2);
    expect_seat(rank, grandchild, 1 - rank->rank, 2);
    OK(ncclCommDestroy(grandchild));
    OK(ncclCommDestroy(child));
}

BODY(shrinks_need_only_those_who_stay)
{
    const int leavers[] = {0, 2, 0};
    for (size_t i = 0; i < COUNT_OF(leavers); i++) {
        int leaver = leavers[i];
        ncclComm_t child;
        if (rank->rank == leaver)
            continue;
        OK(ncclCommShrink(rank->comm, &leaver, 1, &child, NULL, NCCL_SHRINK_DEFAULT));
        expect_seat(rank, child, rank->rank - (rank->rank > leaver), 2);
        CHECK(sum_over(rank, child, rank->rank) == 3 - leaver);
        OK(ncclCommDestroy(child));
    }
    CHECK(sum_over(rank, rank->comm, 1) == 3);
}

BODY(shrink_after_a_death)
{
    int dead = 0;
    ncclComm_t child;
    job_barrier(rank, 1);
    if (rank->rank == dead)
        job_signal(rank->job, dead, SIGKILL);
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclRemoteError, "rank 0");
    OK(ncclCommShrink(rank->comm, &dead, 1, &child, NULL, NCCL_SHRINK_ABORT));
    /* PyTorch polls the parent here, and gives up on any error. */
    CHECK(settle(rank, rank->comm) == ncclSuccess);
    OK(ncclCommAbort(rank->comm));
    rank->comm = child;
    CHECK(sum_over(rank, child, rank->rank) == 3);
}

BODY(split_after_revoke)
{
    ncclComm_t child;
    int value = 0;
    OK(ncclRecv(&value, 1, ncclInt, (rank->rank + 1) % 3, rank->comm, rank->stream));
    job_barrier(rank, 1);
    OK(ncclCommRevoke(rank->comm, NCCL_REVOKE_DEFAULT));
    REFUSED(tuttiHostStreamSynchronize(rank->stream), ncclRemoteError, "has revoked the communicator");
    CHECK(settle(rank, rank->comm) == ncclSuccess);
    REFUSED(tuttiBarrier(rank->comm, NULL), ncclInvalidUsage, "revoked");
    REFUSED(ncclCommFinalize(rank->comm), ncclInvalidArgument, "revoked");
    REFUSED(ncclCommRevoke(rank->comm, 0), ncclInvalidArgument, "already revoked");
    OK(ncclCommSplit(rank->comm, rank->rank / 2, 0, &child, NULL));
    CHECK(sum_over(rank, child, 1) == (rank->rank < 2 ? 2 : 1));
    OK(ncclCommDestroy(child));
}

BODY(grow_twice_from_one_parent)
{
    ncclComm_t members;
    OK(ncclCommSplit(rank->comm, rank->rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &members, NULL));
    for (int maker = 0; maker < 2; maker++) {
        ncclComm_t grown;
        ncclUniqueId id;
        if (rank->rank == maker)
            OK(ncclCommGetUniqueId(members, &id));
        OK(ncclBcast(&id, sizeof id, ncclChar, maker, rank->comm, NULL));
        /* The newcomers are first once, and last once. */
        sleep_seconds((rank->rank < 2) == maker ? 0.03 : 0);
        OK(members ? ncclCommGrow(members, 4, rank->rank == maker ? &id : NULL, -1, &grown, NULL)
                   : ncclCommGrow(NULL, 4, &id, rank->rank, &grown, NULL));
        expect_seat(rank, grown, rank->rank, 4);
        CHECK(sum_over(rank, grown, rank->rank) == 6);
        OK(ncclCommDestroy(grown));
    }
    OK(ncclCommDestroy(members));
}

BODY(a_member_that_dies_ends_a_grow)
{
    ncclComm_t grown;
    job_barrier(rank, 1);
    if (rank->rank == 1)
        job_signal(rank->job, 1, SIGKILL);
    REFUSED(ncclCommGrow(rank->comm, 3, NULL, -1, &grown, NULL), ncclRemoteError, "rank 1");
    CHECK(grown == NULL);
}

BODY(revoke_ends_a_background_grow)
{
    ncclComm_t grown;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    CHECK(ncclCommInitRankConfig(&rank->comm, 1, job_id(rank->job), 0, &config) == ncclInProgress);
    CHECK(ncclCommGrow(rank->comm, 2, NULL, -1, &grown, NULL) == ncclInProgress);
    CHECK(ncclCommRevoke(rank->comm, 0) == ncclInProgress);
    CHECK(settle(rank, rank->comm) == ncclSuccess && grown == NULL);
}

const struct test_case children[] = {CASE(split_by_color_and_key, .nranks = 5),
                                     CASE(split_by_color_and_key, .nranks = 5, .layout = AS_THREADS, .hosts = "2"),
                                     CASE(non_blocking_split_is_inherited, .nranks = 2, .unjoined = true),
                                     CASE(shrinks_need_only_those_who_stay, .nranks = 3),
                                     CASE(shrink_after_a_death, .nranks = 3),
                                     CASE(split_after_revoke, .nranks = 3, .host_streams = true),
                                     CASE(grow_twice_from_one_parent, .nranks = 4),
                                     CASE(grow_twice_from_one_parent, .nranks = 4, .hosts = "1"),
                                     CASE(revoke_ends_a_background_grow, .nranks = 1, .unjoined = true),
                                     CASE(a_member_that_dies_ends_a_grow, .nranks = 2),
                                     {0}};
