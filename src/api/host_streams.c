#include "api/checks.h"
#include <tutti.h>

#define REQUIRE_STREAM(stream) \
    REJECT(!(stream) || !host_engine.stream_exists(stream), "%p is not a host stream", (void *)(stream))

ncclResult_t tuttiHostStreamCreate(tuttiStream_t *stream)
{
    struct host_stream *made;
    REQUIRE(stream);
    TRY(host_engine.stream_create(&made));
    *stream = (tuttiStream_t)made;
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamDestroy(tuttiStream_t stream)
{
    REQUIRE_STREAM(stream);
    if (group_depth())
        return fail(ncclInvalidUsage, "%s: the open group may have calls for the stream. End it first", __func__);
    host_engine.stream_destroy((struct host_stream *)stream);
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamMark(tuttiStream_t stream, uint64_t *mark)
{
    REQUIRE_STREAM(stream);
    REQUIRE(mark);
    *mark = host_engine.stream_mark((struct host_stream *)stream);
    return ncclSuccess;
}

ncclResult_t tuttiHostStreamWait(tuttiStream_t stream, uint64_t mark, uint64_t timeout_ns)
{
    REQUIRE_STREAM(stream);
    REJECT(mark > host_engine.stream_mark((struct host_stream *)stream), "the stream has given no mark %llu",
           (unsigned long long)mark);
    return host_engine.stream_wait((struct host_stream *)stream, mark, timeout_ns);
}

ncclResult_t tuttiHostStreamSynchronize(tuttiStream_t stream)
{
    REQUIRE_STREAM(stream);
    struct host_stream *own = (struct host_stream *)stream;
    return host_engine.stream_wait(own, host_engine.stream_mark(own), TUTTI_WAIT_FOREVER);
}
