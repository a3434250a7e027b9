/* Groups that receive into memory that they also send, on the host and on GPUs. */
#include "api/cases.h"
#include "harness/random.h"

enum { LONG = 1500000, SHORT = 5000 };

static int number(const struct rank *rank, int owner, size_t at)
{
    return rank->nranks * (int)at + owner;
}

static struct buffer numbered(const struct rank *rank, size_t count)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(int));
    for (size_t i = 0; i < count; i++)
        ((int *)buffer.host)[i] = number(rank, rank->rank, i);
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

struct transfer {
    int from, to;
    size_t source, target, count;
};

enum { TRANSFERS = 6 };

/* The targets lie one after another, and the sources anywhere: often at their own target, or at another's. */
static size_t draw_transfers(uint64_t *seed, int nranks, struct transfer transfers[TRANSFERS])
{
    static const size_t counts[] = {0, 1, 37, SHORT, LONG / 12};
    size_t total = 1;
    for (struct transfer *transfer = transfers; transfer < transfers + TRANSFERS; transfer++) {
        transfer->from = (int)random_below(seed, nranks);
        transfer->to = (int)random_below(seed, nranks);
        transfer->count = counts[random_below(seed, COUNT_OF(counts))];
        transfer->target = total;
        total += transfer->count;
    }
    for (struct transfer *transfer = transfers; transfer < transfers + TRANSFERS; transfer++) {
        size_t last = total - transfer->count, aligned = transfers[random_below(seed, TRANSFERS)].target;
        transfer->source = random_one_in(seed, 2) ? MIN(aligned, last) : random_below(seed, last + 1);
    }
    return total;
}

/* All ranks draw the same transfers. Odd ranks issue their receives first. */
BODY(sends_carry_what_receives_overwrite)
{
    uint64_t seed = 3;
    for (int round = 0; round < 24; round++) {
        struct transfer transfers[TRANSFERS], *end = transfers + TRANSFERS;
        size_t total = draw_transfers(&seed, rank->nranks, transfers);
        struct buffer buffer = numbered(rank, total);
        int *words = (int *)buffer.device;
        job_barrier(rank, 1);
        sleep_seconds(rank->rank == round % rank->nranks ? 0.003 : 0);
        OK(ncclGroupStart());
        for (int pass = 0; pass < 2; pass++) {
            for (const struct transfer *each = transfers; each < end; each++) {
                if (pass == rank->rank % 2 && each->from == rank->rank)
                    OK(ncclSend(words + each->source, each->count, ncclInt, each->to, rank->comm, rank->stream));
                if (pass != rank->rank % 2 && each->to == rank->rank)
                    OK(ncclRecv(words + each->target, each->count, ncclInt, each->from, rank->comm, rank->stream));
            }
        }
        OK(ncclGroupEnd());
        buffer_download(rank, &buffer, buffer.bytes);
        OK(rank_wait(rank));
        job_barrier(rank, 1);
        for (const struct transfer *each = transfers; each < end; each++) {
            bool came = each->to == rank->rank;
            for (size_t i = 0; i < each->count; i++)
                CHECK(((int *)buffer.host)[each->target + i] ==
                      (came ? number(rank, each->from, each->source + i) : number(rank, rank->rank, each->target + i)));
        }
        buffer_free(rank, &buffer);
    }
}

/* As nccl-tests does in place. The second size needs more room, and the third none. */
BODY(one_buffer_goes_round_a_ring)
{
    static const size_t counts[] = {SHORT, LONG, LONG / 3};
    int n = rank->nranks, next = (rank->rank + 1) % n, previous = (rank->rank + n - 1) % n;
    struct buffer buffers[COUNT_OF(counts)];
    for (size_t i = 0; i < COUNT_OF(counts); i++)
        buffers[i] = numbered(rank, counts[i]);
    job_barrier(rank, 1);
    for (const struct buffer *buffer = buffers; buffer < buffers + COUNT_OF(counts); buffer++) {
        OK(ncclGroupStart());
        for (int twice = 0; twice < 2; twice++) {
            OK(ncclSend(buffer->device, buffer->bytes, ncclChar, next, rank->comm, rank->stream));
            OK(ncclRecv(buffer->device, buffer->bytes, ncclChar, previous, rank->comm, rank->stream));
        }
        OK(ncclGroupEnd());
        buffer_download(rank, buffer, buffer->bytes);
    }
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        for (size_t at = 0; at < counts[i]; at++)
            CHECK(((int *)buffers[i].host)[at] == number(rank, previous, at));
        buffer_free(rank, &buffers[i]);
    }
}

