/* ncclDevCommCreate. A kernel has its header's layout of ncclDevComm compiled in, so each version gets its own. */
#include "api/checks.h"
#include "rma/descriptor.h"
#include <tutti_device.h>

static const char function[] = "ncclDevCommCreate";
static const size_t MOST_BYTES = 256 * GIB;
enum { MOST_ALIGNMENT = 4096, MOST_REQUIREMENTS = 65536, USUAL_CONTEXTS = 4, MOST_CONTEXTS = 1024 };

/* Offsets in ncclDevComm, or 0 for a field that is absent. The fields from `rank` to `resourceWindow` stay together, as
 * do the barriers that follow `lsaBarrier` and `hybridLsaBarrier`. GIN's connections follow the first of those. */
static const struct dev_comm_layout {
    unsigned since, bytes, rank, flat_base, stride, barrier, abort_flag, hybrid_barrier;
    unsigned signals, counters, shadows, contexts, dense_barrier;
} layouts[] = {
    {NCCL_VERSION(2, 31, 0), sizeof(ncclDevComm), 8, 48, 56, 80, 168, 176},
    {NCCL_VERSION(2, 30, 0), 240, 8, 56, 72, 128, 208, 216, 184, 188, 192, 200, 112},
    {NCCL_VERSION(2, 29, 5), 224, 0, 48, 64, 120, 216, 0, 180, 188, 192, 200},
    {0, 200, 0, 48, 64, 120, 0, 0, 180, 188, 192},
};

struct create_job {
    struct async_job job;
    const struct dev_comm_layout *layout;
    struct dev_comm_needs needs;
    ncclDevComm value;
    char *out;
};

/* 2.28's struct is the later one's start, without the size, magic and version. It has a pointer where they have the
 * magic, which is odd. */
static ncclResult_t read_requirements(const ncclDevCommRequirements *given, ncclDevCommRequirements *requirements)
{
    size_t start = offsetof(ncclDevCommRequirements, resourceRequirementsList);
    *requirements = (ncclDevCommRequirements)NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
    if (given->magic & 1)
        return versioned_read(given, requirements, "NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER");
    memcpy((char *)requirements + start, given, offsetof(ncclDevCommRequirements, ginConnectionType) - start);
    requirements->version = NCCL_VERSION(2, 28, 0);
    return ncclSuccess;
}

static ncclResult_t check_features(const ncclDevCommRequirements *wanted)
{
    bool multimem = wanted->lsaMultimem;
    int count = 0;
    for (const ncclTeamRequirements *team = wanted->teamRequirementsList; team && ++count <= MOST_REQUIREMENTS;
         team = team->next)
        multimem |= team->multimem;
    const ncclDevResourceRequirements *buffer = wanted->resourceRequirementsList;
    while (buffer && ++count <= MOST_REQUIREMENTS)
        buffer = buffer->next;
    REJECT_FOR(function, count > MOST_REQUIREMENTS, "there are over %d requirements, or a list has a loop",
               MOST_REQUIREMENTS);
    REJECT_FOR(function, multimem || wanted->cftCaps || wanted->cftBarrierCount,
               "%s is not supported; peer pointers, barriers and GIN are", multimem ? "multimem" : "CFT");
    if (wanted->version / 100 > NCCL_VERSION_CODE / 100 && !wanted->useRuntimeVersion)
        return fail(
            ncclInvalidUsage,
            "ncclDevCommCreate: the program was built for NCCL version %u, and this library knows layouts up to %d",
            wanted->version, NCCL_VERSION_CODE);
    return ncclSuccess;
}

/* Gives the number of GIN's contexts, or 0 if GIN is not wanted. */
static ncclResult_t count_contexts(const ncclDevCommRequirements *wanted, bool has_rails, size_t *contexts)
{
    /* Before 2.29.5, the place of the connection type is padding, and using GIN is enough to enable it. */
    bool has_type = wanted->version >= NCCL_VERSION(2, 29, 5);
    bool is_used = wanted->ginSignalCount || wanted->ginCounterCount || wanted->worldGinBarrierCount ||
                   (has_rails && (wanted->railGinBarrierCount || wanted->barrierCount));
    for (const ncclDevResourceRequirements *buffer = wanted->resourceRequirementsList; buffer; buffer = buffer->next)
        is_used |= buffer->ginSignalCount || buffer->ginCounterCount;
    bool is_enabled = wanted->ginForceEnable || (has_type ? wanted->ginConnectionType : is_used);
    REJECT_FOR(function, is_used && !is_enabled, "GIN's signals, counters and barriers need a ginConnectionType");
    REJECT_FOR(function, is_enabled && wanted->ginType && wanted->ginType != NCCL_GIN_TYPE_PROXY,
               "ginType is %d, but the only type of GIN is NCCL_GIN_TYPE_PROXY", wanted->ginType);
    REJECT_FOR(function, is_enabled && (unsigned)wanted->ginContextCount > MOST_CONTEXTS,
               "ginContextCount is %d, and must be from 0 to %d", wanted->ginContextCount, MOST_CONTEXTS);
    *contexts = is_enabled ? wanted->ginContextCount ?: USUAL_CONTEXTS : 0;
    *contexts = has_type ? *contexts : MIN(*contexts, COUNT_OF((ncclDevComm){0}.ginHandles));
    return ncclSuccess;
}

