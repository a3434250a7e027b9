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

static ncclResult_t probe(int peer, struct ncclComm *comm, uint64_t timeout_ns, const char *function)
{
    TRY(comm_ready(comm, function));
    int nranks = comm->team->nranks;
    REJECT_FOR(function, !comm->engine->probe, "the communicator's buffers are not in host memory");
    REJECT_FOR(function, peer < 0 || peer >= nranks, "the peer is %d, but the ranks are 0 to %d", peer, nranks - 1);
    REJECT_FOR(function, timeout_ns > SECOND, "the timeout is more than a second");
    return comm->engine->probe(&comm->engine_rank, peer, timeout_ns);
}

ncclResult_t tuttiProbe(int peer, ncclComm_t comm, uint64_t timeout_ns)
{
    TRY(comm_hold(comm, HOLD_ISSUER, __func__));
    ncclResult_t result = probe(peer, comm, timeout_ns, __func__);
    comm_release(comm, HOLD_ISSUER);
    return result;
}
