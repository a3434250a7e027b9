/* What the matrix leaves out, because it waits for its inputs: calls whose data the stream has only just written. */
#include "harness/runner.h"

enum { WORDS = 80000 };

static void expect_words(struct rank *rank, const struct buffer *buffer, uint32_t factor)
{
    buffer_download(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    for (uint32_t i = 0; i < WORDS; i++)
        CHECK(((uint32_t *)buffer->host)[i] == i * factor);
}

static void with_fresh_input(struct rank *rank, enum buffer_kind kind, void (*call)(struct rank *, char *, char *),
                             uint32_t factor)
{
    struct buffer input = buffer_alloc(rank, kind, WORDS * sizeof(uint32_t)),
                  output = buffer_alloc(rank, kind, input.bytes);
    ncclWindow_t windows[2] = {0};
    for (int i = 0; i < 2 && kind == BUFFER_MEM_ALLOC; i++)
        OK(ncclCommWindowRegister(rank->comm, i ? output.device : input.device, input.bytes, &windows[i], 0));
    for (uint32_t i = 0; i < WORDS; i++)
        ((uint32_t *)input.host)[i] = i;
    job_barrier(rank, 1);
    for (int round = 0; round < 2; round++) {
        buffer_upload(rank, &input, input.bytes);
        call(rank, input.device, output.device);
    }
    expect_words(rank, &output, factor);
    job_barrier(rank, 1);
    for (int i = 0; i < 2 && windows[i]; i++)
        OK(ncclCommWindowDeregister(rank->comm, windows[i]));
    buffer_free(rank, &input);
    buffer_free(rank, &output);
}

static void sum(struct rank *rank, char *input, char *output)
{
    OK(ncclAllReduce(input, output, WORDS, ncclUint32, ncclSum, rank->comm, rank->stream));
}

static void swap(struct rank *rank, char *input, char *output)
{
    OK(ncclGroupStart());
    OK(ncclSend(input, WORDS, ncclUint32, 1 - rank->rank, rank->comm, rank->stream));
    OK(ncclRecv(output, WORDS, ncclUint32, 1 - rank->rank, rank->comm, rank->stream));
    OK(ncclGroupEnd());
}

BODY(a_sum)
{
    with_fresh_input(rank, BUFFER_PLAIN, sum, 2);
}

BODY(a_swap)
{
    with_fresh_input(rank, BUFFER_PLAIN, swap, 1);
}

BODY(a_sum_of_windows)
{
    with_fresh_input(rank, BUFFER_MEM_ALLOC, sum, 2);
}

/* Nothing but the communicator orders calls on different streams. The first sum is held back, since the library skips
 * its wait for a call that the host has seen end, and the checker does not follow the host's reads. */
static void sum_on_two_streams(struct rank *rank, char *input, char *output)
{
    void *own = rank->stream, *other;
    struct buffer gate = buffer_alloc(rank, BUFFER_PINNED, sizeof(uint32_t));
    *(_Atomic uint32_t *)gate.device = 0;
    OK(runtime_stream_create(&rank->gpu, &other));
    OK(runtime_stream_values(&rank->gpu, own, &(struct stream_value){VALUE_WAIT_EQUAL, 1, gate.device}, 1));
    sum(rank, input, output);
    rank->stream = other;
    sum(rank, output, output);
    rank->stream = own;
    sum(rank, output, output);
    *(_Atomic uint32_t *)gate.device = 1;
    runtime_stream_destroy(&rank->gpu, other);
    buffer_free(rank, &gate);
}

BODY(sums_on_two_streams)
{
    with_fresh_input(rank, BUFFER_MANAGED, sum_on_two_streams, 8);
}

/* Several blocks make the sum of each row, and one of them normalises it. Whole numbers this small compress exactly. */
BODY(a_sum_with_a_norm)
{
    enum { WIDTH = 4096, MOST_ROWS = 9, FLOATS = MOST_ROWS * WIDTH };
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, (2 * FLOATS + WIDTH) * sizeof(float));
    float *values = (float *)buffer.host, *data = (float *)buffer.device, *residual = data + FLOATS;
    job_barrier(rank, 1);
    for (size_t rows = 1; rows <= MOST_ROWS; rows *= MOST_ROWS) {
        for (int i = 0; i < 2 * FLOATS + WIDTH; i++)
            values[i] = i < 2 * FLOATS ? 4.0F * (float)(1 + (i >= FLOATS)) : 5;
        buffer_upload(rank, &buffer, buffer.bytes);
        OK(tuttiAllReduceAddRMSNorm(data, data, residual, residual + FLOATS, rows, WIDTH, 0, ncclFloat, rank->comm,
                                    rank->stream));
        buffer_download(rank, &buffer, buffer.bytes);
        OK(rank_wait(rank));
        for (size_t i = 0; i < rows * WIDTH; i++)
            CHECK(values[i] == 5 && values[FLOATS + i] == 16);
    }
    job_barrier(rank, 1);
    buffer_free(rank, &buffer);
}

