/* Chooses the transport between hosts, alike on all ranks, and makes links of it. */
#include "base/log.h"
#include "bootstrap/control.h"
#include "transport/net/socket_threads.h"
#include "transport/net/ucx.h"

/* More than these gain a rank little, and ranks of other communicators may need the cores that look free. */
enum { MOST_THREADS_OF_RANK = 7 };

struct network {
    struct ucx_port *port;
    char *addresses; /* by rank */
    size_t address_bytes;
};

bool network_has_rdma(const struct settings *settings)
{
    return settings->net != NET_SOCKET && !settings->ib_disable && ucx_finds_rdma();
}

/* Leaves the network without addresses if any rank has no port. */
static ncclResult_t share_addresses(struct team *team, struct network *network)
{
    size_t size = 0, smallest = SIZE_MAX, largest = 0;
    const void *address = network->port ? ucx_port_address(network->port, &size) : NULL;
    size_t *sizes = calloc(team->nranks, sizeof *sizes);
    ncclResult_t result =
        sizes ? bootstrap_allgather(team, &size, sizes, sizeof size) : fail_errno("cannot allocate a table");
    for (int rank = 0; result == ncclSuccess && rank < team->nranks; rank++) {
        smallest = MIN(smallest, sizes[rank]);
        largest = MAX(largest, sizes[rank]);
    }
    free(sizes);
    if (result != ncclSuccess || !address || smallest == 0 || largest == 0)
        return result;
    char *addresses = network->addresses = calloc(team->nranks, largest);
    if (!addresses)
        return fail_errno("cannot allocate a table of UCX addresses");
    network->address_bytes = largest;
    team->network = "UCX";
    return bootstrap_allgather(team, memcpy(addresses + team->rank * largest, address, size), addresses, largest);
}

ncclResult_t network_open(struct team *team)
{
    struct team_control *control = team->control;
    enum net_kind wanted = team->settings.net;
    team->network = "Socket";
    if (team->nhosts == 1 || wanted == NET_SOCKET)
        return ncclSuccess;
    int lacking = 0;
    while (lacking < team->nranks && control->peer_infos[lacking].has_rdma)
        lacking++;
    bool encrypted = control->listener.credentials.key.present;
    char who[RANK_TEXT_BYTES];
    if (wanted == NET_AUTO && (encrypted || lacking < team->nranks))
        return ncclSuccess;
    if (encrypted)
        return fail(ncclInvalidUsage,
                    "ncclSetEncryption cannot protect UCX links. Unset NCCL_NET, or set it to Socket");
    if (wanted == NET_IB && lacking < team->nranks)
        return fail(ncclInvalidUsage, "NCCL_NET=IB, but %s has no RDMA port that is up, or has NCCL_IB_DISABLE=1",
                    team_describe(team, lacking, who));
    control->network = TRY_ALLOC(calloc(1, sizeof *control->network), "the network's state");
    ncclResult_t result = ucx_port_open(&team->settings, &team->doorbell, &control->network->port);
    if (wanted != NET_AUTO)
        TRY(result);
    if (result != ncclSuccess)
        log_notice("using TCP although every rank has an RDMA device: %s", error_text());
    return share_addresses(team, control->network);
}

void network_close(struct team *team)
{
    struct network *network = team->control->network;
    if (!network)
        return;
    if (network->port)
        ucx_port_close(network->port, !team->failure);
    free(network->addresses);
    free(network);
}

static int count_processors(const uint64_t processors[PROCESSOR_WORDS])
{
    int count = 0;
    for (int i = 0; i < PROCESSOR_WORDS; i++)
        count += __builtin_popcountll(processors[i]);
    return count;
}

/* A host rank keeps one core busy, and a GPU rank two, with its proxy. The ranks that may run on this rank's cores
 * share the rest evenly. */
void network_size_striping(const struct team_control *control, struct striping *striping)
{
    const struct team *team = control->team;
    const struct peer_info *own = &control->own;
    int spare = count_processors(own->processors), sharing = 0, in_process = 0;
    for (const struct peer_info *peer = control->peer_infos; peer < control->peer_infos + team->nranks; peer++) {
        uint64_t common = 0;
        for (int i = 0; peer->machine == own->machine && i < PROCESSOR_WORDS; i++)
            common |= peer->processors[i] & own->processors[i];
        if (!common)
            continue;
        spare -= peer->device == DEVICE_HOST ? 1 : 2;
        sharing++;
        in_process += peer->process == own->process && peer->host == own->host;
    }
    long threads = team->settings.socket_threads, each = team->settings.sockets_per_thread;
    long own_threads =
        MIN(threads < 0 ? MIN(MAX(spare, 0) / MAX(sharing, 1), MOST_THREADS_OF_RANK) : threads, MOST_SOCKET_THREADS);
    striping->threads = (int)(threads < 0 ? own_threads * in_process : own_threads);
    /* The calling thread works too. */
    long width = each >= 0 ? own_threads * MIN(each, MOST_STRIPES) : own_threads + (own_threads > 0);
    striping->width = (int)MIN(width, MOST_STRIPES);
}

bool network_is_tcp(const struct team_control *control)
{
    return !control->network || !control->network->addresses;
}

ncclResult_t network_link(const struct team_control *control, struct connection *connection, enum lane lane,
                          struct link **link)
{
    const struct network *network = control->network;
    return ucx_link_open(network->port, network->addresses + connection->peer * network->address_bytes,
                         control->team->rank * LANES + lane, connection->peer * LANES + lane, connection->watcher.fd,
                         link);
}
