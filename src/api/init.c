/* The calls that make communicators: by id, or from another. */
#include "core/init.h"
#include "api/checks.h"
#include "core/recovery.h"
#include <tutti.h>

static ncclResult_t join(ncclComm_t *handle, int nranks, const ncclUniqueId *id, int rank, int ordinal,
                         const ncclConfig_t *given, const char *function)
{
    struct config config;
    REJECT_FOR(function, !handle, "the place for the communicator is NULL");
    comm_publish(handle, NULL);
    REJECT_FOR(function, nranks < 1 || nranks > MAX_RANKS, "a communicator has 1 to %d ranks, not %d", MAX_RANKS,
               nranks);
    REJECT_FOR(function, rank < 0 || rank >= nranks, "the rank is %d, but must be 0 to %d", rank, nranks - 1);
    TRY(config_read(given, NULL, &config));
    config.call = function;
    return init_rank(handle, nranks, id, rank, ordinal, &config);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id)
{
    REQUIRE(id);
    return team_make_id(id);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank)
{
    return group_note(join(comm, nranks, &id, rank, CURRENT_DEVICE, NULL, __func__));
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank, ncclConfig_t *config)
{
    return group_note(join(comm, nranks, &id, rank, CURRENT_DEVICE, config, __func__));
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
    return group_note(join(comm, nranks, ids, rank, CURRENT_DEVICE, config, __func__));
}

static ncclResult_t init_all(ncclComm_t *comms, int nranks, const int *devices, const char *function)
{
    REJECT_FOR(function, !comms || nranks < 1 || nranks > MAX_RANKS,
               "it takes places for 1 to %d communicators, not %d", MAX_RANKS, comms ? nranks : 0);
    struct settings settings;
    struct gpu_device first;
    TRY(settings_load(&settings));
    TRY(device_choose(&settings, 0, &first));
    int ngpus = first.kind == DEVICE_HOST ? 0 : gpu_engine.count_devices(first.kind);
    for (int rank = 0; rank < nranks && devices && ngpus; rank++)
        REJECT_FOR(function, devices[rank] < 0 || devices[rank] >= ngpus,
                   "rank %d asks for GPU %d, but they are 0 to %d", rank, devices[rank], ngpus - 1);
    ncclUniqueId id;
    TRY(team_make_id(&id));
    for (int rank = 0; rank < nranks; rank++) {
        int ordinal = !ngpus ? CURRENT_DEVICE : devices ? devices[rank] : rank % ngpus;
        TRY(join(&comms[rank], nranks, &id, rank, ordinal, NULL, function));
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices)
{
    group_start();
    return group_end(init_all(comms, nranks, devices, __func__));
}

static ncclResult_t check_parent(struct ncclComm *parent, ncclComm_t *child, const ncclConfig_t *given,
                                 struct config *config, const char *function)
{
    REJECT_FOR(function, !child, "the place for the new communicator is NULL");
    /* Earlier jobs need no waiting for, as this one queues behind them. */
    if (parent->obstacles & ~(unsigned)(OBSTACLE_JOBS | OBSTACLE_REVOKED))
        TRY(comm_pass_obstacles(parent, OBSTACLE_REVOKED, function));
    TRY(config_read(given, &parent->config, config));
    config->call = function;
    return ncclSuccess;
}

static ncclResult_t split(ncclComm_t comm, int color, int key, ncclComm_t *child, const ncclConfig_t *given,
                          const char *function)
{
    HOLD_FOR(comm, function);
    struct config config;
    return check_parent(comm, child, given, &config, function) ?: comm_split(comm, color, key, &config, child);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config)
{
    return group_note(split(comm, color, key, child, config, __func__));
}

static ncclResult_t shrink(ncclComm_t comm, const int *ranks, int count, ncclComm_t *child, const ncclConfig_t *given,
                           int flags, const char *function)
{
    HOLD_FOR(comm, function);
    const struct team *team = comm->team;
    struct config config;
    TRY(check_parent(comm, child, given, &config, function));
    REJECT_FOR(function, flags & ~NCCL_SHRINK_ABORT, "%#x is not a flag", flags);
    REJECT_FOR(function, !ranks || count < 1, "there is no rank to exclude");
    for (int i = 0; i < count; i++) {
        REJECT_FOR(function, ranks[i] < 0 || ranks[i] >= team->nranks, "it excludes rank %d, but the ranks are 0 to %d",
                   ranks[i], team->nranks - 1);
        REJECT_FOR(function, ranks[i] == team->rank, "rank %d excludes itself. Only the ranks that stay call it",
                   team->rank);
    }
    return comm_shrink(comm, ranks, count, flags & NCCL_SHRINK_ABORT, &config, child);
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child, ncclConfig_t *config,
                            int flags)
{
    return group_note(shrink(comm, excluded, nexcluded, child, config, flags, __func__));
}

static ncclResult_t recover(ncclComm_t comm, ncclComm_t *survivors, int *old_ranks, const ncclConfig_t *given,
                            const char *function)
{
    HOLD_FOR(comm, function);
    struct config config;
    return check_parent(comm, survivors, given, &config, function) ?: comm_recover(comm, &config, survivors, old_ranks);
}

ncclResult_t tuttiCommRecover(ncclComm_t comm, ncclComm_t *survivors, int *old_ranks, ncclConfig_t *config)
{
    return group_note(recover(comm, survivors, old_ranks, config, __func__));
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id)
{
    HOLD(comm);
    REQUIRE(id);
    TRY(comm_pass_obstacles(comm, OBSTACLE_REVOKED, __func__));
    comm_grow_id(comm, id);
    return ncclSuccess;
}

static ncclResult_t grow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *child,
                         const ncclConfig_t *given, const char *function)
{
    REJECT_FOR(function, !comm && !id, "a newcomer needs the id from ncclCommGetUniqueId");
    if (!comm)
        return join(child, nranks, id, rank, CURRENT_DEVICE, given, function);
    HOLD_FOR(comm, function);
    struct config config;
    TRY(check_parent(comm, child, given, &config, function));
    REJECT_FOR(function, rank != -1, "a member keeps its rank, and passes -1, not %d", rank);
    REJECT_FOR(function, nranks <= comm->team->nranks || nranks > MAX_RANKS, "the new size is %d, but must be %d to %d",
               nranks, comm->team->nranks + 1, MAX_RANKS);
    return comm_grow(comm, nranks, &config, child);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank, ncclComm_t *child,
                          ncclConfig_t *config)
{
    return group_note(grow(comm, nranks, id, rank, child, config, __func__));
}