/* Places the buffers one after another, and so too the signals and the counters. */
static ncclResult_t lay_out(const ncclDevResourceRequirements *list, bool assign, struct dev_comm_needs *needs)
{
    bool is_narrow = descriptor_is_narrow(needs->version);
    size_t most_signals = is_narrow ? 1 << 16 : TUTTI_GIN_SIGNALS,
           most_counters = is_narrow ? 1 << 16 : TUTTI_GIN_COUNTERS;
    needs->bytes = RESOURCES_START;
    needs->signals = needs->counters = 0;
    for (const ncclDevResourceRequirements *buffer = list; buffer; buffer = buffer->next) {
        size_t alignment = buffer->bufferAlign;
        REJECT_FOR(function, alignment > MOST_ALIGNMENT || (alignment & (alignment - 1)),
                   "bufferAlign is %zu, and must be a power of two up to %d", alignment, MOST_ALIGNMENT);
        needs->bytes = round_up(needs->bytes, MAX(alignment, (size_t)RESOURCE_UNIT));
        REJECT_FOR(function, buffer->bufferSize > MOST_BYTES - needs->bytes, "the buffers come to over %zu GiB",
                   MOST_BYTES / GIB);
        if (assign && buffer->outBufferHandle)
            *buffer->outBufferHandle = needs->bytes / RESOURCE_UNIT;
        if (assign && buffer->outGinSignalStart)
            *buffer->outGinSignalStart = needs->signals;
        if (assign && buffer->outGinCounterStart)
            *buffer->outGinCounterStart = needs->counters;
        needs->bytes += buffer->bufferSize;
        needs->signals += (unsigned)buffer->ginSignalCount;
        needs->counters += (unsigned)buffer->ginCounterCount;
        REJECT_FOR(function, needs->signals > most_signals || needs->counters > most_counters,
                   "GIN has from 0 to %zu signals, and from 0 to %zu counters", most_signals, most_counters);
    }
    return ncclSuccess;
}

/* Lists what the communicator itself needs, and then the caller's buffers. */
static ncclResult_t lay_out_all(ncclComm_t comm, const ncclDevCommRequirements *wanted, struct create_job *create)
{
    ncclDevComm *value = &create->value;
    ncclTeam world = ncclTeamWorld(comm), lsa = ncclTeamLsa(comm), rail = ncclTeamRail(comm);
    TRY(count_contexts(wanted, rail.nRanks > 1, &create->needs.contexts));
    /* Before there were hybrid barriers, both kinds drew on the others. */
    int hybrid = create->layout->hybrid_barrier ? wanted->barrierCount : 0, shared = wanted->barrierCount - hybrid;
    ncclDevResourceRequirements list[7] = {
        {.ginSignalCount = wanted->ginSignalCount, .ginCounterCount = wanted->ginCounterCount}};
    TRY(ncclLsaBarrierCreateRequirement(lsa, shared ? MAX(wanted->lsaBarrierCount, shared) : wanted->lsaBarrierCount,
                                        &value->lsaBarrier, &list[1]));
    TRY(ncclLsaBarrierCreateRequirement(lsa, hybrid, &value->hybridLsaBarrier, &list[2]));
    TRY(ncclGinBarrierCreateRequirement(comm, rail,
                                        shared ? MAX(wanted->railGinBarrierCount, shared) : wanted->railGinBarrierCount,
                                        &value->railGinBarrier, &list[3]));
    TRY(ncclGinBarrierCreateRequirement(comm, rail, hybrid, &value->hybridRailGinBarrier, &list[4]));
    TRY(ncclGinBarrierCreateRequirement(comm, world, hybrid, &value->hybridDenseGinBarrier, &list[5]));
    TRY(ncclGinBarrierCreateRequirement(comm, world, wanted->worldGinBarrierCount, &value->worldGinBarrier, &list[6]));
    for (size_t i = 0; i < COUNT_OF(list); i++)
        list[i].next = i + 1 < COUNT_OF(list) ? &list[i + 1] : wanted->resourceRequirementsList;
    return lay_out(list, false, &create->needs) ?: lay_out(list, true, &create->needs);
}

/* The fields for rails are left to say that all ranks are connected. With no count of contexts, each is a connection.
 */
