/* A proxy's thread, and the stream's side of its jobs. */
#include "gpu/proxy/proxy.h"
#include "base/log.h"
#include "gpu/proxy/proxy_job.h"

/* Enough to fill a PCIe link. */
enum { COPY_BLOCKS = 16 };

/* A job that a stream or a graph may yet start. */
struct proxy_ticket {
    struct proxy_ticket *next;
    uint32_t number;
    bool captured, discarded;
    struct proxy_job *job;
    size_t nproxies;
    struct proxy *proxies[];
};

/* Freeing pinned memory waits for the whole GPU, which an abort must not. So a proxy that is closed, and that no
 * ticket names, lends its memory and its thread to the next one. */
struct proxy {
    struct proxy *next;
    struct gpu_device gpu;
    struct proxy_control *control; /* the staging follows it */
    uint64_t control_id;
    size_t staging_bytes;
    struct gpu_kernel copy, flag;
    struct gpu_properties properties;

    bool claimed;
    struct host_rank *host; /* NULL once closed */
    size_t tickets_naming, eager_tickets, running;
    struct proxy_ticket *tickets; /* those that this proxy's thread runs, oldest first */
    uint32_t last_number;
    pthread_cond_t has_tickets;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ticket_ended = PTHREAD_COND_INITIALIZER;
static struct proxy *proxies;

static struct proxy *proxy_of(const struct host_rank *host)
{
    struct proxy *proxy = proxies;
    while (proxy->host != host)
        proxy = proxy->next;
    return proxy;
}

static char *staging_of(const struct host_rank *host)
{
    return (char *)(proxy_of(host)->control + 1);
}

static void free_discarded(struct proxy *proxy)
{
    for (struct proxy_ticket **place = &proxy->tickets, *ticket; (ticket = *place);) {
        if (!ticket->discarded) {
            place = &ticket->next;
            continue;
        }
        *place = ticket->next;
        for (size_t i = 0; i < ticket->nproxies; i++) {
            ticket->proxies[i]->tickets_naming--;
            ticket->proxies[i]->eager_tickets -= !ticket->captured;
        }
        proxy_job_destroy(ticket->job);
        free(ticket);
        pthread_cond_broadcast(&ticket_ended);
    }
}

/* Called with the lock held, which it drops while it works. */
static void run_ticket(struct proxy *proxy, struct proxy_ticket *ticket)
{
    bool open = true;
    for (size_t i = 0; i < ticket->nproxies; i++)
        open &= ticket->proxies[i]->host != NULL;
    for (size_t i = 0; i < ticket->nproxies; i++) {
        struct proxy *each = ticket->proxies[i];
        each->running++;
        if (each->host && !open)
            team_fail(each->host->team, ncclInvalidUsage, "a group ran after one of its communicators was destroyed");
    }
    pthread_mutex_unlock(&lock);
    size_t ordered = open ? proxy_job_run(ticket->job, proxy->control) : 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < ticket->nproxies; i++)
        ticket->proxies[i]->running--;
    pthread_cond_broadcast(&ticket_ended);
    pthread_mutex_unlock(&lock);
    proxy_job_finish(ticket->job, proxy->control, ordered);
    pthread_mutex_lock(&lock);
    ticket->discarded |= !ticket->captured;
}

static void *serve(void *argument)
{
    struct proxy *proxy = argument;
    uint64_t idle_since = 0;
    pthread_mutex_lock(&lock);
    for (;;) {
        free_discarded(proxy);
        if (!proxy->tickets) {
            pthread_cond_wait(&proxy->has_tickets, &lock);
            idle_since = 0;
            continue;
        }
        uint32_t number = atomic_load(&proxy->control->started);
        if (!number) {
            pthread_mutex_unlock(&lock);
            proxy_pause(&idle_since);
            pthread_mutex_lock(&lock);
            continue;
        }
        atomic_store(&proxy->control->started, 0);
        struct proxy_ticket *ticket = proxy->tickets;
        while (ticket && ticket->number != number)
            ticket = ticket->next;
        if (ticket)
            run_ticket(proxy, ticket);
        idle_since = 0;
    }
    return NULL;
}

