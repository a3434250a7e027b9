/* A link over a UCX stream. UCX buffers without limit at the receiver, so a sender stays within a window, which
 * credits on a socket open. Sends go through slots of the link's own, so that UCX never holds the application's memory
 * after a failure. */
#include "link/ucx_port.h"
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum { SLOT_BYTES = 128 * KIB, CREDIT_BYTES = MIB, WINDOW_CREDITS = 4 };

static void on_error(void *context, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((struct ucx_link *)context)->broken = status;
}

static ncclResult_t finish(struct ucx_link *link, size_t moved)
{
    ucs_status_t broken = link->broken;
    pthread_mutex_unlock(&link->port->lock);
    return moved || !broken ? ncclSuccess
                            : fail(ncclRemoteError, "the UCX connection broke: %s", ucx.ucs_status_string(broken));
}

/* What to keep of the outcome of starting a request: NULL if it has ended already. */
static void *pending(struct ucx_link *link, ucs_status_ptr_t outcome)
{
    if (UCS_PTR_IS_ERR(outcome))
        link->broken = UCS_PTR_STATUS(outcome);
    return UCS_PTR_IS_PTR(outcome) ? outcome : NULL;
}

static bool has_ended(struct ucx_link *link, void **request)
{
    ucs_status_t status = *request ? ucx.ucp_request_check_status(*request) : UCS_OK;
    if (status == UCS_INPROGRESS)
        return false;
    if (status != UCS_OK)
        link->broken = status;
    if (*request)
        ucx.ucp_request_free(*request);
    *request = NULL;
    return true;
}

static bool has_credit(struct ucx_link *link)
{
    if (link->sent < link->may_send)
        return true;
    char credits[WINDOW_CREDITS];
    ssize_t count = recv(link->credit_fd, credits, sizeof credits, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        link->broken = UCS_ERR_CONNECTION_RESET;
    link->may_send += MAX(count, 0) * CREDIT_BYTES;
    return count > 0;
}

/* Copies between flat memory and the pieces, of which the first `skip` bytes are left out. */
static size_t copy(char *flat, size_t size, const struct iovec *pieces, int npieces, size_t skip, bool into_flat)
{
    size_t done = 0;
    for (int i = 0; i < npieces && done < size; skip -= MIN(skip, pieces[i].iov_len), i++) {
        if (skip >= pieces[i].iov_len)
            continue;
        char *piece = (char *)pieces[i].iov_base + skip;
        size_t part = MIN(pieces[i].iov_len - skip, size - done);
        memcpy(into_flat ? flat + done : piece, into_flat ? piece : flat + done, part);
        done += part;
    }
    return done;
}

static bool has_sends_in_flight(struct ucx_link *link)
{
    bool any = false;
    for (int i = 0; i < UCX_SLOTS; i++)
        any |= !has_ended(link, &link->requests[i]);
    return any;
}

/* It holds back the last byte until UCX is done with the slots, so that the caller, not the helper, drives them out. */
static ncclResult_t ucx_send(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_port_enter(link->port);
    link->offered = link->reported;
    for (int i = 0; i < npieces; i++)
        link->offered += pieces[i].iov_len;
    if (link->sent > link->reported)
        ucx.ucp_worker_progress(link->lane->worker);
    while (link->sent < link->offered && has_ended(link, &link->requests[link->slots_used % UCX_SLOTS]) &&
           has_credit(link) && !link->broken) {
        char *slot = link->slots + link->slots_used % UCX_SLOTS * SLOT_BYTES;
        size_t size = copy(slot, SLOT_BYTES, pieces, npieces, link->sent - link->reported, true);
        link->requests[link->slots_used++ % UCX_SLOTS] =
            pending(link, ucx.ucp_stream_send_nbx(link->endpoint, slot, size, &(ucp_request_param_t){0}));
        link->sent += size;
    }
    *moved = link->sent > link->reported ? link->sent - link->reported - has_sends_in_flight(link) : 0;
    link->reported += *moved;
    return finish(link, *moved);
}

static bool has_data(struct ucx_link *link)
{
    if (!link->data) {
        link->data = pending(link, ucx.ucp_stream_recv_data_nb(link->endpoint, &link->data_size));
        link->data_taken = 0;
    }
    return link->data;
}

static ncclResult_t ucx_recv(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_port_enter(link->port);
    *moved = 0;
    if (!has_data(link))
        ucx.ucp_worker_progress(link->lane->worker);
    while (has_data(link)) {
        size_t size =
            copy(link->data + link->data_taken, link->data_size - link->data_taken, pieces, npieces, *moved, false);
        *moved += size;
        link->data_taken += size;
        if (link->data_taken < link->data_size)
            break;
        ucx.ucp_stream_data_release(link->endpoint, link->data);
        link->data = NULL;
    }
    /* The window bounds the credits in flight, so there is room for them; a sender that has left needs none. */
    for (link->uncredited += *moved; link->uncredited >= CREDIT_BYTES; link->uncredited -= CREDIT_BYTES)
        send(link->credit_fd, "", 1, MSG_NOSIGNAL);
    return finish(link, *moved);
}

static bool ucx_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_port_enter(link->port);
    bool needs_ucx = sending ? has_sends_in_flight(link) : !has_data(link);
    bool needs_credit = sending && !needs_ucx && link->sent < link->offered && !has_credit(link);
    *event = (struct pollfd){.fd = needs_credit ? link->credit_fd : link->lane->event_fd, .events = POLLIN};
    bool may_sleep = !link->broken && (needs_credit || (needs_ucx && ucx.ucp_worker_arm(link->lane->worker) == UCS_OK));
    pthread_mutex_unlock(&link->port->lock);
    return may_sleep;
}

