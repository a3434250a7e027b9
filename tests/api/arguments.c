/* Bad arguments get NCCL's code and a text that names the cause, write nothing, and leave the communicator usable. */
#include "api/cases.h"

BODY(collectives)
{
    ncclComm_t comm = rank->comm;
    int in[8] = {1, 2, 3, 4, 5, 6, 7, 8}, out[8] = {0}, untouched[8] = {0};
    const ncclResult_t bad = ncclInvalidArgument;
    REFUSED(ncclAllReduce(in, out, 1, ncclInt, ncclSum, NULL, NULL), bad, "ncclAllReduce: the communicator is NULL");
    REFUSED(ncclAllReduce(in, out, 1, ncclNumTypes, ncclSum, comm, NULL), bad, "12 is not a data type");
    REFUSED(ncclAllGather(in, out, 1, -1, comm, NULL), bad, "-1 is not a data type");
    REFUSED(ncclAllReduce(in, out, 1, ncclInt, ncclNumOps, comm, NULL), bad, "5 is not an operator");
    REFUSED(ncclAllReduce(in, out, 1, ncclInt, -1, comm, NULL), bad, "-1 is not an operator");
    REFUSED(ncclAllReduce(in, out, 1, ncclFloat, tuttiBitXor, comm, NULL), bad, "takes integers, not float32");
    REFUSED(ncclBroadcast(in, out, 1, ncclInt, 2, comm, NULL), bad, "the root is 2, but the ranks are 0 to 1");
    REFUSED(ncclReduce(in, out, 0, ncclInt, ncclSum, -1, comm, NULL), bad, "the root is -1");
    REFUSED(ncclSend(in, 1, ncclInt, 2, comm, NULL), bad, "the peer is 2");
    REFUSED(ncclAllReduce(NULL, out, 1, ncclInt, ncclSum, comm, NULL), bad, "send buffer is NULL");
    REFUSED(ncclRecv(NULL, 1, ncclInt, !rank->rank, comm, NULL), bad, "receive buffer is NULL");
    REFUSED(ncclAllReduce((char *)in + 1, out, 1, ncclInt, ncclSum, comm, NULL), bad, "not aligned for int32");
    REFUSED(ncclAllReduce(in, out, SIZE_MAX / 2, ncclInt, ncclSum, comm, NULL), bad, "more than memory can hold");
    REFUSED(ncclAllGather(in, out, (size_t)1 << 60, ncclInt, comm, NULL), bad, "more than memory can hold");
    REFUSED(ncclAllReduce(out, out + 1, 2, ncclInt, ncclSum, comm, NULL), bad, "they must be equal");
    REFUSED(ncclAllGather(out + 1, out, 2, ncclInt, comm, NULL), bad, "send must be recv + rank * count");
    REFUSED(ncclReduceScatter(out, out + 1, 2, ncclInt, ncclSum, comm, NULL), bad, "recv must be send + rank * count");
    REFUSED(ncclAllReduce(in, out, 1, ncclInt, ncclSum, comm, (tuttiStream_t)in), bad, "tuttiHostStreamCreate");
    REFUSED(ncclAllReduceWithBias(in, out, 1, ncclInt, ncclSum, comm, NULL, NULL), bad, "the bias is NULL");
    REFUSED(tuttiAllGatherv(in, out, NULL, NULL, ncclInt, comm, NULL), bad, "counts or offsets is NULL");
    size_t counts[] = {1, 1}, far[] = {0, SIZE_MAX / 2};
    REFUSED(ncclAlltoAllv(in, counts, far, out, counts, far, ncclInt, comm, NULL), bad, "an offset of");
    CHECK(memcmp(out, untouched, sizeof out) == 0);
    CHECK(settle(rank, comm) == ncclSuccess && sum_over(rank, comm, 3) == 6);
}