static struct proxy *claim_idle_proxy(const struct gpu_device *gpu, size_t staging_bytes)
{
    LOCK_GUARD(&lock);
    struct proxy *proxy = proxies;
    while (proxy &&
           (proxy->claimed || proxy->tickets_naming || proxy->staging_bytes < staging_bytes ||
            proxy->gpu.kind != gpu->kind || proxy->gpu.context != gpu->context || proxy->gpu.ordinal != gpu->ordinal))
        proxy = proxy->next;
    if (proxy)
        proxy->claimed = true;
    return proxy;
}

/* A reset of the device frees the memory, and the next context may have the same address. */
static uint64_t control_id_now(const struct proxy *proxy)
{
    struct pointer_info info;
    return runtime_pointer_info(&proxy->gpu, proxy->control, &info) == ncclSuccess ? info.id : 0;
}

static ncclResult_t set_up(struct proxy *proxy)
{
    const struct gpu_device *gpu = &proxy->gpu;
    TRY(runtime_properties(gpu, &proxy->properties));
    TRY(runtime_kernel(gpu, "proxy", "proxy_copy", &proxy->copy));
    TRY(runtime_kernel(gpu, "proxy", "proxy_flag", &proxy->flag));
    void *pinned;
    TRY(runtime_alloc(gpu, MEMORY_PINNED, sizeof *proxy->control + proxy->staging_bytes, &pinned));
    proxy->control = memset(pinned, 0, sizeof *proxy->control);
    proxy->control_id = control_id_now(proxy);
    pthread_t thread;
    TRY(thread_start(&thread, "tutti-relay", serve, proxy));
    pthread_detach(thread);
    return ncclSuccess;
}

static ncclResult_t claim_proxy(const struct gpu_device *gpu, size_t staging_bytes, struct proxy **claimed)
{
    /* One whose memory has gone stays claimed for good. */
    while ((*claimed = claim_idle_proxy(gpu, staging_bytes)))
        if (control_id_now(*claimed) == (*claimed)->control_id)
            return ncclSuccess;
    struct proxy *proxy = TRY_ALLOC(malloc(sizeof *proxy), "a relay");
    *proxy = (struct proxy){
        .gpu = *gpu, .staging_bytes = staging_bytes, .claimed = true, .has_tickets = PTHREAD_COND_INITIALIZER};
    ncclResult_t result = set_up(proxy);
    if (result != ncclSuccess) {
        runtime_free(gpu, MEMORY_PINNED, proxy->control);
        free(proxy);
        return result;
    }
    LOCK_GUARD(&lock);
    proxy->next = proxies;
    proxies = *claimed = proxy;
    return ncclSuccess;
}

ncclResult_t proxy_open(struct team *team, const struct gpu_device *device, struct proxy **opened)
{
    struct proxy *proxy;
    struct host_rank *host = NULL;
    TRY(claim_proxy(device, proxy_staging_bytes(team->nranks), &proxy));
    ncclResult_t result = host_open(team, true, &host);
    pthread_mutex_lock(&lock);
    proxy->host = host;
    proxy->claimed = result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    TRY(result);
    log_info(LOG_INIT, "rank %d: GPU buffers pass through %zu MiB of pinned host memory", team->rank,
             proxy->staging_bytes / MIB);
    *opened = proxy;
    return ncclSuccess;
}

struct host_rank *proxy_host(const struct proxy *proxy)
{
    return proxy->host;
}

void proxy_drain(struct proxy *proxy)
{
    /* A job may be queued behind another communicator's stuck work, so a failure has to be looked for here. */
    for (uint64_t since = 0; proxy->host->team->failure == ncclSuccess; proxy_pause(&since)) {
        pthread_mutex_lock(&lock);
        bool drained = !proxy->eager_tickets;
        pthread_mutex_unlock(&lock);
        if (drained)
            return;
    }
}

void proxy_close(struct proxy *proxy)
{
    struct host_rank *host = proxy->host;
    pthread_mutex_lock(&lock);
    while (proxy->running)
        pthread_cond_wait(&ticket_ended, &lock);
    proxy->host = NULL;
    proxy->claimed = false;
    pthread_mutex_unlock(&lock);
    host_close(host);
}

