/* Shares a worker among a process's communicators. UCX moves nothing unless it is called: not the tail of a send, nor
 * its answers to a peer. So a helper thread calls it whenever the application has not for a millisecond, and sleeps
 * when there is nothing to do. */
#include "topo/identity.h"
#include "transport/net/ucx_worker.h"

static LIST_HEAD(, ucx_worker) workers;
static pthread_mutex_t workers_lock = PTHREAD_MUTEX_INITIALIZER;

static void *help(void *argument)
{
    struct ucx_worker *worker = argument;
    struct pollfd events[] = {{worker->helper_doorbell.fd, POLLIN}, {worker->event_fd, POLLIN}};
    pthread_mutex_lock(&worker->lock);
    for (uint64_t probed_at = 0; !worker->helper_must_end;) {
        if (worker->needs_probes && now_ns() - probed_at >= WATCHDOG_TICK) {
            ucx_probe_peers(worker);
            probed_at = now_ns();
        }
        bool in_use = worker->in_use;
        bool sleeps = !in_use && !ucx_progress(worker) && ucx.ucp_worker_arm(worker->handle) != UCS_ERR_BUSY;
        int longest = worker->review_at != NEVER ? 1 : worker->needs_probes ? (int)(WATCHDOG_TICK / MILLISECOND) : -1;
        worker->in_use = false;
        worker->helper_sleeps = sleeps;
        pthread_mutex_unlock(&worker->lock);
        if (poll(events, 1 + sleeps, sleeps ? longest : in_use) > 0 && events[0].revents)
            doorbell_silence(&worker->helper_doorbell);
        pthread_mutex_lock(&worker->lock);
    }
    pthread_mutex_unlock(&worker->lock);
    return NULL;
}

/* The peers' helpers answer a flush, so only a peer that is stopped or cut off makes it take long. */
static void flush(struct ucx_worker *worker)
{
    uint64_t since = now_ns();
    ucx_flush_links(worker);
    void *request = ucx.ucp_worker_flush_nbx(worker->handle, &(ucp_request_param_t){0});
    if (!UCS_PTR_IS_PTR(request))
        return;
    while (ucx.ucp_request_check_status(request) == UCS_INPROGRESS && now_ns() - since < GRACE_TIME)
        if (!ucx_progress(worker))
            usleep(100);
    ucx.ucp_request_free(request);
}

static void quiet(struct ucx_worker *worker, bool flushing)
{
    if (!worker->has_helper)
        return;
    ucx_worker_enter(worker);
    if (flushing)
        flush(worker);
    worker->helper_must_end = true;
    pthread_mutex_unlock(&worker->lock);
    pthread_join(worker->helper, NULL);
    worker->has_helper = false;
}

/* This runs before UCX's own destructors, which a running helper would not survive. */
static void quiet_at_exit(void)
{
    if (pthread_mutex_trylock(&workers_lock) != 0)
        return;
    for (struct ucx_worker *worker = LIST_FIRST(&workers); worker; worker = LIST_NEXT(worker, entry))
        quiet(worker, true);
    pthread_mutex_unlock(&workers_lock);
}

static void forget_in_child(void)
{
    workers_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    LIST_INIT(&workers);
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(quiet_at_exit);
}

static uint64_t kind_of(const struct team *team)
{
    const struct settings *settings = &team->settings;
    uint64_t kind = hash_text(hash_text(team->gpu.device.address, settings->ib_hca), settings->socket_ifname);
    const long numbers[] = {settings->ib_disable, settings->ib_gid_index, settings->ib_traffic_class,
                            settings->ib_queue_pairs, settings->ib_service_level};
    for (size_t i = 0; i < COUNT_OF(numbers); i++)
        kind = hash_mix(kind, numbers[i]);
    if (team->device != DEVICE_HOST && !settings->heal && !settings->checksum)
        kind = hash_text(kind + 1, settings->net_gdr_level);
    return kind;
}

static ncclResult_t start(struct ucx_worker *worker, const struct team *team)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    TRY(ucx_worker_start(worker, team, ucx_on_message));
    pthread_once(&once, install_handlers);
    TRY(doorbell_open(&worker->helper_doorbell));
    TRY(thread_start(&worker->helper, "tutti-ucx", help, worker));
    worker->has_helper = true;
    return ncclSuccess;
}

static void destroy(struct ucx_worker *worker, bool flushing)
{
    LIST_REMOVE(worker, entry);
    quiet(worker, flushing);
    ucx_worker_stop(worker);
    doorbell_close(&worker->helper_doorbell);
    free(worker->ports);
    free(worker);
}

