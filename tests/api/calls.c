/* What clients rely on in single calls. tests/matrix covers the types, operators and sizes. */
#include "api/cases.h"
#include <math.h>

BODY(empty_collectives_do_not_wait)
{
    /* Rank 1 starts only when rank 0 has finished. */
    if (rank->rank == 1)
        job_barrier(rank, 1);
    OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, rank->comm, NULL));
    OK(ncclBroadcast(NULL, NULL, 0, ncclFloat, 1, rank->comm, NULL));
    if (rank->rank == 0)
        job_barrier(rank, 1);
    OK(rank->rank ? ncclRecv(NULL, 0, ncclInt, 0, rank->comm, NULL) : ncclSend(NULL, 0, ncclInt, 1, rank->comm, NULL));
    CHECK(sum_over(rank, rank->comm, 1) == 2);
}

BODY(unused_buffers_may_be_null)
{
    bool root = rank->rank == 1;
    int mine = rank->rank + 1, one = 0, all[3] = {0};
    OK(ncclReduce(&mine, root ? &one : NULL, 1, ncclInt, ncclSum, 1, rank->comm, NULL));
    OK(ncclBroadcast(root ? &one : NULL, &one, 1, ncclInt, 1, rank->comm, NULL));
    CHECK(one == 6);
    OK(ncclGather(&mine, root ? all : NULL, 1, ncclInt, 1, rank->comm, NULL));
    OK(ncclScatter(root ? all : NULL, &one, 1, ncclInt, 1, rank->comm, NULL));
    CHECK(one == mine);
}

/* nccl-tests does this, and ignores the data. */
BODY(all_to_all_in_place_ends)
{
    enum { COUNT = 300000 };
    int *data = calloc((size_t)COUNT * rank->nranks, sizeof *data);
    OK(ncclAllToAll(data, data, COUNT, ncclInt, rank->comm, NULL));
    OK(ncclGroupStart());
    OK(ncclSend(data, COUNT, ncclInt, (rank->rank + 1) % 3, rank->comm, NULL));
    OK(ncclRecv(data, COUNT, ncclInt, (rank->rank + 2) % 3, rank->comm, NULL));
    OK(ncclGroupEnd());
    CHECK(sum_over(rank, rank->comm, 1) == 3);
    free(data);
}

BODY(copies_keep_nan_payloads)
{
    uint16_t mine = 0x7c01 + rank->rank, all[2];
    OK(ncclAllGather(&mine, all, 1, ncclHalf, rank->comm, NULL));
    CHECK(all[0] == 0x7c01 && all[1] == 0x7c02);
}

BODY(arithmetic_rules)
{
    float number = rank->rank ? NAN : 2, least, most;
    OK(ncclAllReduce(&number, &least, 1, ncclFloat, ncclMin, rank->comm, NULL));
    OK(ncclAllReduce(&number, &most, 1, ncclFloat, ncclMax, rank->comm, NULL));
    CHECK(least == 2 && most == 2);
    int8_t small[] = {rank->rank ? -3 : -4, 100};
    OK(ncclAllReduce(small, small, 2, ncclInt8, ncclAvg, rank->comm, NULL));
    CHECK(small[0] == -3 && small[1] == -28);
}

BODY(bitwise_operators)
{
    uint32_t mask = 0x100 | 3U << rank->rank, all, any, odd;
    OK(ncclAllReduce(&mask, &all, 1, ncclUint32, tuttiBitAnd, rank->comm, NULL));
    OK(ncclAllReduce(&mask, &any, 1, ncclUint32, tuttiBitOr, rank->comm, NULL));
    OK(ncclAllReduce(&mask, &odd, 1, ncclUint32, tuttiBitXor, rank->comm, NULL));
    CHECK(all == 0x100 && any == 0x11f && odd == 0x11);
}

BODY(premultiplied_sums)
{
    ncclComm_t comm = rank->comm, other;
    ncclRedOp_t now, later;
    int factor = rank->rank + 2, in = 10, by_now, by_later;
    OK(ncclRedOpCreatePreMulSum(&now, &factor, ncclInt, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&later, &factor, ncclInt, ncclScalarDevice, comm));
    CHECK(now >= ncclNumOps && later >= ncclNumOps);
    REFUSED(ncclAllReduce(&in, &by_now, 1, ncclFloat, now, comm, NULL), ncclInvalidArgument, "for int32, not float32");
    OK(ncclCommSplit(comm, 0, 0, &other, NULL));
    REFUSED(ncclAllReduce(&in, &by_now, 1, ncclInt, now, other, NULL), ncclInvalidArgument, "of this communicator");
    OK(ncclCommDestroy(other));

    OK(ncclGroupStart());
    OK(ncclAllReduce(&in, &by_now, 1, ncclInt, now, comm, NULL));
    OK(ncclAllReduce(&in, &by_later, 1, ncclInt, later, comm, NULL));
    OK(ncclRedOpDestroy(now, comm));
    OK(ncclRedOpDestroy(later, comm));
    factor = 7;
    OK(ncclGroupEnd());
    CHECK(by_now == 50 && by_later == 140);
    REFUSED(ncclRedOpDestroy(ncclSum, comm), ncclInvalidArgument, "not an operator made");
}

BODY(bias_is_each_ranks_own)
{
    float in = 1, bias = 10.0f * rank->rank, out;
    OK(ncclAllReduceWithBias(&in, &out, 1, ncclFloat, ncclSum, rank->comm, NULL, &bias));
    CHECK(out == 2 + bias);
}

