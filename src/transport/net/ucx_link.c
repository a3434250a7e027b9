/* A link made of UCX's tagged messages, which outlive their sender's endpoint as its streams do not. Both directions go
 * through slots of the link's own, so that UCX never holds the application's memory after a failure. UCX buffers small
 * messages without limit at the receiver, so a sender stays within a window, which credits on a socket reopen. */
#include "transport/net/ucx_port.h"
#include "transport/pieces.h"
#include <sys/socket.h>

enum { CREDIT_BYTES = MIB, WINDOW_CREDITS = 4, MESSAGE_OVERHEAD = 1024 };

enum { UCX_SLOTS = 4, UCX_SLOT_BYTES = 128 * KIB };

/* Slots are used in turn. Those from `first` to `end` are with UCX, or not yet dealt with. */
struct ucx_ring {
    ucp_tag_t tag;
    uint64_t first, end;
    ucs_status_ptr_t requests[UCX_SLOTS];
    size_t sizes[UCX_SLOTS];
    char *slots;
};

/* It outlives its close, as far as the port's. */
struct ucx_link {
    struct link link;
    struct ucx_port *port;
    ucp_ep_h endpoint;
    ucs_status_t broken;
    int credit_fd;
    SLIST_ENTRY(ucx_link) entry;

    struct ucx_ring out, in;
    size_t offered, staged; /* of the bytes that send has not yet called moved */
    long window;
    size_t taken; /* from the first slot that has come */
    size_t uncredited;
    char memory[];
};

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

/* Takes what UCX gave for a request: NULL, a handle or an error. One that has succeeded becomes NULL. */
static ucs_status_t review(struct ucx_link *link, ucs_status_ptr_t *request)
{
    ucs_status_t status = UCS_PTR_IS_PTR(*request) ? ucx.ucp_request_check_status(*request) : UCS_PTR_STATUS(*request);
    if (status == UCS_OK && *request) {
        ucx.ucp_request_free(*request);
        *request = NULL;
    }
    if (status != UCS_OK && status != UCS_INPROGRESS)
        link->broken = status;
    return status;
}

static bool has_credit(struct ucx_link *link)
{
    if (link->window > 0)
        return true;
    char credits[WINDOW_CREDITS];
    ssize_t count = recv(link->credit_fd, credits, sizeof credits, 0);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        link->broken = UCS_ERR_CONNECTION_RESET;
    link->window += MAX(count, 0) * CREDIT_BYTES;
    return count > 0;
}

static char *slot_of(const struct ucx_ring *ring, uint64_t turn)
{
    return ring->slots + turn % UCX_SLOTS * UCX_SLOT_BYTES;
}

static bool oldest_is_sent(struct ucx_link *link)
{
    return link->out.first < link->out.end && review(link, &link->out.requests[link->out.first % UCX_SLOTS]) == UCS_OK;
}

static bool may_stage(struct ucx_link *link)
{
    return link->staged < link->offered && link->out.end - link->out.first < UCX_SLOTS && !link->broken &&
           has_credit(link);
}

/* Bytes count as moved when UCX is done with their slot. Those still in slots are offered again, and skipped. */
static ncclResult_t ucx_send(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    static const ucp_request_param_t plain = {0};
    struct ucx_link *link = (struct ucx_link *)base;
    struct ucx_ring *out = &link->out;
    ucx_port_enter(link->port);
    link->offered = pieces_bytes(pieces, npieces);
    *moved = 0;
    for (; may_stage(link); out->end++) {
        char *slot = slot_of(out, out->end);
        size_t size = pieces_copy(slot, UCX_SLOT_BYTES, pieces, npieces, link->staged, true);
        out->sizes[out->end % UCX_SLOTS] = size;
        out->requests[out->end % UCX_SLOTS] = ucx.ucp_tag_send_nbx(link->endpoint, slot, size, out->tag, &plain);
        link->staged += size;
        link->window -= size + MESSAGE_OVERHEAD;
    }
    if (!oldest_is_sent(link))
        ucx.ucp_worker_progress(link->port->worker);
    while (oldest_is_sent(link))
        *moved += out->sizes[out->first++ % UCX_SLOTS];
    link->staged -= *moved;
    link->offered -= *moved;
    return finish(link, *moved);
}

/* A receive that ends at once still gives a handle, so that its length can be asked for. */
static void post_receives(struct ucx_link *link)
{
    static const ucp_request_param_t always = {.op_attr_mask = UCP_OP_ATTR_FLAG_NO_IMM_CMPL};
    for (struct ucx_ring *in = &link->in; in->end - in->first < UCX_SLOTS; in->end++) {
        in->sizes[in->end % UCX_SLOTS] = 0;
        in->requests[in->end % UCX_SLOTS] =
            ucx.ucp_tag_recv_nbx(link->port->worker, slot_of(in, in->end), UCX_SLOT_BYTES, in->tag, ~0ULL, &always);
    }
}

