/* UCX's functions and a rank's worker, on which ucx_link.c builds. */
#pragma once

#include "base/timing.h"
#include "transport/net/ucx.h"
#include <sys/queue.h>
#include <ucp/api/ucp.h>

/* clang-format off */
#define UCX_FUNCTIONS(X) \
    X(ucp_cleanup) X(ucp_config_modify) X(ucp_config_read) X(ucp_config_release) X(ucp_ep_close_nbx) X(ucp_ep_create) \
    X(ucp_init_version) X(ucp_request_cancel) X(ucp_request_check_status) X(ucp_request_free) X(ucp_tag_recv_nbx) \
    X(ucp_tag_recv_request_test) X(ucp_tag_send_nbx) X(ucp_worker_arm) X(ucp_worker_create) X(ucp_worker_destroy) \
    X(ucp_worker_flush_nbx) X(ucp_worker_get_address) X(ucp_worker_get_efd) X(ucp_worker_progress) \
    X(ucp_worker_release_address) X(ucs_status_string)
/* clang-format on */

extern struct ucx_functions {
#define DECLARE(name) __typeof__(&(name)) name; /* NOLINT(bugprone-macro-parentheses) */
    UCX_FUNCTIONS(DECLARE)
#undef DECLARE
} ucx;

struct ucx_port {
    pthread_mutex_t lock;
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_address_t *address;
    size_t address_size;
    int event_fd;
    SLIST_HEAD(, ucx_link) links;

    const struct doorbell *doorbell;
    struct doorbell helper_doorbell;
    pthread_t helper;
    bool has_helper, helper_sleeps, helper_must_end;
    bool in_use; /* since the helper last looked */
    pid_t pid;
    LIST_ENTRY(ucx_port) entry;
};

/* Takes the lock, for a caller that will drive UCX itself. */
void ucx_port_enter(struct ucx_port *port);
/* Closing takes two steps, and the port's links end between them. */
void ucx_port_stop(struct ucx_port *port, bool flushing);
void ucx_port_destroy(struct ucx_port *port);