static ncclResult_t issue_ticket(struct proxy *proxy, const struct call *calls, size_t ncalls, bool captured,
                                 struct proxy_ticket **issued)
{
    struct proxy_job *job;
    TRY(proxy_job_create(calls, ncalls, staging_of, &job));
    size_t nranks;
    struct host_rank *const *ranks = proxy_job_ranks(job, &nranks);
    struct proxy_ticket *ticket = malloc(sizeof *ticket + nranks * sizeof(struct proxy *));
    if (!ticket) {
        proxy_job_destroy(job);
        return fail_errno("cannot allocate a group of %zu calls", ncalls);
    }
    proxy->last_number = proxy->last_number + 1 ?: 1;
    *ticket = (struct proxy_ticket){.number = proxy->last_number, .captured = captured, .job = job, .nproxies = nranks};
    for (size_t i = 0; i < nranks; i++) {
        ticket->proxies[i] = proxy_of(ranks[i]);
        ticket->proxies[i]->tickets_naming++;
        ticket->proxies[i]->eager_tickets += !captured;
    }
    struct proxy_ticket **place = &proxy->tickets;
    while (*place)
        place = &(*place)->next;
    *issued = *place = ticket;
    pthread_cond_signal(&proxy->has_tickets);
    return ncclSuccess;
}

static void discard(void *ticket)
{
    LOCK_GUARD(&lock);
    ((struct proxy_ticket *)ticket)->discarded = true;
}

/* A stream wait gives the GPU to other processes, which a polling kernel does not. */
static ncclResult_t enqueue_flag(struct proxy *proxy, _Atomic uint32_t *flag, bool wait, uint32_t value, void *stream,
                                 bool captured)
{
    if (captured ? proxy->properties.captures_stream_values : proxy->properties.stream_values)
        return runtime_stream_values(
            &proxy->gpu, stream, &(struct stream_value){wait ? VALUE_WAIT_EQUAL : VALUE_WRITE, value, (uint32_t *)flag},
            1);
    return runtime_launch(&proxy->gpu, &proxy->flag, 1, 1,
                          &(struct proxy_flag_arguments){(uint32_t *)flag, value, wait}, stream);
}

/* The last step copies nothing: it only waits for the job's end. */
ncclResult_t proxy_enqueue_step(struct proxy *proxy, struct proxy_steps *steps)
{
    typeof(*proxy->control->slots) *slot = &proxy->control->slots[steps->next++ % PROXY_ORDERS];
    TRY(enqueue_flag(proxy, &slot->ready, true, 1, steps->stream, steps->captured));
    if (steps->next < steps->count)
        TRY(runtime_launch(&proxy->gpu, &proxy->copy, COPY_BLOCKS, MIN(PROXY_THREADS, proxy->copy.max_threads),
                           &(struct proxy_copy_arguments){&slot->order}, steps->stream));
    return enqueue_flag(proxy, &slot->ready, false, 0, steps->stream, steps->captured);
}

/* The API has checked that a rank's sends to itself pair up, in order, with its receives. */
static ncclResult_t copy_to_self(const struct proxy *proxy, const struct call *calls, size_t ncalls, void *stream)
{
    for (const struct call *send = calls, *recv = calls, *end = calls + ncalls; send < end; send++) {
        if (send->kind != CALL_SEND || !call_is_to_self(send))
            continue;
        while (recv->kind != CALL_RECV || !call_is_to_self(recv))
            recv++;
        if (send->count)
            TRY(runtime_copy(&proxy->gpu, recv->recv, send->send, call_bytes(recv), stream));
        recv++;
    }
    return ncclSuccess;
}

ncclResult_t proxy_submit(struct proxy *proxy, struct call *calls, size_t ncalls, void *stream, void *graph,
                          struct proxy_steps *steps)
{
    queues_sort(calls, ncalls);
    TRY(copy_to_self(proxy, calls, ncalls, stream));
    struct proxy_ticket *ticket;
    pthread_mutex_lock(&lock);
    ncclResult_t result = issue_ticket(proxy, calls, ncalls, graph != NULL, &ticket);
    pthread_mutex_unlock(&lock);
    TRY(result);

    *steps = (struct proxy_steps){stream, graph != NULL, 0, proxy_job_steps(ticket->job) + 1};
    if (graph)
        result = runtime_graph_attach(&proxy->gpu, graph, discard, ticket);
    bool graph_owns_ticket = graph && result == ncclSuccess;
    result = result ?: enqueue_flag(proxy, &proxy->control->started, false, ticket->number, stream, graph != NULL);
    if (result != ncclSuccess && !graph_owns_ticket)
        discard(ticket);
    TRY(result);
    if (graph)
        calls_complete(calls, ncalls);
    return ncclSuccess;
}