BODY(a_replayed_swap_sends_the_latest_data)
{
    struct buffer swapped = numbered(rank, LONG / 4);
    void *graph;
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    OK(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    OK(ncclGroupStart());
    exchange(rank, &swapped, &swapped);
    OK(ncclGroupEnd());
    OK(runtime_capture_end(&rank->gpu, rank->stream, &graph));
    for (int replay = 1; replay <= 2; replay++) {
        job_barrier(rank, 1);
        OK(runtime_graph_launch(&rank->gpu, graph, rank->stream));
        buffer_download(rank, &swapped, swapped.bytes);
        OK(rank_wait(rank));
        for (int i = 0; i < LONG / 4; i++)
            CHECK(((int *)swapped.host)[i] == number(rank, (rank->rank + replay) % 2, i));
    }
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
    buffer_free(rank, &swapped);
}

BODY(the_output_may_overlap_the_bias)
{
    struct buffer in = numbered(rank, LONG / 8), out = numbered(rank, LONG / 8 + 1);
    job_barrier(rank, 1);
    OK(ncclAllReduceWithBias(in.device, out.device, LONG / 8, ncclInt, ncclSum, rank->comm, rank->stream,
                             out.device + sizeof(int)));
    buffer_download(rank, &out, out.bytes);
    OK(rank_wait(rank));
    for (int i = 0; i < LONG / 8; i++)
        CHECK(((int *)out.host)[i] == number(rank, 0, i) + number(rank, 1, i) + number(rank, rank->rank, i + 1));
    job_barrier(rank, 1);
    buffer_free(rank, &in);
    buffer_free(rank, &out);
}

BODY(a_share_may_not_overwrite_a_later_input)
{
    int words[4] = {0};
    const size_t counts[] = {2, 2};
    if (rank->rank == 1)
        REFUSED(tuttiAllGatherv(words + 1, words, counts, NULL, ncclInt, rank->comm, NULL), ncclInvalidArgument,
                "the send buffer overlaps rank 0's share");
    else
        REFUSED(tuttiReduceScatterv(words, words + 2, counts, NULL, ncclInt, ncclSum, rank->comm, NULL),
                ncclInvalidArgument, "the receive buffer overlaps rank 1's share");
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
            CHECK(((int *)both.device)[i] == n * n * (int)(rank->rank * count + i) + n * (n - 1) / 2);
        buffer_free(rank, &both);
    }
}

const struct test_case swaps[] = {
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3),
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3, .layout = AS_THREADS),
    CASE(a_reduce_scatter_may_start_at_its_input, .devices = "host", .nranks = 3, .hosts = "2"),
    CASE(a_swap_waits_behind_other_sends, .nranks = 2),
    CASE(sends_carry_what_receives_overwrite, .nranks = 2),
    CASE(sends_carry_what_receives_overwrite, .nranks = 3, .hosts = "2", .host_streams = true),
    CASE(one_buffer_goes_round_a_ring, .nranks = 3),
    CASE(the_output_may_overlap_the_bias, .nranks = 2),
    CASE(a_share_may_not_overwrite_a_later_input, .devices = "host", .nranks = 2),
    {0}};

const struct test_case gpu_swaps[] = {
    CASE(sends_carry_what_receives_overwrite, .nranks = 2, .devices = "cuda,host"),
    CASE(sends_carry_what_receives_overwrite, .nranks = 2, .devices = "cuda"),
    CASE(sends_carry_what_receives_overwrite, .nranks = 2, .devices = "cuda", .layout = AS_THREADS),
    CASE(sends_carry_what_receives_overwrite, .nranks = 3, .devices = "cuda", .layout = AS_THREADS, .hosts = "2"),
    CASE(a_swap_waits_behind_other_sends, .nranks = 2, .devices = "cuda,host"),
    CASE(one_buffer_goes_round_a_ring, .nranks = 3, .devices = "cuda"),
    CASE(one_buffer_goes_round_a_ring, .nranks = 2, .devices = "cuda", .hosts = "1"),
    CASE(the_output_may_overlap_the_bias, .nranks = 2, .devices = "cuda"),
    CASE(the_output_may_overlap_the_bias, .nranks = 2, .devices = "cuda", .hosts = "1",
         .settings = "TUTTI_GPU_PATH=spin"),
    CASE(a_replayed_swap_sends_the_latest_data, .nranks = 2, .devices = "cuda"),
    CASE(a_replayed_swap_sends_the_latest_data, .nranks = 2, .devices = "cuda", .layout = AS_THREADS),
    {0}};
