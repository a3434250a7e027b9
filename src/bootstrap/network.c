/* Chooses the transport between hosts, alike on all ranks. */
#include "base/log.h"
#include "bootstrap/control.h"
#include "transport/net/plugin.h"
#include "transport/net/ucx.h"
#include <sys/resource.h>

bool network_has_rdma(const struct settings *settings)
{
    return settings_net_kind(settings) != NET_SOCKET && ucx_finds_rdma(settings);
}

/* What one rank made of a step towards a transport, and what all did. */
struct rank_step {
    bool has_failed, has_timed_out;
    uint32_t address_bytes;
};

struct rank_count {
    int failures, reporter;
    size_t longest_address;
};

/* A set-up collective. A timeout may be the mere result of another rank's failure, which is then reported. */
static ncclResult_t count_ranks(struct team *team, struct rank_step own, struct rank_count *tally)
{
    struct rank_step *all = TRY_ALLOC(calloc(team->nranks, sizeof *all), "a table");
    ncclResult_t result = bootstrap_allgather(team, &own, all, sizeof own);
    *tally = (struct rank_count){.reporter = -1};
    for (int rank = 0; rank < team->nranks; rank++) {
        bool knows_more = tally->reporter < 0 || (all[tally->reporter].has_timed_out && !all[rank].has_timed_out);
        if (all[rank].has_failed && knows_more)
            tally->reporter = rank;
        tally->failures += all[rank].has_failed;
        tally->longest_address = MAX(tally->longest_address, all[rank].address_bytes);
    }
    free(all);
    return result;
}

static void give_notice(const struct team *team, const struct rank_count *tally, const char *name, const char *why)
{
    char who[RANK_TEXT_BYTES];
    if (tally->reporter == team->rank)
        log_notice("going on without %s, which %d of %d ranks cannot use. %s: %s. %s skips this attempt", name,
                   tally->failures, team->nranks, team_describe(team, team->rank, who), why,
                   team->control->network->has_passed ? "NCCL_NET_GDR_LEVEL=LOC" : "NCCL_NET=Socket");
}

static void close_network(struct network *network, bool flushing)
{
    if (network->port)
        ucx_port_close(network->port, flushing);
    free(network->addresses);
    *network = (struct network){0};
}

static void admit_trials(struct team *team, bool admits)
{
    LOOP_GUARD();
    links_admit_trials(team->control->links, admits);
}

static ncclResult_t hold_trial(struct team *team, const struct trial_memory *in_place, const char *name, bool *passed)
{
    struct rank_count tally;
    char why[ERROR_TEXT_BYTES];
    admit_trials(team, true);
    TRY(bootstrap_allgather(team, NULL, NULL, 0)); /* nobody calls a rank that is not ready */
    ncclResult_t result = trial_run(team, in_place);
    snprintf(why, sizeof why, "%s", error_text());
    TRY(count_ranks(team, (struct rank_step){result != ncclSuccess, result == ncclTimeout}, &tally));
    give_notice(team, &tally, name, why);
    admit_trials(team, false);
    *passed = !tally.failures;
    return ncclSuccess;
}

static void set_network(struct team *team, struct network network)
{
    LOOP_GUARD();
    *team->control->network = network;
}

/* Takes over the candidate, which becomes the team's network if it passes the trial on every rank. */
static ncclResult_t try_network(struct team *team, struct network candidate, const char *name)
{
    set_network(team, candidate);
    TRY(hold_trial(team, NULL, name, &candidate.has_passed));
    if (candidate.has_passed) {
        set_network(team, candidate);
        team->network = name;
    } else {
        set_network(team, (struct network){0});
        close_network(&candidate, false);
    }
    /* Nobody calls a rank that has yet to decide. */
    return bootstrap_allgather(team, NULL, NULL, 0);
}

ncclResult_t network_try_gpudirect(struct team *team, const struct trial_memory *memory, bool *passed)
{
    return hold_trial(team, memory, "GPUDirect RDMA", passed);
}