/* The bytes in the oldest slot; 0 until they have come. */
static size_t received(struct ucx_link *link)
{
    ucs_status_ptr_t *request = &link->in.requests[link->in.first % UCX_SLOTS];
    size_t *size = &link->in.sizes[link->in.first % UCX_SLOTS];
    ucp_tag_recv_info_t info;
    if (UCS_PTR_IS_PTR(*request) && ucx.ucp_tag_recv_request_test(*request, &info) == UCS_OK)
        *size = info.length;
    review(link, request);
    return *size;
}

static ncclResult_t ucx_recv(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_port_enter(link->port);
    *moved = 0;
    if (!received(link))
        ucx.ucp_worker_progress(link->port->worker);
    for (size_t size; (size = received(link));) {
        char *next = slot_of(&link->in, link->in.first) + link->taken;
        size_t part = pieces_copy(next, size - link->taken, pieces, npieces, *moved, false);
        *moved += part;
        link->taken += part;
        if (link->taken < size)
            break;
        link->taken = 0;
        link->in.first++;
        link->uncredited += size + MESSAGE_OVERHEAD;
        post_receives(link);
    }
    /* The window bounds the credits in flight, so there is room for them; a sender that has left needs none. */
    for (; link->uncredited >= CREDIT_BYTES; link->uncredited -= CREDIT_BYTES)
        send(link->credit_fd, "", 1, MSG_NOSIGNAL);
    return finish(link, *moved);
}

static bool ucx_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct ucx_link *link = (struct ucx_link *)base;
    ucx_port_enter(link->port);
    bool has_work = sending ? oldest_is_sent(link) || may_stage(link) : received(link);
    bool needs_credit = sending && link->out.first == link->out.end;
    *event = (struct pollfd){.fd = needs_credit ? link->credit_fd : link->port->event_fd, .events = POLLIN};
    bool may_sleep = !has_work && !link->broken && (needs_credit || ucx.ucp_worker_arm(link->port->worker) == UCS_OK);
    pthread_mutex_unlock(&link->port->lock);
    return may_sleep;
}

/* The port flushes all its links at once, and then destroys them. */
static void ucx_close(struct link *link)
{
    (void)link;
}

/* Ends all that UCX is doing for a link. */
static void end_link(struct ucx_link *link)
{
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS, .flags = UCP_EP_CLOSE_FLAG_FORCE};
    ucs_status_ptr_t closing = ucx.ucp_ep_close_nbx(link->endpoint, &at_once);
    /* A forced close waits for no peer. */
    while (review(link, &closing) == UCS_INPROGRESS)
        ucx.ucp_worker_progress(link->port->worker);
    if (UCS_PTR_IS_PTR(closing))
        ucx.ucp_request_free(closing);
    for (int i = 0; i < UCX_SLOTS; i++) {
        if (UCS_PTR_IS_PTR(link->in.requests[i])) {
            ucx.ucp_request_cancel(link->port->worker, link->in.requests[i]);
            ucx.ucp_request_free(link->in.requests[i]);
        }
        if (UCS_PTR_IS_PTR(link->out.requests[i]))
            ucx.ucp_request_free(link->out.requests[i]);
    }
}

ncclResult_t ucx_link_open(struct ucx_port *port, const void *peer_address, uint64_t send_tag, uint64_t recv_tag,
                           int credit_fd, struct link **link)
{
    static const struct link_methods methods = {"UCX", ucx_send, ucx_recv, ucx_arm, ucx_close};
    const size_t ring_bytes = (size_t)UCX_SLOTS * UCX_SLOT_BYTES;
    struct ucx_link *made = TRY_ALLOC(malloc(sizeof *made + 2 * ring_bytes), "a link");
    *made = (struct ucx_link){{&methods},
                              port,
                              .credit_fd = credit_fd,
                              .out = {send_tag, .slots = made->memory},
                              .in = {recv_tag, .slots = made->memory + ring_bytes},
                              .window = WINDOW_CREDITS * CREDIT_BYTES};
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS | UCP_EP_PARAM_FIELD_ERR_HANDLER |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE,
                              .address = peer_address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {on_error, made}};
    ucx_port_enter(port);
    ucs_status_t status = ucx.ucp_ep_create(port->worker, &params, &made->endpoint);
    if (status == UCS_OK) {
        SLIST_INSERT_HEAD(&port->links, made, entry);
        post_receives(made);
    }
    pthread_mutex_unlock(&port->lock);
    if (status != UCS_OK) {
        free(made);
        return fail(ncclSystemError, "UCX cannot reach a peer: %s. Check UCX_NET_DEVICES, or set NCCL_NET=Socket",
                    ucx.ucs_status_string(status));
    }
    *link = &made->link;
    return ncclSuccess;
}

void ucx_port_close(struct ucx_port *port, bool flushing)
{
    ucx_port_stop(port, flushing);
    struct ucx_link *first = SLIST_FIRST(&port->links);
    for (struct ucx_link *link = first; link; link = SLIST_NEXT(link, entry))
        end_link(link);
    ucx_port_destroy(port);
    for (struct ucx_link *link = first, *next; link; link = next) {
        next = SLIST_NEXT(link, entry);
        free(link);
    }
}
