/* An all-to-all-v is made of sends and receives, which must never match the application's own. */
#include "api/cases.h"

enum { MESSAGE = 777 };

static struct buffer filled(const struct rank *rank, size_t count, int first, int second_half)
{
    struct buffer buffer = buffer_alloc(rank, BUFFER_PLAIN, count * sizeof(int));
    for (size_t i = 0; i < count; i++)
        ((int *)buffer.host)[i] = i < count / 2 ? first : second_half;
    buffer_upload(rank, &buffer, buffer.bytes);
    return buffer;
}

/* Rank 0 sends before its all-to-all-v, and `receiver` receives after its own. All sizes are equal. */
static void cross(struct rank *rank, size_t count, int receiver)
{
    size_t counts[] = {count, count}, offsets[] = {0, count};
    struct buffer in = filled(rank, 2 * count, 10 * rank->rank, 10 * rank->rank + 1);
    struct buffer out = filled(rank, 2 * count, -1, -1), arrived = filled(rank, count, -1, -1);
    struct buffer message = filled(rank, count, MESSAGE, MESSAGE);
    job_barrier(rank, 1);
    OK(ncclGroupStart());
    if (rank->rank == 0)
        OK(ncclSend(message.device, count, ncclInt, receiver, rank->comm, rank->stream));
    OK(ncclAlltoAllv(in.device, counts, offsets, out.device, counts, offsets, ncclInt, rank->comm, rank->stream));
    if (rank->rank == receiver)
        OK(ncclRecv(arrived.device, count, ncclInt, 0, rank->comm, rank->stream));
    OK(ncclGroupEnd());
    buffer_download(rank, &out, out.bytes);
    buffer_download(rank, &arrived, arrived.bytes);
    OK(rank_wait(rank));
    job_barrier(rank, 1);
    for (size_t i = 0; i < 2 * count; i++)
        CHECK(((int *)out.host)[i] == (i < count ? 0 : 10) + rank->rank);
    for (size_t i = 0; i < count; i++)
        CHECK(((int *)arrived.host)[i] == (rank->rank == receiver ? MESSAGE : -1));
    struct buffer *buffers[] = {&in, &out, &arrived, &message};
    for (int i = 0; i < 4; i++)
        buffer_free(rank, buffers[i]);
}

BODY(all_to_all_v_leaves_messages_alone)
{
    for (int receiver = 0; receiver < 2; receiver++) {
        cross(rank, 1, receiver);
        cross(rank, 1200000, receiver);
    }
}

const struct test_case lanes[] = {CASE(all_to_all_v_leaves_messages_alone, .nranks = 2),
                                  CASE(all_to_all_v_leaves_messages_alone, .nranks = 2, .hosts = "1"),
                                  {0}};

const struct test_case gpu_lanes[] = {
    CASE(all_to_all_v_leaves_messages_alone, .nranks = 2, .devices = "cuda"),
    CASE(all_to_all_v_leaves_messages_alone, .nranks = 2, .devices = "cuda", .layout = AS_THREADS),
    CASE(all_to_all_v_leaves_messages_alone, .nranks = 2, .devices = "cuda", .hosts = "1"),
    CASE(all_to_all_v_leaves_messages_alone, .nranks = 2, .devices = "cuda,host"),
    {0}};