static ncclResult_t try_plugin(struct team *team, enum net_kind wanted)
{
    const struct settings *settings = &team->settings;
    char why[PLUGIN_WHY_BYTES];
    const char *name = wanted == NET_PLUGIN ? settings->net : NULL;
    struct context_guard guard = context_enter(&team->gpu);
    const struct plugin *plugin = plugin_find(settings, team->device == DEVICE_HIP, name, team->job, why);
    context_leave(&guard);
    struct rank_count tally;
    TRY(count_ranks(team, (struct rank_step){.has_failed = !plugin}, &tally));
    if (plugin && !tally.failures) {
        struct network candidate = {plugin};
        struct adapter_user user = {team->gpu.device.address, team->local_rank, team->nlocal};
        candidate.device = plugin_choose_device(plugin, user, &candidate.adapters);
        return try_network(team, candidate, plugin->table->name);
    }
    if (name || (settings->net_plugin[0] && strcasecmp(settings->net_plugin, "none") != 0) ||
        tally.failures < team->nranks)
        give_notice(team, &tally, "a net plug-in", why);
    return ncclSuccess;
}

static ncclResult_t share_addresses(struct team *team, struct network *network, const char *why)
{
    size_t size = 0;
    const void *address = network->port ? ucx_port_address(network->port, &size) : NULL;
    struct rank_count tally;
    TRY(count_ranks(team, (struct rank_step){.has_failed = !size, .address_bytes = size}, &tally));
    give_notice(team, &tally, "UCX", why);
    if (!address || tally.failures || !tally.longest_address)
        return ncclSuccess;
    size_t each = network->address_bytes = tally.longest_address;
    char *addresses = network->addresses = TRY_ALLOC(calloc(team->nranks, each), "a table of UCX addresses");
    return bootstrap_allgather(team, memcpy(addresses + team->rank * each, address, size), addresses, each);
}

static ncclResult_t try_ucx(struct team *team, bool is_demanded)
{
    struct network candidate = {0};
    char why[ERROR_TEXT_BYTES];
    ncclResult_t result = ucx_port_open(team, team->nranks * UCX_LANES, &candidate.port);
    snprintf(why, sizeof why, "%s", error_text());
    if (result == ncclSuccess || !is_demanded)
        result = share_addresses(team, &candidate, why);
    if (result == ncclSuccess && candidate.addresses) {
        candidate.adapters = ucx_port_adapters(candidate.port);
        return try_network(team, candidate, "UCX");
    }
    close_network(&candidate, false);
    return result;
}

/* One call may need a link to every rank. A soft limit below the usual one is somebody's choice, and stays. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) == 0 && limit.rlim_cur >= FD_SETSIZE)
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){limit.rlim_max, limit.rlim_max});
}

/* A port that is up may pass nothing, and a container may see devices that it cannot open. So there is a trial. */
ncclResult_t network_open(struct team *team)
{
    struct team_control *control = team->control;
    enum net_kind wanted = settings_net_kind(&team->settings);
    bool demands_ucx = wanted == NET_UCX || wanted == NET_IB;
    team->network = "Socket";
    if (team->nhosts > 1)
        raise_descriptor_limit();
    if (team->nhosts == 1 || wanted == NET_SOCKET)
        return ncclSuccess;
    bool encrypted = control->listener.credentials.key.present;
    if (encrypted && demands_ucx)
        return fail(ncclInvalidUsage,
                    "ncclSetEncryption cannot protect UCX links. Unset NCCL_NET, or set it to Socket");
    if (encrypted && wanted == NET_PLUGIN && team->rank == 0)
        log_notice("going on without %s, which ncclSetEncryption cannot protect", team->settings.net);
    if (encrypted)
        return ncclSuccess;
    int lacking = 0;
    while (lacking < team->nranks && control->peer_infos[lacking].has_rdma)
        lacking++;
    char who[RANK_TEXT_BYTES];
    if (wanted == NET_IB && lacking < team->nranks)
        return fail(ncclInvalidUsage,
                    "NCCL_NET=IB, but %s has no RDMA port that is up, or NCCL_IB_DISABLE or NCCL_IB_HCA rules it out",
                    team_describe(team, lacking, who));
    control->network = TRY_ALLOC(calloc(1, sizeof *control->network), "the network's state");
    if (!demands_ucx)
        TRY(try_plugin(team, wanted));
    return network_is_tcp(control) && (demands_ucx || lacking == team->nranks) ? try_ucx(team, demands_ucx)
                                                                               : ncclSuccess;
}

void network_close(struct team *team)
{
    if (team->control->network)
        close_network(team->control->network, !team->failure);
    free(team->control->network);
}