static ncclResult_t add_port(struct ucx_worker *worker, struct ucx_port *port)
{
    LOCK_GUARD(&worker->lock);
    struct ucx_port **ports = TRY_ALLOC(reallocarray(worker->ports, worker->nports + 1, sizeof(void *)), "a UCX port");
    worker->ports = ports;
    ucp_address_t *address;
    size_t bytes;
    ucs_status_t status = ucx.ucp_worker_get_address(worker->handle, &address, &bytes);
    if (status != UCS_OK)
        return fail(ncclSystemError, "UCX has no address: %s", ucx.ucs_status_string(status));
    port->address_bytes = round_up(sizeof *port->address + bytes, _Alignof(struct ucx_address));
    if ((port->address = calloc(1, port->address_bytes))) {
        *port->address = (struct ucx_address){worker->id, worker->epoch, worker->nports, worker->only_copies};
        memcpy(port->address->bytes, address, bytes);
        ports[worker->nports++] = port;
        worker->open_ports++;
    }
    ucx.ucp_worker_release_address(worker->handle, address);
    return port->address ? ncclSuccess : fail(ncclSystemError, "out of host memory for a UCX port");
}

ncclResult_t ucx_port_open(const struct team *team, int nlinks, struct ucx_port **port)
{
    LOCK_GUARD(&workers_lock);
    struct ucx_worker *worker = LIST_FIRST(&workers);
    while (worker && worker->kind != kind_of(team))
        worker = LIST_NEXT(worker, entry);
    ncclResult_t result = ncclSuccess;
    if (!worker) {
        worker = TRY_ALLOC(malloc(sizeof *worker), "a UCX worker");
        *worker = (struct ucx_worker){PTHREAD_MUTEX_INITIALIZER, .kind = kind_of(team), .review_at = NEVER};
        LIST_INSERT_HEAD(&workers, worker, entry);
        result = start(worker, team);
    }
    struct ucx_port *made = result ? NULL : calloc(1, sizeof *made + nlinks * sizeof(void *));
    if (made)
        *made = (struct ucx_port){team, worker, .nlinks = nlinks};
    result = result ?: made ? add_port(worker, made) : fail(ncclSystemError, "out of host memory for a UCX port");
    if (result == ncclSuccess)
        *port = made;
    else
        free(made);
    if (!worker->open_ports)
        destroy(worker, false);
    return result;
}

void ucx_port_close(struct ucx_port *port, bool flushing)
{
    LOCK_GUARD(&workers_lock);
    struct ucx_worker *worker = port->worker;
    ucx_worker_enter(worker);
    worker->ports[port->address->port] = NULL;
    ucx_free_links(port);
    pthread_mutex_unlock(&worker->lock);
    free(port->address);
    free(port);
    if (!--worker->open_ports)
        destroy(worker, flushing);
}

const void *ucx_port_address(const struct ucx_port *port, size_t *size)
{
    *size = port->address_bytes;
    return port->address;
}

struct adapter_facts ucx_port_adapters(const struct ucx_port *port)
{
    return port->worker->adapters;
}

/* A context that takes GPU memory has a lock of its own. Its registrations make GPU calls, which may wait for a stream
 * that waits for the worker. */
static void guard_context(struct ucx_worker *worker, int (*lock_or_unlock)(pthread_mutex_t *lock))
{
    if (!worker->adapters.takes_gpu_memory)
        lock_or_unlock(&worker->lock);
}

ncclResult_t ucx_port_register(struct ucx_port *port, struct link_memory *memory)
{
    ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS | UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                  .address = memory->start,
                                  .length = memory->bytes,
                                  .memory_type = ucx_memory_type(memory->device)};
    ucp_mem_h key;
    struct ucx_worker *worker = port->worker;
    guard_context(worker, pthread_mutex_lock);
    ucs_status_t status = ucx.ucp_mem_map(worker->context, &range, &key);
    guard_context(worker, pthread_mutex_unlock);
    if (status != UCS_OK)
        return fail(ncclSystemError, "UCX cannot register %zu bytes: %s", memory->bytes, ucx.ucs_status_string(status));
    memory->key = key;
    return ncclSuccess;
}

void ucx_port_deregister(struct ucx_port *port, struct link_memory *memory)
{
    guard_context(port->worker, pthread_mutex_lock);
    ucx.ucp_mem_unmap(port->worker->context, memory->key);
    guard_context(port->worker, pthread_mutex_unlock);
    memory->key = NULL;
}
