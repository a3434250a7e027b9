#include "core/communicator.h"
#include "base/log.h"
#include "core/operators.h"
#include "diag/diagnose.h"
#include "mem/window.h"

/* A handle's memory is never given back, and is reused only after this many others. So a stale handle gets an error,
 * and a thread that races with Abort touches nothing that has been freed. */
enum { SPARES_KEPT = 256 };

static struct {
    pthread_mutex_t lock;
    struct ncclComm *oldest, *newest;
    int count;
} spares = {PTHREAD_MUTEX_INITIALIZER};

#define FIRST_MAGIC UINT64_C(0x7475747469000000)
uint64_t comm_magic = FIRST_MAGIC;

/* A forked child has none of the threads behind its parent's handles. */
static void disown_handles(void)
{
    comm_magic++;
    spares = (typeof(spares)){PTHREAD_MUTEX_INITIALIZER};
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, disown_handles);
}

bool comm_is_inherited(const struct ncclComm *comm)
{
    return comm->magic >= FIRST_MAGIC && comm->magic < comm_magic;
}

static struct ncclComm *take_spare(void)
{
    struct ncclComm *comm = NULL;
    pthread_mutex_lock(&spares.lock);
    if (spares.count > SPARES_KEPT) {
        comm = spares.oldest;
        spares.oldest = comm->next_spare;
        spares.count--;
    }
    pthread_mutex_unlock(&spares.lock);
    return comm ?: calloc(1, sizeof *comm);
}

static void keep_spare(struct ncclComm *comm)
{
    size_t kept = offsetof(struct ncclComm, obstacles);
    memset((char *)comm + kept, 0, sizeof *comm - kept);
    LOCK_GUARD(&spares.lock);
    *(spares.count++ ? &spares.newest->next_spare : &spares.oldest) = comm;
    spares.newest = comm;
}

ncclResult_t comm_create(const struct config *config, int rank, int nranks, struct ncclComm **made)
{
    struct team *team;
    TRY(team_create(&team));
    struct ncclComm *comm = take_spare();
    if (!comm) {
        team_destroy(team);
        return fail(ncclSystemError, "Out of host memory for a communicator");
    }
    struct settings *settings = &team->settings;
    team->rank = rank;
    team->nranks = nranks;
    team->call = config->call;
    memcpy(team->name, config->name, sizeof team->name);
    if (config->net[0] && settings_net_kind(settings) == NET_AUTO)
        memcpy(settings->net, config->net, sizeof config->net);
    comm->team = team;
    comm->config = *config;
    comm->config.max_blocks = (int)settings->max_ctas ?: config->max_blocks;
    if (settings->comm_blocking >= 0)
        comm->config.blocking = settings->comm_blocking;
    comm->obstacles = OBSTACLE_UNBUILT;
    comm->magic = comm_magic;
    comm->holds = HOLD_OPEN + HOLD_USER;
    *made = comm;
    return ncclSuccess;
}

bool comm_close(struct ncclComm *comm)
{
    return atomic_fetch_and(&comm->holds, ~(unsigned)HOLD_OPEN) & HOLD_OPEN;
}

void comm_set_device(struct ncclComm *comm, struct gpu_device device)
{
    comm->device = device;
    comm->engine = engine_for(device.kind);
}

void comm_free(struct ncclComm *comm)
{
    comm->engine->drain(&comm->engine_rank);
    log_info(LOG_DESTROY, "comm %p rank %d nranks %d - Destroy COMPLETE", (void *)comm, comm->team->rank,
             comm->team->nranks);
    observers_close(comm);
    comm->engine->close(&comm->engine_rank);
    windows_close(comm->team);
    watchdog_stop(comm->team);
    team_destroy(comm->team);
    operators_forget(comm);
    free(comm->lineage.shrinks);
    free(comm->jobs.failure_text);
    keep_spare(comm);
}

ncclResult_t comm_refuse(const struct ncclComm *comm, const char *function)
{
    if (!comm)
        return fail(ncclInvalidArgument, "%s: the communicator is NULL", function);
    if (comm_is_inherited(comm))
        return fail(ncclInvalidUsage, "%s: the communicator belongs to the process that forked this one", function);
    if (comm->magic != comm_magic)
        return fail(ncclInvalidArgument, "%s: %p is not a communicator of this library", function, (void *)comm);
    if (!(comm->holds & HOLD_OPEN))
        return fail(ncclInvalidArgument, "%s: the communicator has been destroyed or aborted", function);
    return fail(ncclInvalidUsage,
                "%s: another thread is in a call or a group on this communicator. Give each thread its own, or use a "
                "lock",
                function);
}

void comm_abandon(struct ncclComm *comm, const char *verb)
{
    char own[64], remote[ERROR_TEXT_BYTES], who[RANK_TEXT_BYTES];
    /* Until then, another thread may be filling in the members. */
    if (!comm->joined)
        snprintf(who, sizeof who, "rank %d", team_known_as(comm->team, comm->team->rank));
    else
        team_describe(comm->team, comm->team->rank, who);
    snprintf(own, sizeof own, "This rank has %s the communicator", verb);
    snprintf(remote, sizeof remote, "%s has %s the communicator", who, verb);
    append_recent_failure(remote);
    team_abandon(comm->team, own, remote);
}

void comm_revoke(struct ncclComm *comm)
{
    comm->obstacles |= OBSTACLE_REVOKED;
    comm_abandon(comm, "revoked");
}
