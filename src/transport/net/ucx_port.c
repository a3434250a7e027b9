/* UCX moves nothing unless it is called: not the tail of a send, nor its answers to a peer that is connecting. So a
 * helper thread calls it whenever the application has not for a millisecond, and sleeps when there is nothing to do. */
#include "transport/net/ucx_port.h"
#include "bootstrap/oob/address.h"
#include <dlfcn.h>
#include <glob.h>
#include <signal.h>

#define LOOK_UP(name) found = found && (ucx.name = dlsym(library, #name));

struct ucx_functions ucx;
static char load_error[256];
static LIST_HEAD(, ucx_port) open_ports;
static pthread_mutex_t open_ports_lock = PTHREAD_MUTEX_INITIALIZER;

bool ucx_finds_rdma(void)
{
    glob_t found;
    bool active = false;
    if (glob("/sys/class/infiniband/*/ports/*", 0, NULL, &found) != 0)
        return false;
    for (size_t i = 0; i < found.gl_pathc; i++) {
        char state[32] = "";
        read_first_line(found.gl_pathv[i], "state", state, sizeof state);
        active |= strstr(state, "ACTIVE") != NULL;
    }
    globfree(&found);
    return active;
}

void ucx_port_enter(struct ucx_port *port)
{
    pthread_mutex_lock(&port->lock);
    port->in_use = true;
    /* The caller may use up the event that would have woken the helper. */
    if (port->helper_sleeps)
        doorbell_ring(&port->helper_doorbell, port->helper_doorbell.name);
    port->helper_sleeps = false;
}

/* True if UCX has nothing left to do, and will signal when it has. */
static bool drive(struct ucx_port *port)
{
    if (!ucx.ucp_worker_progress(port->worker))
        return ucx.ucp_worker_arm(port->worker) != UCS_ERR_BUSY;
    doorbell_ring(port->doorbell, port->doorbell->name);
    return false;
}

static void *help(void *argument)
{
    struct ucx_port *port = argument;
    struct pollfd events[] = {{port->helper_doorbell.fd, POLLIN}, {port->event_fd, POLLIN}};
    pthread_mutex_lock(&port->lock);
    while (!port->helper_must_end) {
        bool in_use = port->in_use, sleeps = !in_use && drive(port);
        port->in_use = false;
        port->helper_sleeps = sleeps;
        pthread_mutex_unlock(&port->lock);
        if (poll(events, 1 + sleeps, sleeps ? -1 : in_use) > 0 && events[0].revents)
            doorbell_silence(&port->helper_doorbell);
        pthread_mutex_lock(&port->lock);
    }
    pthread_mutex_unlock(&port->lock);
    return NULL;
}

static void stop_helper(struct ucx_port *port)
{
    if (!port->has_helper)
        return;
    ucx_port_enter(port);
    port->helper_must_end = true;
    pthread_mutex_unlock(&port->lock);
    pthread_join(port->helper, NULL);
    port->has_helper = false;
}

/* The peers' helpers answer a flush, so only a peer that is stopped or cut off makes it take long. */
static void flush(struct ucx_port *port)
{
    uint64_t deadline = now_ns() + GRACE_TIME;
    ucx_port_enter(port);
    void *request = ucx.ucp_worker_flush_nbx(port->worker, &(ucp_request_param_t){0});
    if (UCS_PTR_IS_PTR(request)) {
        while (ucx.ucp_request_check_status(request) == UCS_INPROGRESS && now_ns() < deadline)
            if (drive(port))
                usleep(100);
        ucx.ucp_request_free(request);
    }
    pthread_mutex_unlock(&port->lock);
}

/* This runs before UCX's own destructors, which a running helper would not survive. */
static void quiet_at_exit(void)
{
    if (pthread_mutex_trylock(&open_ports_lock) != 0)
        return;
    struct ucx_port *port;
    LIST_FOREACH(port, &open_ports, entry)
    {
        if (port->pid != getpid())
            continue;
        flush(port);
        stop_helper(port);
    }
    pthread_mutex_unlock(&open_ports_lock);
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
    if (found)
        atexit(quiet_at_exit);
    else
        snprintf(load_error, sizeof load_error, "%s", dlerror());
}