/* The port flushes all its links at once, and then destroys them. */
static void ucx_close(struct link *link)
{
    (void)link;
}

void ucx_link_destroy(struct ucx_link *link)
{
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    if (link->data)
        ucx.ucp_stream_data_release(link->endpoint, link->data);
    void *closing = pending(link, ucx.ucp_ep_close_nbx(link->endpoint, &at_once));
    /* A forced close waits for no peer. */
    while (!has_ended(link, &closing))
        ucx.ucp_worker_progress(link->lane->worker);
    for (int i = 0; i < UCX_SLOTS; i++)
        if (link->requests[i])
            ucx.ucp_request_free(link->requests[i]);
    free(link);
}

ncclResult_t ucx_link_open(struct ucx_port *port, enum lane lane, const void *peer_address, int credit_fd,
                           struct link **link)
{
    static const struct link_methods methods = {"UCX", ucx_send, ucx_recv, ucx_arm, ucx_close};
    struct ucx_link *made = malloc(sizeof *made + (size_t)UCX_SLOTS * SLOT_BYTES);
    if (!made)
        return fail_errno("cannot allocate a link");
    *made = (struct ucx_link){{&methods}, port, &port->lanes[lane], .credit_fd = credit_fd};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = peer_address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_error, made}};
    ucx_port_enter(port);
    ucs_status_t status = ucx.ucp_ep_create(made->lane->worker, &params, &made->endpoint);
    if (status == UCS_OK)
        SLIST_INSERT_HEAD(&port->links, made, entry);
    pthread_mutex_unlock(&port->lock);
    if (status != UCS_OK) {
        free(made);
        return fail(ncclSystemError, "UCX cannot reach a peer: %s. Check UCX_NET_DEVICES, or set NCCL_NET=Socket",
                    ucx.ucs_status_string(status));
    }
    /* The window opens only now: UCX drops what a peer sent and left behind before this end had its endpoint. */
    send(credit_fd, (char[WINDOW_CREDITS]){0}, WINDOW_CREDITS, MSG_NOSIGNAL);
    *link = &made->link;
    return ncclSuccess;
}