BODY(management)
{
    ncclComm_t comm = rank->comm, other;
    ncclUniqueId id = {0};
    int number, self = rank->rank, absent = 2;
    const ncclResult_t bad = ncclInvalidArgument;
    REFUSED(ncclGetUniqueId(NULL), bad, "id is NULL");
    REFUSED(ncclGetVersion(NULL), bad, "version is NULL");
    REFUSED(ncclCommInitRank(NULL, 1, id, 0), bad, "is NULL");
    REFUSED(ncclCommInitRank(&other, 0, id, 0), bad, "1 to 131072 ranks, not 0");
    REFUSED(ncclCommInitRank(&other, INT_MAX, id, 0), bad, "1 to 131072 ranks");
    REFUSED(ncclCommInitRank(&other, 2, id, 2), bad, "the rank is 2, but must be 0 to 1");
    REFUSED(ncclCommInitRank(&other, 2, id, 0), bad, "id");
    CHECK(other == NULL);
    REFUSED(ncclCommInitAll(&other, 0, NULL), bad, "not 0");
    REFUSED(ncclCommInitRankScalable(&other, 2, 0, 3, &id, NULL), bad, "1 to 2 ids, not 3");
    REFUSED(ncclCommCount(comm, NULL), bad, "nranks is NULL");
    REFUSED(ncclCommCount((ncclComm_t)(uint64_t[64]){0}, &number), bad, "is not a communicator");
    REFUSED(ncclCommSplit(comm, 0, 0, NULL, NULL), bad, "is NULL");
    REFUSED(ncclCommShrink(comm, &self, 1, &other, NULL, 0), bad, "excludes itself");
    REFUSED(ncclCommShrink(comm, &absent, 1, &other, NULL, NCCL_SHRINK_ABORT), bad, "excludes rank 2");
    REFUSED(ncclCommShrink(comm, NULL, 0, &other, NULL, 0), bad, "no rank to exclude");
    REFUSED(ncclCommGrow(comm, 2, NULL, -1, &other, NULL), bad, "must be 3 to");
    REFUSED(ncclCommGrow(comm, 3, NULL, 0, &other, NULL), bad, "passes -1");
    REFUSED(ncclCommGrow(NULL, 3, NULL, 2, &other, NULL), bad, "needs the id");
    REFUSED(ncclCommRevoke(comm, 1), bad, "not a flag");
    REFUSED(ncclCommMemStats(comm, 4, &(uint64_t){0}), bad, "4 is not a statistic");
    REFUSED(ncclMemFree(&number), bad, "ncclMemAlloc");
    REFUSED(tuttiSetDeviceKind(4), bad, "4 is not a kind");
    REFUSED(tuttiHostStreamSynchronize(NULL), bad, "not a host stream");
    ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    OK(ncclSetEncryption(&encryption));
    encryption.mode = NCCL_ENCRYPTION_MODE_PSK;
    REFUSED(ncclSetEncryption(&encryption), bad, "psk is NULL");
    OK(ncclCommDestroy(NULL));
    OK(ncclCommAbort(NULL));
    OK(ncclCommFinalize(NULL));
    CHECK(sum_over(rank, comm, 3) == 6);
}

BODY(queries)
{
    int version, device;
    tuttiDeviceKind_t kind;
    OK(ncclGetVersion(&version));
    CHECK(version == 23203 && strcmp(tuttiGetVersion(), TUTTI_VERSION) == 0);
    OK(ncclCommCuDevice(rank->comm, &device));
    OK(tuttiCommDeviceKind(rank->comm, &kind));
    CHECK(device == -1 && kind == tuttiDeviceHost);
    OK(tuttiSetDeviceKind(tuttiDeviceHip));
    OK(tuttiGetDeviceKind(&kind));
    CHECK(kind == tuttiDeviceHip);
    CHECK(strcmp(ncclGetErrorString(ncclSuccess), "no error") == 0);
    for (ncclResult_t code = 1; code <= ncclNumResults; code++)
        CHECK(strcmp(ncclGetErrorString(code), ncclGetErrorString(code - 1)) != 0);
    CHECK(strcmp(ncclGetErrorString(-1), "unknown result code") == 0);
}

const struct test_case arguments[] = {
    CASE(collectives, .nranks = 2), CASE(management, .nranks = 2), CASE(queries, .nranks = 1), {0}};