static void write_gin_as(const struct dev_comm_layout *layout, const ncclDevComm *value, char *out)
{
    enum { COUNT = 16, TYPES, HANDLES = 24 };
    char *connections = out + layout->barrier;
    connections[COUNT] = (char)(layout->contexts ? 1 : value->ginContextCount);
    for (int i = 0; i < connections[COUNT]; i++) {
        const char *context = (char *)value->ginHandles[0] + i * gin_context_bytes(value->version);
        connections[TYPES + i] = NCCL_GIN_TYPE_PROXY;
        memcpy(connections + HANDLES + i * sizeof context, (const void *)&context, sizeof context);
    }
    memcpy(out + layout->signals, &value->ginSignalCount, sizeof(int));
    memcpy(out + layout->counters, &value->ginCounterCount, sizeof(int));
    memcpy(out + layout->shadows, (const void *)&value->ginSignalShadows, sizeof(void *));
    if (layout->contexts)
        memcpy(out + layout->contexts, &value->ginContextCount, sizeof(int));
    if (layout->dense_barrier)
        memcpy(out + layout->dense_barrier, &value->hybridDenseGinBarrier, sizeof value->hybridDenseGinBarrier);
}

static void write_as(const struct dev_comm_layout *layout, const ncclDevComm *value, char *out)
{
    if (layout == layouts) {
        memcpy(out, value, sizeof *value);
        return;
    }
    memset(out, 0, layout->bytes);
    memcpy(out, value, layout->rank);
    memcpy(out + layout->rank, &value->rank,
           offsetof(ncclDevComm, resourceWindow_inlined) - offsetof(ncclDevComm, rank));
    memcpy(out + layout->flat_base, &value->resourceWindow_inlined.lsaFlatBase, sizeof(void *));
    memcpy(out + layout->stride, &value->resourceWindow_inlined.stride4G, sizeof(uint32_t));
    memcpy(out + layout->barrier, (const char *)value + layouts->barrier, 2 * sizeof value->lsaBarrier);
    if (layout->abort_flag)
        memcpy(out + layout->abort_flag, &value->abortFlag, sizeof value->abortFlag);
    if (layout->hybrid_barrier)
        memcpy(out + layout->hybrid_barrier, (const char *)value + layouts->hybrid_barrier,
               3 * sizeof value->lsaBarrier);
    if (value->ginContextCount)
        write_gin_as(layout, value, out);
}

/* NVIDIA's device code divides by multiplying with this. */
static uint32_t reciprocal(uint32_t number)
{
    return UINT32_MAX / number + ((number & (number - 1)) == 0);
}

static ncclResult_t run_create(struct async_job *job)
{
    struct create_job *create = (struct create_job *)job;
    struct team *team = job->comm->team;
    ncclDevComm *value = &create->value;
    TRY(job->comm->engine->dev_comm_create(&job->comm->engine_rank, &create->needs, value));
    value->rank = team->rank;
    value->nRanks = team->nranks;
    value->nRanks_rcp32 = reciprocal(team->nranks);
    value->lsaRank = team->local_rank;
    value->lsaSize = team->nlocal;
    value->lsaSize_rcp32 = reciprocal(team->nlocal);
    value->ginConnectionStride = value->ginContextStride = 1;
    write_as(create->layout, value, create->out);
    return ncclSuccess;
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements *requirements, ncclDevComm *devComm)
{
    HOLD(comm);
    REQUIRE(requirements);
    REQUIRE(devComm);
    TRY(comm_ready(comm, __func__));
    if (device_api_obstacle(comm))
        return fail(ncclInvalidUsage, "ncclDevCommCreate: there is no device API, since %s", device_api_obstacle(comm));
    ncclDevCommRequirements wanted;
    TRY(read_requirements(requirements, &wanted));
    TRY(check_features(&wanted));

    unsigned version = wanted.useRuntimeVersion ? NCCL_VERSION_CODE : wanted.version;
    struct create_job create = {.job = {.comm = comm, .run = run_create},
                                .layout = layouts,
                                .needs.version = version,
                                .value = {NCCL_API_MAGIC, version},
                                .out = (char *)devComm};
    while (create.layout->since > version)
        create.layout++;
    TRY(lay_out_all(comm, &wanted, &create));
    return group_submit_job(&create.job, sizeof create);
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm *devComm)
{
    HOLD(comm);
    REQUIRE(devComm);
    async_jobs_wait(comm);
    size_t missing = devComm->magic == NCCL_API_MAGIC ? 0 : offsetof(ncclDevComm, rank);
    ncclWindow_t window;
    memcpy(&window, (const char *)&devComm->resourceWindow - missing, sizeof(void *));
    REJECT(!comm->engine->dev_comm_destroy, "the communicator has no such device communicator");
    return comm->engine->dev_comm_destroy(&comm->engine_rank, window);
}
