/* Groups that send a buffer to a peer and receive into the same one, on the host and on GPUs. */
#include "api/cases.h"
#include "harness/random.h"

enum { LONG = 1500000, SHORT = 5000 };

static struct buffer numbered(const struct rank *rank, size_t count)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(int));
    for (size_t i = 0; i < count; i++)
        ((int *)buffer.host)[i] = 2 * (int)i + rank->rank;
    buffer_upload(rank, &buffer, buffer.bytes);
    return buffer;
}

static void exchange(const struct rank *rank, const struct buffer *out, const struct buffer *in)
{
    OK(ncclSend(out->device, out->bytes, ncclChar, !rank->rank, rank->comm, rank->stream));
    OK(ncclRecv(in->device, in->bytes, ncclChar, !rank->rank, rank->comm, rank->stream));
}

/* Rank 1's messages are all there before rank 0 starts, and rank 0's long send keeps its later one waiting. */
BODY(a_swap_waits_behind_other_sends)
{
    struct buffer out = numbered(rank, rank->rank ? 1 : LONG), in = numbered(rank, rank->rank ? LONG : 1);
    struct buffer word = numbered(rank, 1), other = numbered(rank, 1), swapped = numbered(rank, SHORT);
    for (int round = 0; round < 4; round++) {
        job_barrier(rank, 1);
        sleep_seconds(rank->rank ? 0 : 0.02);
        OK(ncclGroupStart());
        /* On the host these skip the queues. */
        for (int i = 0; i < round; i++)
            exchange(rank, &word, &other);
        exchange(rank, &out, &in);
        exchange(rank, &swapped, &swapped);
        OK(ncclGroupEnd());
        buffer_download(rank, &swapped, swapped.bytes);
        OK(rank_wait(rank));
        for (int i = 0; i < SHORT; i++)
            CHECK(((int *)swapped.host)[i] == 2 * i + (rank->rank + round + 1) % 2);
    }
    job_barrier(rank, 1);
    struct buffer *all[] = {&out, &in, &word, &other, &swapped};
    for (size_t i = 0; i < COUNT_OF(all); i++)
        buffer_free(rank, all[i]);
}

/* Both ranks draw the same row of transfers, each with its own buffer. */
BODY(swaps_mix_with_messages_that_go_one_way)
{
    enum { TRANSFERS = 5, SWAP = 2 };
    static const size_t counts[] = {1, SHORT, LONG / 4};
    uint64_t seed = 3;
    for (int round = 0; round < 40; round++) {
        struct buffer buffers[TRANSFERS];
        int senders[TRANSFERS];
        for (int i = 0; i < TRANSFERS; i++) {
            buffers[i] = numbered(rank, counts[random_below(&seed, COUNT_OF(counts))]);
            senders[i] = (int)random_below(&seed, SWAP + 1);
        }
        job_barrier(rank, 1);
        sleep_seconds(rank->rank == round % 2 ? 0.003 : 0);
        OK(ncclGroupStart());
        for (int i = 0; i < TRANSFERS; i++) {
            if (senders[i] != rank->rank)
                OK(ncclRecv(buffers[i].device, buffers[i].bytes, ncclChar, !rank->rank, rank->comm, rank->stream));
            if (senders[i] != !rank->rank)
                OK(ncclSend(buffers[i].device, buffers[i].bytes, ncclChar, !rank->rank, rank->comm, rank->stream));
        }
        OK(ncclGroupEnd());
        for (int i = 0; i < TRANSFERS; i++)
            buffer_download(rank, &buffers[i], buffers[i].bytes);
        OK(rank_wait(rank));
        job_barrier(rank, 1);
        for (int i = 0; i < TRANSFERS; i++) {
            int from = senders[i] == SWAP ? !rank->rank : senders[i];
            for (size_t at = 0; at < buffers[i].bytes / sizeof(int); at++)
                CHECK(((int *)buffers[i].host)[at] == 2 * (int)at + from);
            buffer_free(rank, &buffers[i]);
        }
    }
}

/* As a benchmark may. Each word may end as either rank's, but the group must end. */
BODY(one_buffer_is_swapped_many_times)
{
    struct buffer swapped = numbered(rank, LONG);
    job_barrier(rank, 1);
    OK(ncclGroupStart());
    for (int i = 0; i < 4; i++)
        exchange(rank, &swapped, &swapped);
    OK(ncclGroupEnd());
    buffer_download(rank, &swapped, swapped.bytes);
    OK(rank_wait(rank));
    for (int i = 0; i < LONG; i++)
        CHECK(((int *)swapped.host)[i] / 2 == i);
    job_barrier(rank, 1);
    buffer_free(rank, &swapped);
}

BODY(a_reduce_scatter_may_start_at_its_input)
{
    static const size_t counts[] = {1, SHORT, LONG / 3};
    int n = rank->nranks;
    for (int way = 0; way < 6; way++) {
        size_t count = counts[way % 3];
        struct buffer both = numbered(rank, count * n);
        OK(ncclGroupStart());
        OK(ncclReduceScatter(both.device, both.device, count, ncclInt, ncclSum, rank->comm, rank->stream));
        if (way >= 3) /* so that it does not skip the queues */
            OK(tuttiBarrier(rank->comm, rank->stream));
        OK(ncclGroupEnd());
        OK(rank_wait(rank));
        for (size_t i = 0; i < count; i++)
            CHECK(((int *)both.device)[i] == 2 * n * (int)(rank->rank * count + i) + n * (n - 1) / 2);
        buffer_free(rank, &both);
    }
}

const struct test_case swaps[] = {
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3),
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3, .layout = AS_THREADS),
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3, .hosts = "2"),
    CASE(a_swap_waits_behind_other_sends, .nranks = 2),
    CASE(swaps_mix_with_messages_that_go_one_way, .nranks = 2),
    CASE(one_buffer_is_swapped_many_times, .nranks = 2),
    {0}};

/* Between the GPU ranks of one host a swap must end, but its data is undefined. */
const struct test_case gpu_swaps[] = {
    CASE(swaps_mix_with_messages_that_go_one_way, .nranks = 2, .devices = "cuda,host"),
    CASE(swaps_mix_with_messages_that_go_one_way, .nranks = 2, .devices = "cuda", .hosts = "1"),
    CASE(a_swap_waits_behind_other_sends, .nranks = 2, .devices = "cuda,host"),
    CASE(one_buffer_is_swapped_many_times, .nranks = 2, .devices = "cuda,host"),
    CASE(one_buffer_is_swapped_many_times, .nranks = 2, .devices = "cuda", .hosts = "1"),
    CASE(one_buffer_is_swapped_many_times, .nranks = 2, .devices = "cuda"),
    CASE(one_buffer_is_swapped_many_times, .nranks = 2, .devices = "cuda", .layout = AS_THREADS),
    {0}};
