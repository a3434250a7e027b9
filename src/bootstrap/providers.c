#include "bootstrap/control.h"
#include "transport/net/plugin.h"
#include "transport/net/socket_threads.h"
#include "transport/net/tcp.h"
#include "transport/net/ucx.h"

/* More than these gain a rank little, and ranks of other communicators may need the cores that look free. */
enum { MOST_THREADS_OF_RANK = 7 };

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
    return !control->network || !(control->network->port || control->network->plugin);
}

bool network_heals(const struct team_control *control, int lane)
{
    return control->network && control->network->port && control->team->settings.heal && lane != TRIAL_LANE;
}

ncclResult_t network_link(const struct team_control *control, struct connection *connection, int lane,
                          struct link **link)
{
    const struct network *network = control->network;
    if (network->plugin) {
        struct link *side;
        TRY(tcp_link_open(connection, &side));
        return plugin_link_open(network->plugin, network->device, control->team->gpu, side, &control->team->doorbell,
                                link);
    }
    connection_keep_alive(connection);
    int ucx_lane = lane + (lane == TRIAL_LANE && network->has_passed);
    return ucx_link_open(network->port, connection->peer * UCX_LANES + ucx_lane,
                         network->addresses + connection->peer * network->address_bytes,
                         control->team->rank * UCX_LANES + ucx_lane,
                         network_heals(control, lane) ? connection->watcher.fd : -1, link);
}

const struct adapter_facts *network_adapters(const struct team *team)
{
    return network_is_tcp(team->control) ? NULL : &team->control->network->adapters;
}

bool network_heals_over_tcp(const struct team *team)
{
    return network_heals(team->control, LANE_COLLECTIVE);
}

/* A plug-in registers memory with each connection, so its links do that themselves. */
ncclResult_t network_register(const struct team *team, struct link_memory *memory)
{
    const struct network *network = team->control->network;
    bool is_needed = network && network->port && !network_heals_over_tcp(team) && !team->settings.checksum;
    return is_needed ? ucx_port_register(network->port, memory) : ncclSuccess;
}

void network_deregister(const struct team *team, struct link_memory *memory)
{
    if (memory->key && !memory->loans)
        ucx_port_deregister(team->control->network->port, memory);
}
