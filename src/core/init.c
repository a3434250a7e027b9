#include "core/init.h"
#include "base/log.h"
#include "core/group.h"
#include "diag/diagnose.h"
#include "gpu/window.h"
#include "host/window.h"
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static bool any_member_on(const struct team *team, enum device_kind kind)
{
    for (int rank = 0; rank < team->nranks; rank++)
        if (team->members[rank].device == kind)
            return true;
    return false;
}

static ncclResult_t compare_fp8(struct ncclComm *comm)
{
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
    ncclResult_t joined = team_join(team, &init->id);
    if (init->failure)
        return fail(init->failure, "%s", init->failure_text);
    TRY(joined);
    comm->joined = true;
    TRY(watchdog_start(team));
    bool has_hip = any_member_on(team, DEVICE_HIP);
    if (has_hip)
        TRY(compare_fp8(comm));
    struct window_mapper *mapper = host_window_mapper();
    if (team->device != DEVICE_HOST)
        TRY(gpu_window_mapper(&comm->device, &team->settings, &comm->gpu, &mapper));
    TRY(windows_open(team, mapper));
    if (team->device == DEVICE_HOST)
        return host_open(team, has_hip || any_member_on(team, DEVICE_CUDA), &comm->host);
    return gpu_open(team, &comm->device, comm->config.max_blocks, &comm->gpu);
}

ncclResult_t init_run(struct job *job)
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
static void init_end(struct job *job, ncclResult_t result)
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
                       const ncclConfig_t *given, const char *function)
{
    if (!handle)
        return fail(ncclInvalidArgument, "%s: the place for the communicator is NULL", function);
    comm_publish(handle, NULL);
    if (nranks < 1 || nranks > MAX_RANKS)
        return fail(ncclInvalidArgument, "%s: a communicator has 1 to %d ranks, not %d", function, MAX_RANKS, nranks);
    if (rank < 0 || rank >= nranks)
        return fail(ncclInvalidArgument, "%s: the rank is %d, but must be 0 to %d", function, rank, nranks - 1);
    struct config config;
    struct ncclComm *comm;
    TRY(config_read(given, NULL, &config));
    TRY(report_init_failure(id, rank, comm_create(&config, &comm)));
    comm->team->rank = rank;
    comm->team->nranks = nranks;

    struct init_job init = {{comm, init_run, init_end, !comm->config.blocking}, *id, handle};
    if ((init.failure = device_choose(&comm->team->settings, ordinal, &comm->device))) {
        snprintf(init.failure_text, sizeof init.failure_text, "%s", error_text());
        comm->device = (struct gpu_device){DEVICE_HOST};
    }
    comm_publish(handle, comm);
    ncclResult_t result = job_submit(&init.job, sizeof init);
    comm_release(comm, HOLD_USER);
    return result;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    REQUIRE(id);
    return team_make_id(id);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return group_note(init_rank(comm, nranks, &id, rank, CURRENT_DEVICE, NULL, __func__));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config)
{
    return group_note(init_rank(comm, nranks, &id, rank, CURRENT_DEVICE, config, __func__));
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nids, ncclUniqueId *ids,
                                      ncclConfig_t *config)
{
    if (!ids || nids < 1 || nids > nranks)
        return group_note(
            fail(ncclInvalidArgument, "%s: it takes 1 to %d ids, not %d", __func__, nranks, ids ? nids : 0));
    /* Ranks meet as quickly at one id as at several. */
    for (int i = 1; i < nids; i++)
        if (memcmp(&ids[i], ids, sizeof *ids) != 0)
            team_discard_id(&ids[i]);
    return group_note(init_rank(comm, nranks, ids, rank, CURRENT_DEVICE, config, __func__));
}

static ncclResult_t init_all(ncclComm_t *comms, int nranks, const int *devices)
{
    if (!comms || nranks < 1 || nranks > MAX_RANKS)
        return fail(ncclInvalidArgument, "ncclCommInitAll: it takes places for 1 to %d communicators, not %d",
                    MAX_RANKS, comms ? nranks : 0);
    struct settings settings;
    struct gpu_device first;
    TRY(settings_load(&settings));
    TRY(device_choose(&settings, 0, &first));
    int ngpus = first.kind == DEVICE_HOST ? 0 : runtime_count_devices(first.kind);
    for (int rank = 0; rank < nranks && devices && ngpus; rank++)
        if (devices[rank] < 0 || devices[rank] >= ngpus)
            return fail(ncclInvalidArgument, "ncclCommInitAll: rank %d asks for GPU %d, but they are 0 to %d", rank,
                        devices[rank], ngpus - 1);
    ncclUniqueId id;
    TRY(team_make_id(&id));
    for (int rank = 0; rank < nranks; rank++) {
        int ordinal = !ngpus ? CURRENT_DEVICE : devices ? devices[rank] : rank % ngpus;
        TRY(init_rank(&comms[rank], nranks, &id, rank, ordinal, NULL, "ncclCommInitAll"));
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices)
{
    ncclGroupStart();
    return group_leave(init_all(comms, nranks, devices));
}
