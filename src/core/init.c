#include "core/init.h"
#include "base/log.h"
#include "diag/diagnose.h"
#include "topo/pci.h"

struct init_job {
    struct async_job job;
    ncclUniqueId id;
    ncclComm_t *handle; /* optional: cleared if a blocking init fails */
    bool has_run;
    /* Why this rank has no device. It still meets the others, to tell them. */
    ncclResult_t failure;
    char failure_text[ERROR_TEXT_BYTES];
};

_Thread_local enum device_kind chosen_device_kind;

ncclResult_t device_choose(const struct settings *settings, int ordinal, struct gpu_device *device)
{
    return gpu_engine.find_device(chosen_device_kind ?: (enum device_kind)settings->device, ordinal, device);
}

/* Only some AMD GPUs encode fp8 as FNUZ. */
static ncclResult_t compare_fp8(struct ncclComm *comm)
{
    bool has_hip = false;
    for (int rank = 0; rank < comm->team->nranks; rank++)
        has_hip |= comm->team->members[rank].device == DEVICE_HIP;
    if (!has_hip)
        return ncclSuccess;
    bool *fnuz = calloc(comm->team->nranks, sizeof *fnuz);
    if (!fnuz)
        return fail(ncclSystemError, "Out of host memory for %d ranks", comm->team->nranks);
    ncclResult_t result = bootstrap_allgather(comm->team, &comm->device.fnuz, fnuz, sizeof *fnuz);
    comm->mixes_fp8 = memchr(fnuz, !comm->device.fnuz, comm->team->nranks);
    free(fnuz);
    return result;
}

static ncclResult_t build(struct ncclComm *comm, struct init_job *init)
{
    init->has_run = true;
    struct team *team = comm->team;
    team->device = comm->device.kind;
    team->gpu = (struct gpu_context){comm->engine, comm->device};
    ncclResult_t joined = team_join(team, &init->id);
    if (init->failure)
        return fail(init->failure, "%s", init->failure_text);
    TRY(joined);
    comm->joined = true;
    TRY(watchdog_start(team));
    TRY(compare_fp8(comm));
    if (team->rank == 0 && team->settings.topo_dump_file[0])
        pci_dump(team->settings.topo_dump_file);
    TRY(comm->engine->open(&comm->engine_rank, team, &comm->device, comm->config.max_blocks));
    return observers_open(comm);
}

static ncclResult_t init_run(struct async_job *job)
{
    static const char *const places[] = {[DEVICE_HOST] = "host", [DEVICE_CUDA] = "cuda", [DEVICE_HIP] = "hip"};
    struct ncclComm *comm = job->comm;
    struct team *team = comm->team;
    uint64_t start = now_ns();
    ncclResult_t result = build(comm, (struct init_job *)job);
    if (result) {
        char text[ERROR_TEXT_BYTES];
        snprintf(text, sizeof text, "%s", error_text());
        team_fail(team, result, "%s", text);
        return fail(result, "%s", text);
    }
    team->is_built = true;
    comm->obstacles &= ~(unsigned)OBSTACLE_UNBUILT;
    log_device = MAX(comm->device.ordinal, 0);
    log_info(LOG_INIT, "comm %p rank %d nranks %d device %s hosts %d job %016llx in %.1f ms - Init COMPLETE",
             (void *)comm, team->rank, team->nranks, places[team->device], team->nhosts, (unsigned long long)team->job,
             (double)(now_ns() - start) / MILLISECOND);
    return ncclSuccess;
}

/* For a rank that failed before team_join, which would have told the others. */
static ncclResult_t report_init_failure(const ncclUniqueId *id, int rank, ncclResult_t result)
{
    if (result != ncclSystemError)
        return result;
    char text[ERROR_TEXT_BYTES];
    snprintf(text, sizeof text, "%s", error_text());
    team_report_init_failure(id, rank, text);
    return fail(result, "%s", text);
}

/* The application polls a non-blocking communicator for the failure, and then aborts it. */
static void init_end(struct async_job *job, ncclResult_t result)
{
    struct init_job *init = (struct init_job *)job;
    if (!init->has_run)
        report_init_failure(&init->id, job->comm->team->rank, result);
    if (result && !job->background) {
        comm_publish(init->handle, NULL);
        comm_close(job->comm);
    }
}

ncclResult_t init_rank(ncclComm_t *handle, int nranks, const ncclUniqueId *id, int rank, int ordinal,
                       const struct config *config)
{
    struct ncclComm *comm;
    TRY(report_init_failure(id, rank, comm_create(config, rank, nranks, &comm)));

    struct init_job init = {{comm, init_run, init_end, !comm->config.blocking}, *id, handle};
    struct gpu_device device = {DEVICE_HOST};
    if ((init.failure = device_choose(&comm->team->settings, ordinal, &device)))
        snprintf(init.failure_text, sizeof init.failure_text, "%s", error_text());
    comm_set_device(comm, device);
    comm_publish(handle, comm);
    ncclResult_t result = group_submit_job(&init.job, sizeof init);
    comm_release(comm, HOLD_USER);
    return result;
}

ncclResult_t init_start(struct ncclComm *comm, const ncclUniqueId *id)
{
    struct init_job init = {{comm, init_run, .background = true}, *id};
    struct async_job *copy;
    TRY(async_job_copy(&init.job, sizeof init, &copy));
    async_job_start(copy, false);
    return ncclSuccess;
}
