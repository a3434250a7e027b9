/* What the cost model expects of calls. */
#include "api/checks.h"
#include "plan/predict.h"
#include <rccl/rccl.h>

/* RCCL numbers its protocols LL, LL128, Simple. The last keeps flags apart from data. */
enum { PROTOCOL_LL = 0, PROTOCOL_SIMPLE = 2 };

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info)
{
    if (!group_depth())
        return fail(ncclInvalidUsage, "%s: this thread has no open group", __func__);
    if (group_depth() > 1)
        return group_end(ncclSuccess);
    ncclSimInfo_t ours = NCCL_SIM_INFO_INITIALIZER;
    float microseconds;
    TRY(group_simulate_end(&microseconds));
    REQUIRE(info);
    TRY(versioned_read(info, &ours, "NCCL_SIM_INFO_INITIALIZER"));
    ours.estimatedTime = microseconds;
    memcpy(info, &ours, MIN(ours.size, sizeof ours));
    return ncclSuccess;
}

ncclResult_t rcclGetAlgoInfo(ncclComm_t comm, int collective, uint64_t count, ncclDataType_t type, int collnet,
                             int nvls, int pipelined, int *algorithm, int *protocol, int *channels)
{
    /* RCCL's sixth is an all-reduce with a bias. */
    static const enum call_kind kinds[] = {CALL_BROADCAST,      CALL_REDUCE,     CALL_ALL_GATHER,
                                           CALL_REDUCE_SCATTER, CALL_ALL_REDUCE, CALL_ALL_REDUCE};
    (void)collnet, (void)nvls, (void)pipelined;
    HOLD(comm);
    REQUIRE(algorithm);
    REQUIRE(protocol);
    REQUIRE(channels);
    TRY(comm_ready(comm, __func__));
    REJECT((unsigned)collective >= COUNT_OF(kinds), "it knows no collective %d", collective);
    REJECT((unsigned)type >= ncclNumTypes, "%d is not a data type", (int)type);
    struct call call = {.kind = kinds[collective], .type = (enum element)type, .count = count};
    struct prediction prediction;
    TRY(comm->engine->predict(&comm->engine_rank, comm->team, &call, &prediction));
    *algorithm = prediction.algorithm;
    *protocol = prediction.low_latency ? PROTOCOL_LL : PROTOCOL_SIMPLE;
    *channels = prediction.channels;
    return ncclSuccess;
}

ncclResult_t rcclGetAlgoName(int algorithm, const char **name)
{
    REQUIRE(name);
    REJECT(!algorithm_name(algorithm), "%d is not an algorithm", algorithm);
    *name = algorithm_name(algorithm);
    return ncclSuccess;
}

ncclResult_t rcclGetProtocolName(int protocol, const char **name)
{
    static const char *const names[] = {"LL", "LL128", [PROTOCOL_SIMPLE] = "SIMPLE"};
    REQUIRE(name);
    REJECT((unsigned)protocol >= COUNT_OF(names), "%d is not a protocol", protocol);
    *name = names[protocol];
    return ncclSuccess;
}
