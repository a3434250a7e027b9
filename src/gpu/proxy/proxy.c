/* A relay's thread, and the stream's side of its jobs. */
#include "gpu/proxy/proxy.h"
#include "base/log.h"
#include "gpu/proxy/proxy_job.h"
#include <stdlib.h>
#include <string.h>

/* Enough to fill a PCIe link. */
enum { COPY_BLOCKS = 16 };

/* A job that a stream or a graph may yet start. */
struct ticket {
    struct ticket *next;
    uint32_t number;
    bool captured, discarded;
    struct relay_job *job;
    size_t nrelays;
    struct relay *relays[];
};

/* Freeing pinned memory waits for the whole GPU, which an abort must not. So a relay that is closed, and that no
 * ticket names, lends its memory and its thread to the next one. */
struct relay {
    struct relay *next;
    struct gpu_device gpu;
    struct relay_desk *desk; /* the staging follows it */
    uint64_t desk_id;
    size_t staging_bytes;
    struct gpu_kernel copy, flag;
    struct gpu_properties properties;

    bool claimed;
    struct host_rank *host; /* NULL once closed */
    size_t tickets_naming, eager_tickets, running;
    struct ticket *tickets; /* those that this relay's thread runs, oldest first */
    uint32_t last_number;
    pthread_cond_t has_tickets;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t ticket_ended = PTHREAD_COND_INITIALIZER;
static struct relay *relays;

static struct relay *relay_of(const struct host_rank *host)
{
    struct relay *relay = relays;
    while (relay->host != host)
        relay = relay->next;
    return relay;
}

static char *staging_of(const struct host_rank *host)
{
    return (char *)(relay_of(host)->desk + 1);
}

static void free_discarded(struct relay *relay)
{
    for (struct ticket **place = &relay->tickets, *ticket; (ticket = *place);) {
        if (!ticket->discarded) {
            place = &ticket->next;
            continue;
        }
        *place = ticket->next;
        for (size_t i = 0; i < ticket->nrelays; i++) {
            ticket->relays[i]->tickets_naming--;
            ticket->relays[i]->eager_tickets -= !ticket->captured;
        }
        relay_job_destroy(ticket->job);
        free(ticket);
        pthread_cond_broadcast(&ticket_ended);
    }
}

/* Called with the lock held, which it drops while it works. */
static void run_ticket(struct relay *relay, struct ticket *ticket)
{
    bool open = true;
    for (size_t i = 0; i < ticket->nrelays; i++)
        open &= ticket->relays[i]->host != NULL;
    for (size_t i = 0; i < ticket->nrelays; i++) {
        struct relay *each = ticket->relays[i];
        each->running++;
        if (each->host && !open)
            team_fail(each->host->team, ncclInvalidUsage, "a group ran after one of its communicators was destroyed");
    }
    pthread_mutex_unlock(&lock);
    size_t ordered = open ? relay_job_run(ticket->job, relay->desk) : 0;
    pthread_mutex_lock(&lock);
    for (size_t i = 0; i < ticket->nrelays; i++)
        ticket->relays[i]->running--;
    pthread_cond_broadcast(&ticket_ended);
    pthread_mutex_unlock(&lock);
    relay_job_finish(ticket->job, relay->desk, ordered);
    pthread_mutex_lock(&lock);
    ticket->discarded |= !ticket->captured;
}

static void *serve(void *argument)
{
    struct relay *relay = argument;
    uint64_t idle_since = 0;
    pthread_mutex_lock(&lock);
    for (;;) {
        free_discarded(relay);
        if (!relay->tickets) {
            pthread_cond_wait(&relay->has_tickets, &lock);
            idle_since = 0;
            continue;
        }
        uint32_t number = atomic_load(&relay->desk->started);
        if (!number) {
            pthread_mutex_unlock(&lock);
            relay_pause(&idle_since);
            pthread_mutex_lock(&lock);
            continue;
        }
        atomic_store(&relay->desk->started, 0);
        struct ticket *ticket = relay->tickets;
        while (ticket && ticket->number != number)
            ticket = ticket->next;
        if (ticket)
            run_ticket(relay, ticket);
        idle_since = 0;
    }
    return NULL;
}

static struct relay *claim_idle_relay(const struct gpu_device *gpu, size_t staging_bytes)
{
    pthread_mutex_lock(&lock);
    struct relay *relay = relays;
    while (relay &&
           (relay->claimed || relay->tickets_naming || relay->staging_bytes < staging_bytes ||
            relay->gpu.kind != gpu->kind || relay->gpu.context != gpu->context || relay->gpu.ordinal != gpu->ordinal))
        relay = relay->next;
    if (relay)
        relay->claimed = true;
    pthread_mutex_unlock(&lock);
    return relay;
}

/* A reset of the device frees the memory, and the next context may have the same address. */
static uint64_t desk_id_now(const struct relay *relay)
{
    struct pointer_info info;
    return runtime_pointer_info(&relay->gpu, relay->desk, &info) == ncclSuccess ? info.id : 0;
}

static ncclResult_t set_up(struct relay *relay)
{
    const struct gpu_device *gpu = &relay->gpu;
    TRY(runtime_properties(gpu, &relay->properties));
    TRY(runtime_kernel(gpu, "proxy", "relay_copy", &relay->copy));
    TRY(runtime_kernel(gpu, "proxy", "relay_flag", &relay->flag));
    void *pinned;
    TRY(runtime_alloc(gpu, MEMORY_PINNED, sizeof *relay->desk + relay->staging_bytes, &pinned));
    relay->desk = memset(pinned, 0, sizeof *relay->desk);
    relay->desk_id = desk_id_now(relay);
    pthread_t thread;
    TRY(thread_start(&thread, "tutti-relay", serve, relay));
    pthread_detach(thread);
    return ncclSuccess;
}

static ncclResult_t claim_relay(const struct gpu_device *gpu, size_t staging_bytes, struct relay **claimed)
{
    /* One whose memory has gone stays claimed for good. */
    while ((*claimed = claim_idle_relay(gpu, staging_bytes)))
        if (desk_id_now(*claimed) == (*claimed)->desk_id)
            return ncclSuccess;
    struct relay *relay = malloc(sizeof *relay);
    if (!relay)
        return fail_errno("cannot allocate a relay");
    *relay = (struct relay){
        .gpu = *gpu, .staging_bytes = staging_bytes, .claimed = true, .has_tickets = PTHREAD_COND_INITIALIZER};
    ncclResult_t result = set_up(relay);
    if (result != ncclSuccess) {
        runtime_free(gpu, MEMORY_PINNED, relay->desk);
        free(relay);
        return result;
    }
    pthread_mutex_lock(&lock);
    relay->next = relays;
    relays = *claimed = relay;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t relay_open(struct team *team, const struct gpu_device *device, struct relay **opened)
{
    struct relay *relay;
    struct host_rank *host = NULL;
    TRY(claim_relay(device, relay_staging_bytes(team->nranks), &relay));
    ncclResult_t result = host_open(team, true, &host);
    pthread_mutex_lock(&lock);
    relay->host = host;
    relay->claimed = result == ncclSuccess;
    pthread_mutex_unlock(&lock);
    TRY(result);
    log_info(LOG_INIT, "rank %d: GPU buffers pass through %zu MiB of pinned host memory", team->rank,
             relay->staging_bytes / MIB);
    *opened = relay;
    return ncclSuccess;
}

struct host_rank *relay_host(const struct relay *relay)
{
    return relay->host;
}

void relay_drain(struct relay *relay)
{
    /* A job may be queued behind another communicator's stuck work, so a failure has to be looked for here. */
    for (uint64_t since = 0; relay->host->team->failure == ncclSuccess; relay_pause(&since)) {
        pthread_mutex_lock(&lock);
        bool drained = !relay->eager_tickets;
        pthread_mutex_unlock(&lock);
        if (drained)
            return;
    }
}

void relay_close(struct relay *relay)
{
    struct host_rank *host = relay->host;
    pthread_mutex_lock(&lock);
    while (relay->running)
        pthread_cond_wait(&ticket_ended, &lock);
    relay->host = NULL;
    relay->claimed = false;
    pthread_mutex_unlock(&lock);
    host_close(host);
}

static ncclResult_t issue_ticket(struct relay *relay, const struct call *calls, size_t ncalls, bool captured,
                                 struct ticket **issued)
{
    struct relay_job *job;
    TRY(relay_job_create(calls, ncalls, staging_of, &job));
    size_t nranks;
    struct host_rank *const *ranks = relay_job_ranks(job, &nranks);
    struct ticket *ticket = malloc(sizeof *ticket + nranks * sizeof(struct relay *));
    if (!ticket) {
        relay_job_destroy(job);
        return fail_errno("cannot allocate a group of %zu calls", ncalls);
    }
    relay->last_number = relay->last_number + 1 ?: 1;
    *ticket = (struct ticket){.number = relay->last_number, .captured = captured, .job = job, .nrelays = nranks};
    for (size_t i = 0; i < nranks; i++) {
        ticket->relays[i] = relay_of(ranks[i]);
        ticket->relays[i]->tickets_naming++;
        ticket->relays[i]->eager_tickets += !captured;
    }
    struct ticket **place = &relay->tickets;
    while (*place)
        place = &(*place)->next;
    *issued = *place = ticket;
    pthread_cond_signal(&relay->has_tickets);
    return ncclSuccess;
}

static void discard(void *ticket)
{
    pthread_mutex_lock(&lock);
    ((struct ticket *)ticket)->discarded = true;
    pthread_mutex_unlock(&lock);
}

/* A stream wait gives the GPU to other processes, which a polling kernel does not. */
static ncclResult_t enqueue_flag(struct relay *relay, _Atomic uint32_t *flag, bool wait, uint32_t value, void *stream,
                                 bool captured)
{
    if (captured ? relay->properties.captures_stream_values : relay->properties.stream_values)
        return runtime_stream_values(
            &relay->gpu, stream, &(struct stream_value){wait ? VALUE_WAIT_EQUAL : VALUE_WRITE, value, (uint32_t *)flag},
            1);
    return runtime_launch(&relay->gpu, &relay->flag, 1, 1,
                          &(struct relay_flag_arguments){(uint32_t *)flag, value, wait}, stream);
}

/* The last step copies nothing: it only waits for the job's end. */
ncclResult_t relay_enqueue_step(struct relay *relay, struct relay_steps *steps)
{
    typeof(*relay->desk->slots) *slot = &relay->desk->slots[steps->next++ % RELAY_ORDERS];
    TRY(enqueue_flag(relay, &slot->ready, true, 1, steps->stream, steps->captured));
    if (steps->next < steps->count)
        TRY(runtime_launch(&relay->gpu, &relay->copy, COPY_BLOCKS, MIN(RELAY_THREADS, relay->copy.max_threads),
                           &(struct relay_copy_arguments){&slot->order}, steps->stream));
    return enqueue_flag(relay, &slot->ready, false, 0, steps->stream, steps->captured);
}

/* The API has checked that a rank's sends to itself pair up, in order, with its receives. */
static ncclResult_t copy_to_self(const struct relay *relay, const struct call *calls, size_t ncalls, void *stream)
{
    for (const struct call *send = calls, *recv = calls, *end = calls + ncalls; send < end; send++) {
        if (send->kind != CALL_SEND || !call_is_to_self(send))
            continue;
        while (recv->kind != CALL_RECV || !call_is_to_self(recv))
            recv++;
        if (send->count && send->send != recv->recv)
            TRY(runtime_copy(&relay->gpu, recv->recv, send->send, call_bytes(recv), stream));
        recv++;
    }
    return ncclSuccess;
}

ncclResult_t relay_submit(struct relay *relay, struct call *calls, size_t ncalls, void *stream, void *graph,
                          struct relay_steps *steps)
{
    queues_sort(calls, ncalls);
    TRY(copy_to_self(relay, calls, ncalls, stream));
    struct ticket *ticket;
    pthread_mutex_lock(&lock);
    ncclResult_t result = issue_ticket(relay, calls, ncalls, graph != NULL, &ticket);
    pthread_mutex_unlock(&lock);
    TRY(result);

    *steps = (struct relay_steps){stream, graph != NULL, 0, relay_job_steps(ticket->job) + 1};
    if (graph)
        result = runtime_graph_attach(&relay->gpu, graph, discard, ticket);
    bool graph_owns_ticket = graph && result == ncclSuccess;
    result = result ?: enqueue_flag(relay, &relay->desk->started, false, ticket->number, stream, graph != NULL);
    if (result != ncclSuccess && !graph_owns_ticket)
        discard(ticket);
    TRY(result);
    if (graph)
        calls_complete(calls, ncalls);
    return ncclSuccess;
}
