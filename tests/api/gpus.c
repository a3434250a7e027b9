/* The parts of the API that only a communicator on a GPU has. */
#include "api/cases.h"

static struct buffer ones(const struct rank *rank, size_t count)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(int));
    for (size_t i = 0; i < count; i++)
        ((int *)buffer.host)[i] = 1;
    buffer_upload(rank, &buffer, buffer.bytes);
    return buffer;
}

static ncclResult_t sum_buffer(const struct rank *rank, ncclComm_t comm, struct buffer *buffer,
                               const ncclCollConfig_t *config)
{
    return ncclAllReduceConfig(buffer->device, buffer->device, buffer->bytes / sizeof(int), ncclInt, ncclSum, comm,
                               rank->stream, config);
}

static void expect_all(const struct rank *rank, struct buffer *buffer, int value)
{
    buffer_download(rank, buffer, buffer->bytes);
    OK(rank_wait(rank));
    for (size_t i = 0; i < buffer->bytes / sizeof(int); i++)
        CHECK(((int *)buffer->host)[i] == value);
}

BODY(init_all_takes_a_list_of_gpus)
{
    int ngpus = runtime_count_devices(DEVICE_CUDA), listed[] = {ngpus - 1, 0, 0}, device;
    ncclComm_t comms[3];
    for (int pass = 0; pass < 2; pass++) {
        OK(ncclCommInitAll(comms, 3, pass ? listed : NULL));
        for (int i = 0; i < 3; i++) {
            OK(ncclCommCuDevice(comms[i], &device));
            CHECK(device == (pass ? listed[i] : i % ngpus));
            OK(ncclCommDestroy(comms[i]));
        }
    }
    for (int i = 0; i < 2; i++) {
        int wrong[] = {i ? 0 : ngpus, i ? ngpus : 0};
        REFUSED(ncclCommInitAll(comms, 2, wrong), ncclInvalidArgument, "asks for GPU");
    }
    struct gpu_device current;
    OK(gpu_find_device(DEVICE_CUDA, CURRENT_DEVICE, &current));
    CHECK(current.context == rank->gpu.context);
}

BODY(a_child_stays_on_its_parents_gpu)
{
    struct buffer data = ones(rank, 1000);
    ncclComm_t child;
    int device;
    OK(tuttiSetDeviceKind(tuttiDeviceHost));
    OK(ncclCommSplit(rank->comm, 0, -rank->rank, &child, NULL));
    OK(ncclCommCuDevice(child, &device));
    CHECK(device == rank->gpu.ordinal);
    OK(sum_buffer(rank, child, &data, NULL));
    expect_all(rank, &data, 2);
    job_barrier(rank, 1);
    OK(ncclCommDestroy(child));
    buffer_free(rank, &data);
}

/* With several GPUs, the current one is not the communicator's. */
BODY(calls_leave_the_current_gpu_alone)
{
    struct buffer data = ones(rank, 1000);
    struct gpu_device other, current;
    void *previous;
    ncclComm_t child;
    OK(gpu_find_device(DEVICE_CUDA, (rank->gpu.ordinal + 1) % runtime_count_devices(DEVICE_CUDA), &other));
    OK(runtime_enter(&other, &previous));
    OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    OK(sum_buffer(rank, child, &data, NULL));
    OK(ncclGroupStart());
    OK(ncclSend(data.device, 1, ncclInt, !rank->rank, child, rank->stream));
    OK(ncclRecv(data.device + sizeof(int), 1, ncclInt, !rank->rank, child, rank->stream));
    OK(ncclGroupEnd());
    OK(ncclCommFinalize(child));
    job_barrier(rank, 1);
    OK(ncclCommDestroy(child));
    OK(gpu_find_device(DEVICE_CUDA, CURRENT_DEVICE, &current));
    CHECK(current.context == other.context);
    runtime_leave(&other, previous);
    expect_all(rank, &data, 2);
    buffer_free(rank, &data);
}

/* As with PyTorch's expandable segments: the buffer lies across two pieces, which are replaced under a live graph. */
BODY(a_buffer_may_span_pieces_of_virtual_memory)
{
    enum { COUNT = 10000 };
    const struct gpu_device *gpu = &rank->gpu;
    struct buffer plain = ones(rank, COUNT), data = plain;
    size_t unit;
    void *range, *graph = NULL;
    OK(runtime_virtual_granularity(gpu, &unit));
    OK(runtime_virtual_reserve(gpu, 2 * unit, unit, &range));
    data.device = (char *)range + unit - data.bytes / 2;
    for (int round = 0; round < 2; round++) {
        physical_handle pieces[2];
        for (int i = 0; i < 2; i++) {
            OK(runtime_virtual_create(gpu, unit, &pieces[i]));
            OK(runtime_virtual_map(gpu, (char *)range + i * unit, unit, pieces[i]));
        }
        OK(runtime_copy(gpu, data.device, plain.device, data.bytes, rank->stream));
        OK(rank_wait(rank));
        job_barrier(rank, 1);
        OK(sum_buffer(rank, rank->comm, &data, NULL));
        if (!graph) {
            OK(runtime_capture_begin(gpu, rank->stream, CAPTURE_THREAD_LOCAL));
            OK(sum_buffer(rank, rank->comm, &data, NULL));
            OK(runtime_capture_end(gpu, rank->stream, &graph));
        }
        OK(runtime_graph_launch(gpu, graph, rank->stream));
        OK(rank_wait(rank));
        job_barrier(rank, 1);
        expect_all(rank, &data, 4);
        for (int i = 0; i < 2; i++) {
            runtime_virtual_unmap(gpu, (char *)range + i * unit, unit);
            runtime_virtual_release(gpu, pieces[i]);
        }
    }
    runtime_graph_destroy(gpu, graph);
    runtime_virtual_unreserve(gpu, range, 2 * unit);
    buffer_free(rank, &plain);
}