BODY(uneven_shares)
{
    const size_t counts[] = {18, 19, 0, 36}, packed[] = {0, 18, 37, 37}, reversed[] = {55, 36, 36, 0};
    int all[73], own[36];
    for (int pass = 0; pass < 2; pass++) {
        const size_t *offsets = pass ? reversed : packed;
        for (int i = 0; i < 73; i++)
            all[i] = i + rank->rank;
        OK(tuttiReduceScatterv(all, own, counts, pass ? offsets : NULL, ncclInt, ncclSum, rank->comm, NULL));
        for (size_t i = 0; i < counts[rank->rank]; i++)
            CHECK(own[i] == 4 * (int)(offsets[rank->rank] + i) + 6);
        OK(tuttiAllGatherv(own, all, counts, pass ? offsets : NULL, ncclInt, rank->comm, NULL));
        for (int i = 0; i < 73; i++)
            CHECK(all[i] == 4 * i + 6);
    }
}

BODY(all_to_all_uneven)
{
    size_t send_counts[3], recv_counts[3], offsets[] = {0, 2, 4};
    int in[6], out[6] = {0};
    for (int peer = 0; peer < 3; peer++) {
        send_counts[peer] = peer;
        recv_counts[peer] = rank->rank;
        in[2 * peer] = in[2 * peer + 1] = 10 * rank->rank + peer;
    }
    OK(ncclAllToAllv(in, send_counts, offsets, out, recv_counts, offsets, ncclInt, rank->comm, NULL));
    for (int i = 0; i < 6; i++)
        CHECK(out[i] == (i % 2 < rank->rank ? 10 * (i / 2) + rank->rank : 0));
}

BODY(barrier_waits_for_all)
{
    static _Atomic int arrived;
    sleep_seconds(0.02 * rank->rank);
    arrived++;
    OK(tuttiBarrier(rank->comm, NULL));
    CHECK(arrived == rank->nranks);
}

BODY(streams_run_in_the_background)
{
    tuttiStream_t second;
    uint64_t mark;
    int value = 1;
    OK(tuttiHostStreamCreate(&second));
    if (rank->rank == 1)
        job_barrier(rank, 1);
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, rank->stream));
    OK(tuttiHostStreamMark(rank->stream, &mark));
    OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclProd, rank->comm, second));
    if (rank->rank == 0) {
        CHECK(tuttiHostStreamWait(rank->stream, mark, MILLISECOND) == ncclInProgress);
        job_barrier(rank, 1);
    }
    OK(tuttiHostStreamWait(rank->stream, mark, TUTTI_WAIT_FOREVER));
    REFUSED(tuttiHostStreamWait(rank->stream, mark + 1, 0), ncclInvalidArgument, "no mark");
    OK(tuttiHostStreamDestroy(second));
    CHECK(value == 4);
}

BODY(probes_see_a_message_and_leave_it)
{
    int peer = 1 - rank->rank, value = 0;
    REFUSED(tuttiProbe(2, rank->comm, 0), ncclInvalidArgument, "the peer is 2");
    REFUSED(tuttiProbe(peer, rank->comm, TUTTI_WAIT_FOREVER), ncclInvalidArgument, "more than a second");
    CHECK(tuttiProbe(peer, rank->comm, 5 * MILLISECOND) == ncclInProgress);
    job_barrier(rank, 1);
    for (int i = 1; i <= 20; i++) {
        if (rank->rank == 0) {
            OK(ncclSend(&i, 1, ncclInt, peer, rank->comm, rank->stream));
            OK(rank_wait(rank));
            continue;
        }
        while (tuttiProbe(peer, rank->comm, SECOND) == ncclInProgress)
            ;
        OK(tuttiProbe(peer, rank->comm, 0));
        OK(ncclRecv(&value, 1, ncclInt, peer, rank->comm, NULL));
        CHECK(value == i);
    }
    CHECK(tuttiProbe(peer, rank->comm, 0) == ncclInProgress);
}

/* Rank 0's second send could go at once, but must wait behind a call of its stream that writes its buffer. */
BODY(short_sends_keep_their_stream_s_order)
{
    int value = rank->rank + 1, got = 0;
    for (int i = 0; i < 2; i++) {
        if (rank->rank == 0) {
            OK(ncclSend(&value, 1, ncclInt, 1, rank->comm, rank->stream));
        } else {
            OK(ncclRecv(&got, 1, ncclInt, 0, rank->comm, NULL));
            CHECK(got == (i ? 3 : 1));
            if (i == 0)
                job_barrier(rank, 1);
        }
        if (i == 0)
            OK(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, rank->comm, rank->stream));
    }
    if (rank->rank == 0)
        job_barrier(rank, 1);
    OK(rank_wait(rank));
}

const struct test_case calls[] = {CASE(empty_collectives_do_not_wait, .nranks = 2),
                                  CASE(unused_buffers_may_be_null, .nranks = 3),
                                  CASE(all_to_all_in_place_ends, .nranks = 3),
                                  CASE(copies_keep_nan_payloads, .nranks = 2),
                                  CASE(arithmetic_rules, .nranks = 2),
                                  CASE(bitwise_operators, .nranks = 4),
                                  CASE(premultiplied_sums, .nranks = 2, .layout = AS_THREADS),
                                  CASE(bias_is_each_ranks_own, .nranks = 2),
                                  CASE(uneven_shares, .nranks = 4),
                                  CASE(all_to_all_uneven, .nranks = 3),
                                  CASE(barrier_waits_for_all, .nranks = 3, .layout = AS_THREADS),
                                  CASE(streams_run_in_the_background, .nranks = 2, .host_streams = true),
                                  CASE(probes_see_a_message_and_leave_it, .nranks = 2, .host_streams = true),
                                  CASE(short_sends_keep_their_stream_s_order, .nranks = 2, .host_streams = true),
                                  {0}};
