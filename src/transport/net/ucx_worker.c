/* Loads and configures UCX, and holds a worker's endpoints. */
#include "transport/net/ucx_worker.h"
#include "base/log.h"
#include "bootstrap/oob/address.h"
#include "topo/identity.h"
#include "topo/pair.h"
#include "transport/net/adapters.h"
#include <dlfcn.h>
#include <signal.h>
#include <stdarg.h>

#define LOOK_UP(name) found = found && (ucx.name = dlsym(library, #name));

struct ucx_functions ucx;
static char load_error[256];

bool ucx_finds_rdma(const struct settings *settings)
{
    char names[MOST_RAILS * ADAPTER_NAME_BYTES];
    return adapters_choose(RDMA_DIRECTORY, settings, (struct adapter_user){0}, names, &(enum distance){0}) > 0;
}

/* Loading UCX installs its own handlers for these signals, which are the application's. */
static void load(void)
{
    static const int signals[] = {SIGHUP, SIGSEGV, SIGBUS, SIGFPE, SIGILL};
    struct sigaction actions[COUNT_OF(signals)];
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], NULL, &actions[i]);
    void *library = dlopen("libucp.so.0", RTLD_NOW);
    for (size_t i = 0; i < COUNT_OF(signals); i++)
        sigaction(signals[i], &actions[i], NULL);
    bool found = library;
    UCX_FUNCTIONS(LOOK_UP)
    if (!found)
        snprintf(load_error, sizeof load_error, "%s", dlerror());
}

static bool is_older_than(unsigned wanted_minor)
{
    unsigned major, minor, release;
    ucx.ucp_get_version(&major, &minor, &release);
    return major == 1 && minor < wanted_minor;
}

/* UCX's own variable wins. Before 1.17, UCX knows its devices' settings without their prefix. */
__attribute__((format(printf, 3, 4))) static void set(ucp_config_t *config, const char *variable, const char *format,
                                                      ...)
{
    bool is_bare = is_older_than(17) && strcmp(variable, "UCX_IB_GID_INDEX") == 0;
    char value[MOST_RAILS * ADAPTER_NAME_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(value, sizeof value, format, arguments);
    va_end(arguments);
    if (getenv(variable))
        return;
    log_info(LOG_NET, "using %s=%s", variable, value);
    ucx.ucp_config_modify(config, variable + strlen(is_bare ? "UCX_IB_" : "UCX_"), value);
}

/* Without RDMA, UCX uses TCP on the interface that the library would. With it, UCX must not fall back on TCP. */
static ncclResult_t configure(struct ucx_worker *worker, const struct team *team, ucp_config_t *config)
{
    const struct settings *settings = &team->settings;
    /* A probe of a peer that has left would reset the connection under the data that it sent last. */
    set(config, "UCX_KEEPALIVE_INTERVAL", "inf");
    /* The receiver fetches. A sender that wrote could do so after the receiver had withdrawn its memory. */
    set(config, "UCX_RNDV_SCHEME", "get_zcopy");
    char names[MOST_RAILS * ADAPTER_NAME_BYTES];
    struct adapter_user user = {team->gpu.device.address, team->local_rank, team->nlocal};
    int count = adapters_choose(RDMA_DIRECTORY, settings, user, names, &worker->adapters.distance);
    if (!count) {
        struct interface chosen[ENDPOINT_ADDRESSES];
        TRY(interfaces_choose(settings, chosen, &count));
        worker->only_copies = !getenv("UCX_TLS");
        set(config, "UCX_TLS", "tcp");
        if (count)
            set(config, "UCX_NET_DEVICES", "%s", chosen[0].name);
        return ncclSuccess;
    }
    /* UCX knows GPU memory only through its transport that copies it. A copy would be a GPU call that a stream waits
     * for, and before 1.19 nothing forbids one. */
    bool offers_gpu = worker->adapters.takes_gpu_memory =
        team->device != DEVICE_HOST && !settings->heal && !settings->checksum &&
        gpudirect_reaches(settings, worker->adapters.distance) && !is_older_than(19);
    set(config, "UCX_TLS", "ib%s", !offers_gpu ? "" : team->device == DEVICE_HIP ? ",rocm_copy" : ",cuda_copy");
    if (offers_gpu)
        set(config, "UCX_MEMTYPE_COPY_ENABLE", "n");
    set(config, "UCX_NET_DEVICES", "%s", names);
    long paths = MIN(settings->ib_queue_pairs, MOST_RAILS / count);
    set(config, "UCX_MAX_RNDV_RAILS", "%ld", MAX(count * paths, 2));
    if (paths > 1)
        set(config, "UCX_IB_NUM_PATHS", "%ld", paths);
    if (settings->ib_gid_index >= 0)
        set(config, "UCX_IB_GID_INDEX", "%ld", settings->ib_gid_index);
    if (settings->ib_traffic_class >= 0)
        set(config, "UCX_IB_TRAFFIC_CLASS", "%ld", settings->ib_traffic_class);
    if (settings->ib_service_level >= 0)
        set(config, "UCX_IB_SL", "%ld", settings->ib_service_level);
    return ncclSuccess;
}

static ucs_status_t create(struct ucx_worker *worker, const ucp_config_t *config, ucp_am_recv_callback_t on_message)
{
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES | UCP_PARAM_FIELD_MT_WORKERS_SHARED,
                           .features = UCP_FEATURE_AM | UCP_FEATURE_WAKEUP,
                           .mt_workers_shared = worker->adapters.takes_gpu_memory};
    ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucp_am_handler_param_t handler = {.field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_CB |
                                                    UCP_AM_HANDLER_PARAM_FIELD_ARG,
                                      .cb = on_message,
                                      .arg = worker};
    return ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &worker->context)
               ?: ucx.ucp_worker_create(worker->context, &mode, &worker->handle)
               ?: ucx.ucp_worker_get_efd(worker->handle, &worker->event_fd)
               ?: ucx.ucp_worker_set_am_recv_handler(worker->handle, &handler);
}

