/* What ucx_worker.c, ucx_link.c and ucx_port.c share. Each calls only those before it. A worker's lock guards it, its
 * peers, its ports and their links. */
#pragma once

#include "base/timing.h"
#include "bootstrap/oob/event_loop.h"
#include "transport/net/ucx.h"
#include <sys/queue.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define UCX_FUNCTIONS(X) \
    X(ucp_am_data_release) X(ucp_am_recv_data_nbx) X(ucp_am_send_nbx) X(ucp_cleanup) X(ucp_config_modify) \
    X(ucp_config_read) X(ucp_config_release) X(ucp_context_query) X(ucp_ep_close_nbx) X(ucp_ep_create) \
    X(ucp_ep_flush_nbx) X(ucp_get_version) X(ucp_init_version) X(ucp_mem_map) X(ucp_mem_unmap) \
    X(ucp_request_check_status) X(ucp_request_free) X(ucp_worker_arm) X(ucp_worker_create) X(ucp_worker_destroy) \
    X(ucp_worker_flush_nbx) X(ucp_worker_get_address) X(ucp_worker_get_efd) X(ucp_worker_progress) \
    X(ucp_worker_release_address) X(ucp_worker_set_am_recv_handler) X(ucs_status_string)
/* clang-format on */

extern struct ucx_functions {
#define DECLARE(name) __typeof__(&(name)) name; /* NOLINT(bugprone-macro-parentheses) */
    UCX_FUNCTIONS(DECLARE)
#undef DECLARE
} ucx;

static inline ucs_memory_type_t ucx_memory_type(enum device_kind device)
{
    return device == DEVICE_CUDA  ? UCS_MEMORY_TYPE_CUDA
           : device == DEVICE_HIP ? UCS_MEMORY_TYPE_ROCM
                                  : UCS_MEMORY_TYPE_HOST;
}

struct ucx_address {
    uint64_t worker_id;
    uint32_t epoch, port;
    uint64_t only_copies;
    char bytes[]; /* UCX's own */
};

/* The endpoint that all links to another worker share. */
struct ucx_peer {
    SLIST_ENTRY(ucx_peer) entry;
    struct ucx_worker *worker;
    uint64_t key;
    ucp_ep_h endpoint; /* NULL once it is closed */
    ucs_status_t broken;
    bool only_copies; /* as either worker does */

    bool was_used; /* since the last probe began */
    void *probe;
    struct stopwatch probe_clock;
    uint64_t probe_limit; /* 0 for none */
};

/* One serves all communicators of a process that have the same GPU and settings. */
struct ucx_worker {
    pthread_mutex_t lock;
    uint64_t id, kind;
    ucp_context_h context;
    ucp_worker_h handle;
    int event_fd;
    struct adapter_facts adapters;
    /* Nothing is lent to UCX or probed, so no endpoint has to be closed while it is in use. UCX's TCP transport writes
     * a farewell into the message that such a close cuts short, and later uses freed memory. */
    bool only_copies;
    SLIST_HEAD(, ucx_peer) peers;
    uint32_t epoch; /* one more for each endpoint that breaks, so that later ports make new ones */

    struct ucx_port **ports; /* by their numbers, which are never used again */
    uint32_t nports, open_ports;
    LIST_HEAD(, ucx_link) links;
    SLIST_HEAD(, ucx_link) stirred; /* those that have news */
    uint64_t review_at;             /* when all links need a look, or NEVER */

    struct doorbell helper_doorbell;
    pthread_t helper;
    bool needs_probes;
    bool has_helper, helper_sleeps, helper_must_end;
    bool in_use; /* since the helper last looked */
    LIST_ENTRY(ucx_worker) entry;
};

struct ucx_port {
    const struct team *team;
    struct ucx_worker *worker;
    struct ucx_address *address;
    size_t address_bytes;
    uint64_t stopped_at, grace_left; /* links that stop together share one GRACE_TIME of waiting for their peers */
    uint32_t nlinks;
    struct ucx_link *links[]; /* made when either end first needs one */
};

/* ucx_worker.c. A worker that has failed to start must be stopped too. */
ncclResult_t ucx_worker_start(struct ucx_worker *worker, const struct team *team, ucp_am_recv_callback_t on_message);
void ucx_worker_stop(struct ucx_worker *worker);
/* Takes the lock, for a caller that will drive UCX itself. */
void ucx_worker_enter(struct ucx_worker *worker);
/* NULL if memory has run out. */
struct ucx_peer *ucx_peer_find(const struct ucx_port *port, const struct ucx_address *address);
/* Breaks the endpoints on which what was sent has gone unacknowledged for too long. Called every WATCHDOG_TICK, while
 * `needs_probes`. */
void ucx_probe_peers(struct ucx_worker *worker);
/* Ends all that UCX is doing for the peer, and needs no answer from it. */
void ucx_peer_close(struct ucx_peer *peer);

/* ucx_link.c */
ucs_status_t ucx_on_message(void *worker, const void *header, size_t header_bytes, void *data, size_t bytes,
                            const ucp_am_recv_param_t *details);
/* Returns whether anything happened. */
bool ucx_progress(struct ucx_worker *worker);
/* For a process that exits. It waits up to GRACE_TIME until the peers have all that was sent. */
void ucx_flush_links(struct ucx_worker *worker);
void ucx_free_links(struct ucx_port *port);
