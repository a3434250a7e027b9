/* Config structs, parameters and the algorithm queries. */
#include "api/cases.h"

static ncclResult_t init_with(struct rank *rank, void *config)
{
    OK(ncclCommDestroy(rank->comm));
    return ncclCommInitRankConfig(&rank->comm, 1, (ncclUniqueId){0}, 0, config);
}

BODY(configs_of_every_age)
{
    static const struct {
        size_t size;
        unsigned version;
    } ages[] = {{24, 21400}, {48, 21700}, {48, 22105}, {48, 22500},  {72, 22700},
                {80, 22809}, {88, 22900}, {96, 23007}, {120, 23203}, {400, 29900}};
    for (size_t i = 0; i < COUNT_OF(ages); i++) {
        ncclConfig_t full = NCCL_CONFIG_INITIALIZER;
        full.size = ages[i].size;
        full.version = ages[i].version;
        full.blocking = 0;
        /* Exactly that size, so that a sanitizer sees any read past it. */
        char *config = memset(malloc(full.size), 0x7f, full.size);
        memcpy(config, &full, MIN(full.size, sizeof full));
        CHECK(init_with(rank, config) == ncclInProgress && settle(rank, rank->comm) == ncclSuccess);
        free(config);
    }
}

BODY(hints_are_accepted_and_nonsense_is_not)
{
    const ncclConfig_t plain = NCCL_CONFIG_INITIALIZER;
    ncclConfig_t config = plain;
    config.splitShare = config.nvlinkCentricSched = config.maxP2pPeers = 1;
    config.maxCTAs = 32;
    config.CTAPolicy = NCCL_CTA_POLICY_ZERO;
    config.netName = "socket";
    OK(init_with(rank, &config));
    config.netName = "Pigeon";
    REFUSED(init_with(rank, &config), ncclInvalidUsage, "\"Pigeon\"");
    config = plain;
    config.blocking = 2;
    REFUSED(init_with(rank, &config), ncclInvalidArgument, "blocking is 2");
    config = plain;
    config.minCTAs = 8;
    config.maxCTAs = 4;
    REFUSED(init_with(rank, &config), ncclInvalidArgument, "maxCTAs is 4");
    REFUSED(init_with(rank, &(ncclConfig_t){0}), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
    setenv("TUTTI_TIMEOUT", "soon", 1);
    REFUSED(init_with(rank, NULL), ncclInvalidArgument, "TUTTI_TIMEOUT is \"soon\"");
}

static void run_config_forms(struct rank *rank, const ncclCollConfig_t *config)
{
    ncclComm_t comm = rank->comm;
    int self = rank->rank, in[] = {1 + self, 10 + self}, out[2];
    OK(ncclAllReduceConfig(in, out, 2, ncclInt, ncclSum, comm, NULL, config));
    CHECK(out[0] == 3 && out[1] == 21);
    OK(ncclAllGatherConfig(in, out, 1, ncclInt, comm, NULL, config));
    CHECK(out[0] == 1 && out[1] == 2);
    OK(ncclReduceScatterConfig(in, out, 1, ncclInt, ncclProd, comm, NULL, config));
    CHECK(out[0] == (self ? 110 : 2));
    OK(ncclBroadcastConfig(in, out, 2, ncclInt, 1, comm, NULL, config));
    CHECK(out[0] == 2 && out[1] == 11);
    OK(ncclReduceConfig(in, out, 1, ncclInt, ncclMin, 1, comm, NULL, config));
    CHECK(out[0] == (self ? 1 : 2));
    OK(ncclAlltoAllConfig(in, out, 1, ncclInt, comm, NULL, config));
    CHECK(out[0] == (self ? 10 : 1) && out[1] == (self ? 11 : 2));
    OK(ncclGatherConfig(in, out, 1, ncclInt, 1, comm, NULL, config));
    CHECK(out[0] == 1 && out[1] == 2);
    OK(ncclScatterConfig(in, out, 1, ncclInt, 1, comm, NULL, config));
    CHECK(out[0] == (self ? 11 : 2));
}

BODY(per_call_configs)
{
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    int value = 1;
    run_config_forms(rank, NULL);
    config.maxCTAs = 4;
    config.algSelection = "NVLS";
    config.forceAlgSelection = 0;
    run_config_forms(rank, &config);
    config.forceAlgSelection = 1;
    REFUSED(ncclAllReduceConfig(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL, &config), ncclInvalidArgument,
            "\"NVLS\" cannot be forced");
    config.magic = 0;
    REFUSED(ncclAllReduceConfig(&value, &value, 1, ncclInt, ncclSum, rank->comm, NULL, &config), ncclInvalidArgument,
            "NCCL_COLLCONFIG_INITIALIZER");
    CHECK(sum_over(rank, rank->comm, 1) == 2);
}

BODY(parameters)
{
    ncclParamHandle_t handle;
    const char *text, **names;
    int length, count;
    uint64_t wide;
    int8_t narrow;
    setenv("TUTTI_GPU_STAGING", "8G", 1);
    setenv("TUTTI_KEY", "swordfish", 1);
    OK(ncclParamBind(&handle, "TUTTI_GPU_STAGING"));
    OK(ncclParamGetU64(handle, &wide));
    CHECK(wide == 8 * GIB);
    REFUSED(ncclParamGetU32(handle, &(uint32_t){0}), ncclInvalidArgument, "does not fit");
    wide = 0;
    OK(ncclParamGet(handle, &wide, sizeof wide, &length));
    CHECK(wide == 8 * GIB && length == 8);
    REFUSED(ncclParamGet(handle, &wide, 4, &length), ncclInvalidArgument, "room for 4");
    OK(ncclParamBind(&handle, "NCCL_COMM_BLOCKING"));
    OK(ncclParamGetI8(handle, &narrow));
    CHECK(narrow == -1);
    REFUSED(ncclParamGetU64(handle, &wide), ncclInvalidArgument, "does not fit");
    OK(ncclParamBind(&handle, "NCCL_SOCKET_IFNAME"));
    OK(ncclParamGetStr(handle, &text));
    CHECK(strcmp(text, "lo") == 0);
    REFUSED(ncclParamGetI8(handle, &narrow), ncclInvalidArgument, "not an integer");
    OK(ncclParamGetParameter("TUTTI_KEY", &text, &length));
    CHECK(strcmp(text, "(set)") == 0 && length == 5);
    REFUSED(ncclParamBind(&handle, "NCCL_NOTHING"), ncclInvalidArgument, "NCCL_NOTHING");
    REFUSED(ncclParamGetStr(NULL, &text), ncclInvalidArgument, "not a handle");
    OK(ncclParamGetAllParameterKeys(&names, &count));
    CHECK(count > 20);
    while (count--)
        OK(ncclParamGetParameter(names[count], &text, &length));
}

BODY(algorithm_queries)
{
    int algorithm, protocol, channels;
    const char *name;
    setenv("TUTTI_ALGO", "allreduce:ring", 1);
    rank_join(rank);
    OK(rcclGetAlgoInfo(rank->comm, 4, 1 << 20, ncclFloat, 0, 0, 1, &algorithm, &protocol, &channels));
    OK(rcclGetAlgoName(algorithm, &name));
    CHECK(strcmp(name, "ring") == 0);
    OK(rcclGetProtocolName(protocol, &name));
    CHECK(strcmp(name, "SIMPLE") == 0);
    REFUSED(rcclGetAlgoName(-1, &name), ncclInvalidArgument, "not an algorithm");
}

const struct test_case configs[] = {CASE(configs_of_every_age, .nranks = 1),
                                    CASE(hints_are_accepted_and_nonsense_is_not, .nranks = 1),
                                    CASE(per_call_configs, .nranks = 2),
                                    CASE(parameters, .nranks = 1),
                                    CASE(algorithm_queries, .nranks = 3, .unjoined = true),
                                    {0}};
