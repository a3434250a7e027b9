#include "core/group.h"
#include <tutti.h>

static ncclResult_t check_stream(tuttiStream_t stream, const char *function)
{
    if (!stream || !host_stream_exists(stream))
        return fail(ncclInvalidArgument, "%s: %p is not a host stream", function, (void *)stream);
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamCreate(tuttiStream_t *stream)
{
    struct host_stream *made;
    REQUIRE(stream);
    TRY(host_stream_create(&made));
    *stream = (tuttiStream_t)made;
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamDestroy(tuttiStream_t stream)
{
    TRY(check_stream(stream, __func__));
    if (group_is_open())
        return fail(ncclInvalidUsage, "%s: the open group may have calls for the stream. End it first", __func__);
    host_stream_destroy((struct host_stream *)stream);
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamMark(tuttiStream_t stream, uint64_t *mark)
{
    TRY(check_stream(stream, __func__));
    REQUIRE(mark);
    *mark = host_stream_mark((struct host_stream *)stream);
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamWait(tuttiStream_t stream, uint64_t mark, uint64_t timeout_ns)
{
    TRY(check_stream(stream, __func__));
    if (mark > host_stream_mark((struct host_stream *)stream))
        return fail(ncclInvalidArgument, "%s: the stream has given no mark %llu", __func__, (unsigned long long)mark);
    return host_stream_wait((struct host_stream *)stream, mark, timeout_ns);
}

ncclResult_t tuttiHostStreamSynchronize(tuttiStream_t stream)
{
    TRY(check_stream(stream, __func__));
    struct host_stream *own = (struct host_stream *)stream;
    return host_stream_wait(own, host_stream_mark(own), TUTTI_WAIT_FOREVER);
}