/* A graph counts signals with a kernel. */
BODY(a_put_in_a_graph)
{
    struct buffer from = buffer_alloc(rank, BUFFER_PLAIN, WORDS * sizeof(uint32_t)),
                  to = buffer_alloc(rank, BUFFER_MEM_ALLOC, from.bytes);
    int peer = 1 - rank->rank;
    ncclWindow_t window;
    void *graph;
    OK(ncclCommWindowRegister(rank->comm, to.device, to.bytes, &window, 0));
    for (uint32_t i = 0; i < WORDS; i++)
        ((uint32_t *)from.host)[i] = i;
    OK(runtime_capture_begin(&rank->gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    buffer_upload(rank, &from, from.bytes);
    OK(ncclPutSignal(from.device, WORDS, ncclUint32, peer, window, 0, 0, 0, 0, rank->comm, rank->stream));
    OK(ncclWaitSignal(1, &(ncclWaitSignalDesc_t){.opCnt = 1, .peer = peer}, rank->comm, rank->stream));
    OK(runtime_copy(&rank->gpu, from.device, to.device, to.bytes, rank->stream));
    OK(runtime_capture_end(&rank->gpu, rank->stream, &graph));
    job_barrier(rank, 1);
    OK(runtime_graph_launch(&rank->gpu, graph, rank->stream));
    expect_words(rank, &from, 1);
    job_barrier(rank, 1);
    runtime_graph_destroy(&rank->gpu, graph);
}

/* As PyTorch's expandable segments are: only its own GPU has access. */
BODY(a_sum_of_private_virtual_memory)
{
    const struct gpu_device *gpu = &rank->gpu;
    struct buffer plain = buffer_alloc(rank, BUFFER_PLAIN, WORDS * sizeof(uint32_t)), data = plain;
    physical_handle piece;
    size_t unit;
    OK(runtime_virtual_granularity(gpu, &unit));
    OK(runtime_virtual_reserve(gpu, unit, unit, (void **)&data.device));
    OK(runtime_virtual_create(gpu, unit, &piece));
    OK(runtime_virtual_map(gpu, data.device, unit, piece));
    for (uint32_t i = 0; i < WORDS; i++)
        ((uint32_t *)data.host)[i] = i;
    buffer_upload(rank, &data, data.bytes);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    sum(rank, data.device, data.device);
    expect_words(rank, &data, 2);
}

static void read_device_memory(struct rank *rank, int nranks)
{
    (void)nranks;
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, 1);
    buffer_upload(rank, &buffer, 1);
    OK(rank_wait(rank));
    (void)*(volatile char *)buffer.device;
}

static int must_fail(struct job *job)
{
    return job_run(job) != 1;
}

#define ON_TWO_GPUS(function, ...) CASE_ON(ON_GPU, function, .nranks = 2, .layout = AS_THREADS, __VA_ARGS__)

static const struct test_case cases[] = {
    ON_TWO_GPUS(a_sum),
    ON_TWO_GPUS(a_sum, .settings = "TUTTI_ALGO=ring NCCL_MAX_CTAS=1"),
    ON_TWO_GPUS(a_swap),
    ON_TWO_GPUS(a_swap, .settings = "NCCL_P2P_DISABLE=1 NCCL_MAX_CTAS=1"),
    ON_TWO_GPUS(a_swap, .settings = "TUTTI_GPU_PATH=turns"),
    ON_TWO_GPUS(a_sum_of_windows),
    ON_TWO_GPUS(a_sum_of_windows, .settings = "TUTTI_GPU_PATH=turns"),
    ON_TWO_GPUS(a_sum_with_a_norm),
    ON_TWO_GPUS(a_sum_with_a_norm, .settings = "NCCL_P2P_DISABLE=1 TUTTI_COMPRESS_FROM=1"),
    ON_TWO_GPUS(a_put_in_a_graph),
    ON_TWO_GPUS(sums_on_two_streams),
    ON_TWO_GPUS(a_sum_of_private_virtual_memory),
    {"the_host_cannot_read_device_memory", {.nranks = 1, .body = read_device_memory}, ON_GPU, must_fail},
};

int main(int argc, char **argv)
{
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
