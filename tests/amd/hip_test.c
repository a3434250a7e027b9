/* Where releases of HIP do not behave as CUDA does. */
#include "harness/runner.h"
#include <tutti_device.h>

enum { WORDS = 20000 };

static struct buffer ones(struct rank *rank, enum buffer_kind kind, size_t bytes)
{
    struct buffer buffer = buffer_alloc(rank, kind, bytes);
    for (int i = 0; i < WORDS; i++)
        ((uint32_t *)buffer.host)[i] = 1;
    buffer_upload(rank, &buffer, WORDS * sizeof(uint32_t));
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    return buffer;
}

static void sum(const struct rank *rank, ncclComm_t comm, const struct buffer *buffer, void *stream)
{
    OK(ncclAllReduce(buffer->device, buffer->device, WORDS, ncclUint32, ncclSum, comm, stream));
}

static void expect_all(struct rank *rank, const struct buffer *buffer, uint32_t value)
{
    buffer_download(rank, buffer, WORDS * sizeof(uint32_t));
    OK(rank_wait(rank));
    for (int i = 0; i < WORDS; i++)
        CHECK(((uint32_t *)buffer->host)[i] == value);
    job_barrier(rank, 1);
}

static struct gpu_properties properties_of(const struct rank *rank)
{
    struct gpu_properties properties;
    OK(runtime_properties(&rank->gpu, &properties));
    return properties;
}

/* Each allocation is a window twice. Where there can be no windows, its memory still serves. */
BODY(windows_of_several_sizes)
{
    struct buffer buffers[] = {ones(rank, BUFFER_MEM_ALLOC, MIB), ones(rank, BUFFER_MEM_ALLOC, 3 * MIB)};
    ncclWindow_t windows[4];
    for (int i = 0; i < 4; i++) {
        OK(ncclCommWindowRegister(rank->comm, buffers[i % 2].device, MIB, &windows[i], 0));
        CHECK(!windows[i] == !properties_of(rank).virtual_memory);
        sum(rank, rank->comm, &buffers[i % 2], rank->stream);
        expect_all(rank, &buffers[i % 2], i < 2 ? 2 : 4);
    }
    for (int i = 0; i < 4; i++)
        OK(ncclCommWindowDeregister(rank->comm, windows[i]));
    for (int i = 0; i < 2; i++)
        buffer_free(rank, &buffers[i]);
}

/* A group joins its streams, so that two forks of a capture wait for each other. */
BODY(a_group_on_two_forks_of_a_capture)
{
    const struct gpu_device *gpu = &rank->gpu;
    struct buffer buffer = ones(rank, BUFFER_PLAIN, MIB);
    void *forks[2], *event, *graph;
    OK(runtime_event_create(gpu, false, &event));
    for (int i = 0; i < 2; i++)
        OK(runtime_stream_create(gpu, &forks[i]));
    OK(runtime_capture_begin(gpu, rank->stream, CAPTURE_THREAD_LOCAL));
    OK(runtime_event_record(gpu, event, rank->stream, false));
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
        OK(runtime_event_wait(gpu, event, forks[i], false));
        sum(rank, rank->comm, &buffer, forks[i]);
    }
    OK(ncclGroupEnd());
    OK(runtime_event_record(gpu, event, forks[1], false));
    OK(runtime_event_wait(gpu, event, rank->stream, false));
    OK(runtime_capture_end(gpu, rank->stream, &graph));
    OK(runtime_graph_launch(gpu, graph, rank->stream));
    expect_all(rank, &buffer, 4);
    runtime_graph_destroy(gpu, graph);
}

/* Rank 1's kernel waits for rank 0, which waits until rank 1 has aborted a communicator that has memory mapped. */
BODY(abort_beside_a_wait)
{
    ncclComm_t other;
    void *handle;
    OK(ncclCommSplit(rank->comm, 0, 0, &other, NULL));
    struct buffer buffer = ones(rank, BUFFER_MEM_ALLOC, MIB);
    OK(ncclCommRegister(other, buffer.device, buffer.bytes, &handle));
    job_barrier(rank, 1);
    sum(rank, other, &buffer, rank->stream);
    expect_all(rank, &buffer, 2);
    if (rank->rank == 1)
        sum(rank, rank->comm, &buffer, rank->stream);
    OK(ncclCommAbort(other));
    job_barrier(rank, 1);
    if (rank->rank == 0)
        sum(rank, rank->comm, &buffer, rank->stream);
    expect_all(rank, &buffer, 4);
}

/* Rank 0 never makes the call, and keeps its communicator until rank 1's stream is free. */
BODY(abort_of_a_wait)
{
    struct buffer buffer = ones(rank, BUFFER_PLAIN, MIB);
    if (rank->rank == 1) {
        sum(rank, rank->comm, &buffer, rank->stream);
        CHECK(runtime_stream_query(&rank->gpu, rank->stream) == ncclInProgress);
        OK(ncclCommAbort(rank->comm));
        OK(runtime_stream_synchronize(&rank->gpu, rank->stream));
    }
    job_barrier(rank, 1);
    if (rank->rank == 0)
        OK(ncclCommAbort(rank->comm));
    rank->comm = NULL;
}

/* Its barriers' flags lie in virtual memory, which HIP caches until 7.14 whatever it is asked for. */
BODY(device_api_only_with_uncached_flags)
{
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    OK(ncclCommQueryProperties(rank->comm, &properties));
    CHECK(properties.deviceApiSupport == (strtol(getenv("STANDIN_HIP_VERSION") ?: "714", NULL, 10) >= 714));
}

#define IN_BOTH_LAYOUTS(function) \
    CASE_ON(ON_HIP, function, .nranks = 2), CASE_ON(ON_HIP, function, .nranks = 2, .layout = AS_THREADS)

static const struct test_case cases[] = {
    IN_BOTH_LAYOUTS(windows_of_several_sizes),
    IN_BOTH_LAYOUTS(a_group_on_two_forks_of_a_capture),
    IN_BOTH_LAYOUTS(abort_beside_a_wait),
    IN_BOTH_LAYOUTS(abort_of_a_wait),
    CASE_ON(ON_HIP, device_api_only_with_uncached_flags, .nranks = 2),
};

int main(int argc, char **argv)
{
    return runner_main(argc, argv, cases, COUNT_OF(cases));
}
