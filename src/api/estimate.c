#include "api/estimate.h"
#include "plan/predict.h"
#include <rccl/rccl.h>

/* RCCL numbers its protocols LL, LL128, Simple. Tutti keeps flags apart from data, as the last one does. */
enum { PROTOCOL_SIMPLE = 2 };

ncclResult_t estimate_add(const struct ncclComm *comm, const struct call *call, double *microseconds)
{
    struct prediction prediction;
    if (call_is_empty(call))
        return ncclSuccess;
    TRY(predict_call(comm->team, call, &prediction));
    *microseconds += prediction.microseconds;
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
    if ((unsigned)collective >= COUNT_OF(kinds))
        return fail(ncclInvalidArgument, "%s: it knows no collective %d", __func__, collective);
    if ((unsigned)type >= ncclNumTypes)
        return fail(ncclInvalidArgument, "%s: %d is not a data type", __func__, (int)type);
    struct call call = {.kind = kinds[collective], .type = (enum element)type, .count = count};
    struct prediction prediction;
    TRY(predict_call(comm->team, &call, &prediction));
    *algorithm = prediction.algorithm;
    *protocol = PROTOCOL_SIMPLE;
    *channels = 1;
    return ncclSuccess;
}

ncclResult_t rcclGetAlgoName(int algorithm, const char **name)
{
    REQUIRE(name);
    if (!algorithm_name(algorithm))
        return fail(ncclInvalidArgument, "%s: %d is not an algorithm", __func__, algorithm);
    *name = algorithm_name(algorithm);
    return ncclSuccess;
}

ncclResult_t rcclGetProtocolName(int protocol, const char **name)
{
    static const char *const names[] = {"LL", "LL128", [PROTOCOL_SIMPLE] = "SIMPLE"};
    REQUIRE(name);
    if ((unsigned)protocol >= COUNT_OF(names))
        return fail(ncclInvalidArgument, "%s: %d is not a protocol", __func__, protocol);
    *name = names[protocol];
    return ncclSuccess;
}
