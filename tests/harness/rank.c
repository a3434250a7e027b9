/* One rank's device, stream, communicator and memory. */
#include "harness/state.h"
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool on_gpu(const struct rank *rank)
{
    return rank->gpu.kind != DEVICE_HOST;
}

void rank_doing(const struct rank *rank, const char *format, ...)
{
    struct rank_state *state = &rank->job->state->ranks[rank->rank];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(state->doing, sizeof state->doing, format, arguments);
    va_end(arguments);
}

void rank_fail(const struct rank *rank, const char *file, int line, const char *format, ...)
{
    char text[2 * ERROR_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fflush(stdout);
    if (rank)
        fprintf(stderr, "FAILED: rank %d of %d, %s\n  %s:%d: %s\n", rank->rank, rank->nranks,
                rank->job->state->ranks[rank->rank].doing, basename(file), line, text);
    else
        fprintf(stderr, "FAILED: %s:%d: %s\n", basename(file), line, text);
    _exit(1);
}

void rank_expect_success(const struct rank *rank, const char *file, int line, const char *call, ncclResult_t result)
{
    if (result == ncclSuccess)
        return;
    bool harness_call = strncmp(call, "runtime_", strlen("runtime_")) == 0 || strncmp(call, "gpu_", 4) == 0;
    rank_fail(rank, file, line, "%s: %s: %s", call, ncclGetErrorString(result),
              harness_call ? error_text() : ncclGetLastError(NULL));
}

void rank_select(const struct rank *rank)
{
    void *previous;
    if (on_gpu(rank))
        MUST(rank, runtime_enter(&rank->gpu, &previous));
    MUST(rank, tuttiSetDeviceKind((tuttiDeviceKind_t)rank->gpu.kind));
}

void rank_open(struct rank *rank)
{
    rank_doing(rank, "opening its device");
    rank->gpu.kind = device_of_rank(rank->job->devices, rank->rank);
    if (on_gpu(rank)) {
        int ordinal = rank->rank % MAX(1, runtime_count_devices(rank->gpu.kind));
        MUST(rank, gpu_find_device(rank->gpu.kind, ordinal, &rank->gpu));
    }
    rank_select(rank);
    if (on_gpu(rank))
        MUST(rank, runtime_stream_create(&rank->gpu, &rank->stream));
    else if (rank->job->host_streams)
        MUST(rank, tuttiHostStreamCreate((tuttiStream_t *)&rank->stream));
}

void rank_join(struct rank *rank)
{
    rank_doing(rank, "joining");
    rank_select(rank);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "world";
    MUST(rank, ncclCommInitRankConfig(&rank->comm, rank->nranks, job_id(rank->job), rank->rank, &config));
}

void rank_close(struct rank *rank)
{
    rank_doing(rank, "destroying its communicator");
    rank_select(rank);
    MUST(rank, ncclCommDestroy(rank->comm));
    if (on_gpu(rank))
        runtime_stream_destroy(&rank->gpu, rank->stream);
    else if (rank->stream)
        MUST(rank, tuttiHostStreamDestroy(rank->stream));
    rank->job->state->ranks[rank->rank].finished = true;
}

ncclResult_t rank_wait(const struct rank *rank)
{
    ncclResult_t result = ncclSuccess;
    if (on_gpu(rank))
        MUST(rank, runtime_stream_synchronize(&rank->gpu, rank->stream));
    else if (rank->stream)
        result = tuttiHostStreamSynchronize(rank->stream);
    if (result == ncclSuccess && rank->comm)
        MUST(rank, ncclCommGetAsyncError(rank->comm, &result));
    return result;
}

static const enum memory_kind memory_kinds[] = {
    [BUFFER_PLAIN] = MEMORY_DEVICE, [BUFFER_MANAGED] = MEMORY_MANAGED, [BUFFER_PINNED] = MEMORY_PINNED};

struct buffer buffer_alloc(const struct rank *rank, enum buffer_kind kind, size_t bytes)
{
    struct buffer buffer = {.bytes = bytes, .kind = kind};
    rank_select(rank);
    if (kind == BUFFER_MEM_ALLOC)
        MUST(rank, ncclMemAlloc((void **)&buffer.device, bytes));
    else if (on_gpu(rank))
        MUST(rank, runtime_alloc(&rank->gpu, memory_kinds[kind], bytes, (void **)&buffer.device));
    else
        REQUIRE(rank, posix_memalign((void **)&buffer.device, 4096, bytes) == 0, "cannot allocate %zu bytes", bytes);
    buffer.host = buffer.device;
    if (on_gpu(rank))
        MUST(rank, runtime_alloc(&rank->gpu, MEMORY_PINNED, bytes, (void **)&buffer.host));
    return buffer;
}

void buffer_free(const struct rank *rank, struct buffer *buffer)
{
    rank_select(rank);
    if (on_gpu(rank))
        runtime_free(&rank->gpu, MEMORY_PINNED, buffer->host);
    if (buffer->kind == BUFFER_MEM_ALLOC)
        MUST(rank, ncclMemFree(buffer->device));
    else if (on_gpu(rank))
        runtime_free(&rank->gpu, memory_kinds[buffer->kind], buffer->device);
    else
        free(buffer->device);
    *buffer = (struct buffer){0};
}

void buffer_upload(const struct rank *rank, const struct buffer *buffer, size_t bytes)
{
    if (on_gpu(rank))
        MUST(rank, runtime_copy(&rank->gpu, buffer->device, buffer->host, bytes, rank->stream));
}

void buffer_download(const struct rank *rank, const struct buffer *buffer, size_t bytes)
{
    if (on_gpu(rank))
        MUST(rank, runtime_copy(&rank->gpu, buffer->host, buffer->device, bytes, rank->stream));
}