ncclResult_t ucx_worker_start(struct ucx_worker *worker, const struct team *team, ucp_am_recv_callback_t on_message)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_error[0])
        return fail(ncclSystemError, "cannot load UCX: %s. Install it, or set NCCL_NET=Socket", load_error);
    TRY(random_bytes(&worker->id, sizeof worker->id));
    ucp_config_t *config;
    ucs_status_t status = ucx.ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return fail(ncclSystemError, "UCX rejects its UCX_ settings: %s", ucx.ucs_status_string(status));
    ncclResult_t result = configure(worker, team, config);
    if (result == ncclSuccess && (status = create(worker, config, on_message)) != UCS_OK)
        result = fail(ncclSystemError, "UCX cannot start: %s. Check /dev/infiniband, UCX_TLS and UCX_NET_DEVICES",
                      ucx.ucs_status_string(status));
    ucx.ucp_config_release(config);
    ucp_context_attr_t known = {.field_mask = UCP_ATTR_FIELD_MEMORY_TYPES};
    if (result == ncclSuccess && worker->adapters.takes_gpu_memory)
        worker->adapters.takes_gpu_memory = ucx.ucp_context_query(worker->context, &known) == UCS_OK &&
                                            known.memory_types >> ucx_memory_type(team->device) & 1;
    return result;
}

void ucx_worker_stop(struct ucx_worker *worker)
{
    for (struct ucx_peer *peer = SLIST_FIRST(&worker->peers); peer; peer = SLIST_NEXT(peer, entry))
        ucx_peer_close(peer);
    while (worker->handle && ucx.ucp_worker_progress(worker->handle))
        ;
    if (worker->handle)
        ucx.ucp_worker_destroy(worker->handle);
    if (worker->context)
        ucx.ucp_cleanup(worker->context);
    for (struct ucx_peer *peer; (peer = SLIST_FIRST(&worker->peers)); free(peer))
        SLIST_REMOVE_HEAD(&worker->peers, entry);
}

