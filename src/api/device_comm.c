/* ncclDevCommCreate. A kernel has its header's layout of ncclDevComm compiled in, so each version gets its own. */
#include "api/checks.h"
#include <tutti_device.h>

static const char function[] = "ncclDevCommCreate";
static const size_t MOST_BYTES = 256 * GIB;
enum { MOST_ALIGNMENT = 4096, MOST_REQUIREMENTS = 65536 };

/* Offsets in ncclDevComm, or 0 for a field that is absent. The fields from `rank` to `resourceWindow` stay together. */
static const struct dev_comm_layout {
    unsigned since, bytes, rank, flat_base, stride, barrier, abort_flag, hybrid_barrier;
} layouts[] = {
    {NCCL_VERSION(2, 31, 0), sizeof(ncclDevComm), 8, 48, 56, 80, 168, 176},
    {NCCL_VERSION(2, 30, 0), 240, 8, 56, 72, 128, 208, 216},
    {NCCL_VERSION(2, 29, 5), 224, 0, 48, 64, 120, 216},
    {0, 200, 0, 48, 64, 120},
};

struct create_job {
    struct async_job job;
    const struct dev_comm_layout *layout;
    size_t bytes;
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
    /* Before 2.29.5, the place of the connection type is padding. */
    bool network = wanted->ginForceEnable || wanted->ginSignalCount || wanted->ginCounterCount ||
                   wanted->railGinBarrierCount || wanted->worldGinBarrierCount ||
                   (wanted->version >= NCCL_VERSION(2, 29, 5) && wanted->ginConnectionType);
    bool multimem = wanted->lsaMultimem;
    int count = 0;
    for (const ncclTeamRequirements *team = wanted->teamRequirementsList; team && ++count <= MOST_REQUIREMENTS;
         team = team->next)
        multimem |= team->multimem;
    for (const ncclDevResourceRequirements *buffer = wanted->resourceRequirementsList;
         buffer && ++count <= MOST_REQUIREMENTS; buffer = buffer->next)
        network |= buffer->ginSignalCount || buffer->ginCounterCount;
    REJECT_FOR(function, count > MOST_REQUIREMENTS, "there are over %d requirements, or a list has a loop",
               MOST_REQUIREMENTS);
    REJECT_FOR(function, network || multimem || wanted->cftCaps || wanted->cftBarrierCount,
               "%s is not supported; peer pointers and LSA barriers are",
               network    ? "networking from kernels (GIN)"
               : multimem ? "multimem"
                          : "CFT");
    if (wanted->version / 100 > NCCL_VERSION_CODE / 100 && !wanted->useRuntimeVersion)
        return fail(
            ncclInvalidUsage,
            "ncclDevCommCreate: the program was built for NCCL version %u, and this library knows layouts up to %d",
            wanted->version, NCCL_VERSION_CODE);
    return ncclSuccess;
}

/* Places the buffers one after another. */
static ncclResult_t lay_out(const ncclDevResourceRequirements *list, bool assign, size_t *bytes)
{
    *bytes = RESOURCES_START;
    for (const ncclDevResourceRequirements *buffer = list; buffer; buffer = buffer->next) {
        size_t alignment = buffer->bufferAlign;
        REJECT_FOR(function, alignment > MOST_ALIGNMENT || (alignment & (alignment - 1)),
                   "bufferAlign is %zu, and must be a power of two up to %d", alignment, MOST_ALIGNMENT);
        *bytes = round_up(*bytes, MAX(alignment, (size_t)RESOURCE_UNIT));
        REJECT_FOR(function, buffer->bufferSize > MOST_BYTES - *bytes, "the buffers come to over %zu GiB",
                   MOST_BYTES / GIB);
        if (assign && buffer->outBufferHandle)
            *buffer->outBufferHandle = *bytes / RESOURCE_UNIT;
        *bytes += buffer->bufferSize;
    }
    return ncclSuccess;
}

static void write_as(const struct dev_comm_layout *layout, const ncclDevComm *value, char *out)
{
    memset(out, 0, layout->bytes);
    memcpy(out, value, layout->rank);
    memcpy(out + layout->rank, &value->rank,
           offsetof(ncclDevComm, resourceWindow_inlined) - offsetof(ncclDevComm, rank));
    memcpy(out + layout->flat_base, &value->resourceWindow_inlined.lsaFlatBase, sizeof(void *));
    memcpy(out + layout->stride, &value->resourceWindow_inlined.stride4G, sizeof(uint32_t));
    memcpy(out + layout->barrier, &value->lsaBarrier, sizeof value->lsaBarrier);
    if (layout->abort_flag)
        memcpy(out + layout->abort_flag, &value->abortFlag, sizeof value->abortFlag);
    if (layout->hybrid_barrier)
        memcpy(out + layout->hybrid_barrier, &value->hybridLsaBarrier, sizeof value->hybridLsaBarrier);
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
    TRY(job->comm->engine->dev_comm_create(&job->comm->engine_rank, create->bytes, value));
    value->rank = value->lsaRank = team->rank;
    value->nRanks = value->lsaSize = team->nranks;
    value->nRanks_rcp32 = value->lsaSize_rcp32 = reciprocal(team->nranks);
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
                                .value = {NCCL_API_MAGIC, version},
                                .out = (char *)devComm};
    while (create.layout->since > version)
        create.layout++;
    /* Before there were hybrid barriers, both counts drew on the LSA barriers. */
    int barriers =
        create.layout->hybrid_barrier ? wanted.lsaBarrierCount : MAX(wanted.lsaBarrierCount, wanted.barrierCount);
    ncclTeam world = ncclTeamWorld(comm);
    ncclDevResourceRequirements plain, hybrid;
    TRY(ncclLsaBarrierCreateRequirement(world, barriers, &create.value.lsaBarrier, &plain));
    TRY(ncclLsaBarrierCreateRequirement(world, create.layout->hybrid_barrier ? wanted.barrierCount : 0,
                                        &create.value.hybridLsaBarrier, &hybrid));
    plain.next = &hybrid;
    hybrid.next = wanted.resourceRequirementsList;
    TRY(lay_out(&plain, false, &create.bytes));
    lay_out(&plain, true, &create.bytes);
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