/* Without RDMA, UCX uses TCP on the interface that the library would. UCX's own variables win. */
static ncclResult_t configure(const struct settings *settings, ucp_config_t *config)
{
    /* A probe of a peer that has left would reset the connection under the data that it sent last. */
    ucx.ucp_config_modify(config, "KEEPALIVE_INTERVAL", "inf");
    if (!settings->ib_disable && ucx_finds_rdma())
        return ncclSuccess;
    struct interface chosen[ENDPOINT_ADDRESSES];
    int count;
    TRY(interfaces_choose(settings, chosen, &count));
    if (!getenv("UCX_TLS"))
        ucx.ucp_config_modify(config, "TLS", "tcp");
    if (count && !getenv("UCX_NET_DEVICES"))
        ucx.ucp_config_modify(config, "NET_DEVICES", chosen[0].name);
    return ncclSuccess;
}

static ucs_status_t start_worker(struct ucx_port *port)
{
    ucp_worker_params_t mode = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                .thread_mode = UCS_THREAD_MODE_SERIALIZED};
    ucs_status_t status = ucx.ucp_worker_create(port->context, &mode, &port->worker);
    if (status == UCS_OK)
        status = ucx.ucp_worker_get_efd(port->worker, &port->event_fd);
    return status == UCS_OK ? ucx.ucp_worker_get_address(port->worker, &port->address, &port->address_size) : status;
}

static ncclResult_t start(const struct settings *settings, struct ucx_port *port)
{
    ucp_config_t *config;
    ucs_status_t status = ucx.ucp_config_read(NULL, NULL, &config);
    if (status != UCS_OK)
        return fail(ncclSystemError, "UCX rejects its UCX_ settings: %s", ucx.ucs_status_string(status));
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ncclResult_t result = configure(settings, config);
    if (result == ncclSuccess)
        status = ucx.ucp_init_version(UCP_API_MAJOR, UCP_API_MINOR, &wanted, config, &port->context);
    ucx.ucp_config_release(config);
    TRY(result);
    if (status != UCS_OK || (status = start_worker(port)) != UCS_OK)
        return fail(ncclSystemError, "UCX cannot start: %s. Check UCX_TLS and UCX_NET_DEVICES, or set NCCL_NET=Socket",
                    ucx.ucs_status_string(status));
    TRY(doorbell_open(&port->helper_doorbell));
    TRY(thread_start(&port->helper, "tutti-ucx", help, port));
    port->has_helper = true;
    return ncclSuccess;
}

ncclResult_t ucx_port_open(const struct settings *settings, const struct doorbell *doorbell, struct ucx_port **port)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    if (load_error[0])
        return fail(ncclSystemError, "cannot load UCX: %s. Install it, or set NCCL_NET=Socket", load_error);
    struct ucx_port *made = TRY_ALLOC(malloc(sizeof *made), "a UCX port");
    *made = (struct ucx_port){PTHREAD_MUTEX_INITIALIZER, .doorbell = doorbell, .pid = getpid()};
    ncclResult_t result = start(settings, made);
    if (result != ncclSuccess) {
        ucx_port_destroy(made);
        return result;
    }
    pthread_mutex_lock(&open_ports_lock);
    LIST_INSERT_HEAD(&open_ports, made, entry);
    pthread_mutex_unlock(&open_ports_lock);
    *port = made;
    return ncclSuccess;
}

void ucx_port_stop(struct ucx_port *port, bool flushing)
{
    pthread_mutex_lock(&open_ports_lock);
    LIST_REMOVE(port, entry);
    pthread_mutex_unlock(&open_ports_lock);
    stop_helper(port);
    if (flushing)
        flush(port);
}

void ucx_port_destroy(struct ucx_port *port)
{
    while (port->worker && ucx.ucp_worker_progress(port->worker))
        ;
    if (port->address)
        ucx.ucp_worker_release_address(port->worker, port->address);
    if (port->worker)
        ucx.ucp_worker_destroy(port->worker);
    if (port->context)
        ucx.ucp_cleanup(port->context);
    doorbell_close(&port->helper_doorbell);
    free(port);
}

const void *ucx_port_address(const struct ucx_port *port, size_t *size)
{
    *size = port->address_size;
    return port->address;
}
