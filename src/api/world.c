/* The communicator of all the processes that a launcher started. */
#include "api/checks.h"
#include "bootstrap/id.h"
#include "core/init.h"
#include "launch/launch.h"
#include <stdio.h>
#include <tutti.h>
#include <unistd.h>

static pthread_mutex_t launch_lock = PTHREAD_MUTEX_INITIALIZER;
static pid_t joiner;

/* mpirun fails a job whose processes end without a word. */
__attribute__((destructor)) static void leave_at_exit(void)
{
    if (joiner == getpid())
        launch_leave();
}

/* An id that goes over the open network would admit whoever asked for it, so the address stands for it instead. */
static ncclResult_t id_from_address(struct settings *settings, ncclUniqueId *bytes)
{
    struct id id;
    if (!settings->comm_id[0])
        APPEND(settings->comm_id, sizeof settings->comm_id, strchr(launch.host, ':') ? "[%s]:%d" : "%s:%d", launch.host,
               launch.port);
    TRY(id_from_settings(settings, &id));
    memcpy(bytes, &id, sizeof id);
    return ncclSuccess;
}

static ncclResult_t id_from_rank_0(ncclUniqueId *id)
{
    struct {
        ncclResult_t result;
        union {
            ncclUniqueId id;
            char cause[NOTE_BYTES - sizeof(ncclResult_t)];
        };
    } note = {0};
    if (launch.rank == 0 && (note.result = team_make_id(&note.id)))
        snprintf(note.cause, sizeof note.cause, "%.*s", (int)sizeof note.cause - 1, error_text());
    TRY(launch_exchange(&note, sizeof note, 0, launch.rank > 0, &note));
    if (note.result && launch.rank > 0)
        return fail(ncclRemoteError, "rank 0 could not make an id: %s", note.cause);
    *id = note.id;
    return note.result;
}

static ncclResult_t find_world(struct launch_state *found, ncclUniqueId *id, int *ordinal)
{
    LOCK_GUARD(&launch_lock);
    struct settings settings;
    struct gpu_device first;
    TRY(settings_load(&settings));
    launch.deadline = settings.timeout ? now_ns() + settings.timeout : 0;
    TRY(launch_join(true));
    joiner = joiner ?: getpid();
    TRY(launch.launcher || launch.size == 1 ? id_from_rank_0(id) : id_from_address(&settings, id));
    *found = launch;
    /* Init reports a missing device, to all ranks. */
    if (launch.local_rank >= 0 && !device_choose(&settings, 0, &first) && first.kind != DEVICE_HOST)
        *ordinal = launch.local_rank % MAX(gpu_engine.count_devices(first.kind), 1);
    return ncclSuccess;
}

static ncclResult_t init_world(ncclComm_t *comm, const ncclConfig_t *given, const char *function)
{
    REJECT_FOR(function, !comm, "the place for the communicator is NULL");
    comm_publish(comm, NULL);
    struct config config;
    struct launch_state found;
    ncclUniqueId id;
    int ordinal = CURRENT_DEVICE;
    TRY(config_read(given, NULL, &config));
    TRY(find_world(&found, &id, &ordinal));
    return init_rank(comm, found.size, &id, found.rank, ordinal, &config);
}

ncclResult_t tuttiCommInitWorld(ncclComm_t *comm, const ncclConfig_t *config)
{
    return group_note(init_world(comm, config, __func__));
}