void ucx_worker_enter(struct ucx_worker *worker)
{
    pthread_mutex_lock(&worker->lock);
    worker->in_use = true;
    /* The caller may use up the event that would have woken the helper. */
    if (worker->helper_sleeps)
        doorbell_ring(&worker->helper_doorbell, worker->helper_doorbell.name);
    worker->helper_sleeps = false;
}

static void on_error(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    struct ucx_peer *peer = context;
    (void)endpoint;
    peer->worker->epoch += !peer->broken;
    peer->broken = peer->broken ?: status;
    peer->worker->review_at = 0;
}

/* UCX pairs two workers' endpoints in the order in which each makes them. So both tell them apart by the same key. */
struct ucx_peer *ucx_peer_find(const struct ucx_port *port, const struct ucx_address *address)
{
    struct ucx_worker *worker = port->worker;
    uint64_t key = hash_mix(worker->id, port->address->epoch) + hash_mix(address->worker_id, address->epoch);
    struct ucx_peer *peer = SLIST_FIRST(&worker->peers);
    while (peer && peer->key != key)
        peer = SLIST_NEXT(peer, entry);
    if (peer || !(peer = malloc(sizeof *peer)))
        return peer;
    const struct settings *settings = &port->team->settings;
    *peer = (struct ucx_peer){.worker = worker, key, .only_copies = worker->only_copies || address->only_copies};
    peer->probe_limit = settings->heal && !peer->only_copies ? settings->link_timeout / 2 : 0;
    SLIST_INSERT_HEAD(&worker->peers, peer, entry);
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = (const ucp_address_t *)address->bytes,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_error, peer}};
    ucs_status_t status = ucx.ucp_ep_create(worker->handle, &params, &peer->endpoint);
    if (status != UCS_OK)
        on_error(peer, NULL, status);
    return peer;
}

static void end_probe(struct ucx_peer *peer)
{
    if (UCS_PTR_IS_PTR(peer->probe))
        ucx.ucp_request_free(peer->probe);
    peer->probe = NULL;
    peer->probe_clock = (struct stopwatch){0};
}

/* A driver may never report a dead port, and UCX tries for minutes to set up an endpoint. An adapter acknowledges a
 * flush even if its process is stopped. */
void ucx_probe_peers(struct ucx_worker *worker)
{
    worker->needs_probes = false;
    for (struct ucx_peer *peer = SLIST_FIRST(&worker->peers); peer; peer = SLIST_NEXT(peer, entry)) {
        if (peer->broken || !peer->probe_limit)
            continue;
        if (!UCS_PTR_IS_PTR(peer->probe) || ucx.ucp_request_check_status(peer->probe) != UCS_INPROGRESS) {
            end_probe(peer);
            peer->probe = peer->was_used ? ucx.ucp_ep_flush_nbx(peer->endpoint, &(ucp_request_param_t){0}) : NULL;
            peer->was_used = false;
        } else if (stopwatch_read(&peer->probe_clock) > peer->probe_limit) {
            on_error(peer, NULL, UCS_ERR_ENDPOINT_TIMEOUT);
        }
        worker->needs_probes |= peer->probe != NULL;
    }
}

void ucx_peer_close(struct ucx_peer *peer)
{
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (!peer->endpoint)
        return;
    on_error(peer, NULL, UCS_ERR_CANCELED);
    end_probe(peer);
    ucs_status_ptr_t closing = ucx.ucp_ep_close_nbx(peer->endpoint, &at_once);
    peer->endpoint = NULL;
    if (UCS_PTR_IS_PTR(closing))
        ucx.ucp_request_free(closing);
}