static uint64_t statistic(const struct rank *rank, ncclCommMemStat_t stat)
{
    uint64_t value;
    OK(ncclCommMemStats(rank->comm, stat, &value));
    return value;
}

BODY(suspend_gives_memory_back)
{
    uint64_t fresh = statistic(rank, ncclStatGpuMemTotal);
    CHECK(fresh > 0 && fresh <= 32 * MIB);
    struct buffer data = ones(rank, 10 * MIB);
    OK(sum_buffer(rank, rank->comm, &data, NULL));
    expect_all(rank, &data, 2);
    uint64_t grown = statistic(rank, ncclStatGpuMemTotal), spare = statistic(rank, ncclStatGpuMemSuspend);
    /* Staging grows only between processes that share a GPU. */
    CHECK(spare > 0 || runtime_count_devices(DEVICE_CUDA) > 1);
    CHECK(grown == spare + statistic(rank, ncclStatGpuMemPersist));
    OK(ncclCommSuspend(rank->comm, NCCL_SUSPEND_MEM));
    CHECK(statistic(rank, ncclStatGpuMemTotal) == grown - spare);
    OK(ncclCommResume(rank->comm));
    OK(sum_buffer(rank, rank->comm, &data, NULL));
    expect_all(rank, &data, 4);
    job_barrier(rank, 1);
    buffer_free(rank, &data);
}

BODY(the_launch_event_is_recorded)
{
    struct buffer data = ones(rank, 1);
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    void *event;
    OK(runtime_event_create(&rank->gpu, false, &event));
    config.launchCompletionEvent = event;
    /* Rank 0's event lies behind a call that rank 1 has yet to make. */
    if (rank->rank == 1)
        job_barrier(rank, 1);
    OK(sum_buffer(rank, rank->comm, &data, NULL));
    OK(sum_buffer(rank, rank->comm, &data, &config));
    if (rank->rank == 0) {
        CHECK(runtime_event_query(&rank->gpu, event) == ncclInProgress);
        job_barrier(rank, 1);
    }
    OK(runtime_event_synchronize(&rank->gpu, event));
    OK(ncclGroupStart());
    OK(sum_buffer(rank, rank->comm, &data, &config));
    REFUSED(sum_buffer(rank, rank->comm, &data, &config), ncclInvalidUsage, "one launchCompletionEvent");
    CHECK(ncclGroupEnd() == ncclInvalidUsage);
    expect_all(rank, &data, 4);
    runtime_event_destroy(&rank->gpu, event);
    buffer_free(rank, &data);
}

BODY(revoke_drains_the_stream)
{
    struct buffer data = ones(rank, 1000);
    ncclComm_t child;
    if (rank->rank == 0)
        OK(sum_buffer(rank, rank->comm, &data, NULL));
    job_barrier(rank, 1);
    OK(ncclCommRevoke(rank->comm, NCCL_REVOKE_DEFAULT));
    OK(rank_wait(rank));
    buffer_free(rank, &data);
    data = ones(rank, 1000);
    OK(ncclCommSplit(rank->comm, 0, 0, &child, NULL));
    OK(sum_buffer(rank, child, &data, NULL));
    expect_all(rank, &data, 2);
    OK(ncclCommDestroy(child));
    buffer_free(rank, &data);
}

BODY(fp8_is_fnuz_unless_the_ranks_differ)
{
    struct buffer data = buffer_alloc(rank, BUFFER_PLAIN, 2);
    bool mixed = strchr(rank->job->devices, ',');
    /* 0x78 is 128 as FNUZ, whose double saturates at 0x7f. As OCP it is 256, and saturates at 0x7e. */
    data.host[0] = data.host[1] = 0x78;
    buffer_upload(rank, &data, 2);
    ncclResult_t result = ncclAllReduce(data.device, data.device, 1, ncclFp8E4M3, ncclSum, rank->comm, rank->stream);
    if (mixed)
        REFUSED(result, ncclInvalidArgument, "FNUZ");
    OK(ncclBcast(data.device, 2, ncclFp8E4M3, 0, rank->comm, rank->stream));
    buffer_download(rank, &data, 2);
    OK(rank_wait(rank));
    CHECK(data.host[0] == (mixed ? 0x78 : 0x7f) && data.host[1] == 0x78);
    job_barrier(rank, 1);
    buffer_free(rank, &data);
}

const struct test_case cuda[] = {
    CASE(init_all_takes_a_list_of_gpus, .nranks = 1, .devices = "cuda", .unjoined = true),
    CASE(a_child_stays_on_its_parents_gpu, .nranks = 2, .devices = "cuda"),
    CASE(calls_leave_the_current_gpu_alone, .nranks = 2, .devices = "cuda"),
    CASE(a_buffer_may_span_pieces_of_virtual_memory, .nranks = 2, .devices = "cuda"),
    CASE(a_buffer_may_span_pieces_of_virtual_memory, .nranks = 2, .layout = AS_THREADS, .devices = "cuda"),
    CASE(suspend_gives_memory_back, .nranks = 2, .devices = "cuda"),
    CASE(the_launch_event_is_recorded, .nranks = 2, .devices = "cuda"),
    CASE(revoke_drains_the_stream, .nranks = 2, .devices = "cuda"),
    {0}};

const struct test_case gfx942[] = {CASE(fp8_is_fnuz_unless_the_ranks_differ, .nranks = 2, .devices = "hip"),
                                   CASE(fp8_is_fnuz_unless_the_ranks_differ, .nranks = 2, .devices = "hip,host"),
                                   {0}};
