/* A link made of a plug-in's two one-way connections. A request cannot be cancelled, so both directions go through
 * registered slots of the link's own. There is nothing to sleep on, and nothing moves unless the plug-in is called, so
 * one thread of the process polls all links: it connects them, takes in what senders run ahead with, and wakes whoever
 * sleeps.
 *
 * To close a connection that has requests may break a plug-in's other connections. So a closed link sends an empty slot
 * for each receive that its peer has posted, and lingers until the peer has done the same. When no link is open
 * any more, that is given GRACE_TIME.
 *
 * What moves in place has a further connection in each direction, made at its first use. The empty slots say how many
 * requests their sender has posted there, and the end that has posted fewer makes up the difference. */
#include "base/byte_queue.h"
#include "base/timing.h"
#include "transport/net/plugin.h"
#include "transport/pieces.h"
#include <sys/mman.h>
#include <sys/queue.h>

enum { PLUGIN_SLOTS = 4, PLUGIN_SLOT_BYTES = 256 * KIB, MOST_BACKLOG = MIB, MOST_GROUPED = 8, MOST_REQUESTS = 16 };
/* The thread sleeps for a small part of the time that nothing has moved. */
static const uint64_t IDLE_PER_SLEEP = 16, SHORTEST_SLEEP = 200 * MICROSECOND, LONGEST_SLEEP = 10 * MILLISECOND;

struct plugin_slot {
    _Alignas(CACHE_LINE) uint32_t bytes; /* some plug-ins report the size posted, not the size received */
    uint64_t posted_in_place[2];         /* in an empty slot, by `sending` */
    _Alignas(CACHE_LINE) char payload[PLUGIN_SLOT_BYTES - CACHE_LINE];
};
_Static_assert(LONGEST_IN_PLACE <= PLUGIN_SLOT_BYTES - CACHE_LINE, "a slot takes the pieces that come after a close");

/* Slots are used in turn: dealt with up to `first`, complete up to `done`, with the plug-in up to `posted`, and ready
 * for it up to `end`. */
struct plugin_ring {
    char handle[PLUGIN_HANDLE_BYTES]; /* the receiver's */
    size_t handle_moved;
    void *listener, *connection, *key, *requests[MOST_REQUESTS];
    struct plugin_slot *slots;
    uint64_t first, done, posted, end;
    uint64_t last; /* past the empty slots, or 0 until that is known */
    bool is_registered, has_sleeper, has_ended;
    char why[256]; /* empty unless it has broken */
};

/* A ring of the caller's pieces. Its slots are those of the same direction's other ring. */
struct plugin_loan {
    struct plugin_ring ring;
    struct link_memory *memory; /* NULL before the first piece, and once it is given back */
    void *key;
    bool is_registered, is_withdrawn;
    struct iovec pieces[MOST_REQUESTS];
    uint64_t arrived;   /* from `done` to here, the request is a flush, or NULL */
    uint64_t lent_end;  /* past the pieces that lie in `memory` */
    uint64_t peers_end; /* what the peer had posted when it closed */
};

struct plugin_link {
    struct link link;
    struct link_methods methods;
    LIST_ENTRY(plugin_link) entry;
    const struct plugin *plugin;
    int device;
    struct gpu_context gpu; /* current for every call of the plug-in */
    struct link *side;      /* NULL once it is closed */
    const struct doorbell *doorbell;

    pthread_mutex_t lock;
    struct plugin_ring rings[2]; /* these two by `sending` */
    struct plugin_loan loans[2];
    size_t staged;             /* of the bytes that send has not yet called moved */
    size_t taken;              /* from the first slot that has come */
    struct byte_queue backlog; /* received before the slots */
    bool has_moved, peer_has_gone;
    uint64_t moved_at;
};

static struct poller {
    pthread_mutex_t life, lock; /* for the thread, and for the rest */
    pthread_cond_t changed;
    pthread_t thread;
    LIST_HEAD(, plugin_link) links;
    int open_links;
    uint64_t changed_at;
    bool has_ended;
} poller = {PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};

static _Thread_local bool is_poller;

/* A peer that leaves breaks rings that nobody needs, so a ring's failure counts only when a caller meets it. */
#define ASK(link, call, what) \
    TRY((call) == ncclSuccess \
            ? ncclSuccess     \
            : fail_quietly(ncclRemoteError, "the net plug-in %s cannot " what, (link)->methods.name))

static ncclResult_t move_handle(struct plugin_link *link, struct plugin_ring *ring, bool sending)
{
    size_t moved = 0;
    struct iovec rest = {ring->handle + ring->handle_moved, PLUGIN_HANDLE_BYTES - ring->handle_moved};
    if (rest.iov_len)
        TRY(link_move(link->side, !sending, &rest, 1, &moved));
    ring->handle_moved += moved;
    return ncclSuccess;
}

/* A plug-in may give each thread its own endpoint, and move only those that have requests. Sends that it has called
 * done must share one with the receives, which are always posted. So only the polling thread connects. */
static ncclResult_t connect_ring(struct plugin_link *link, struct plugin_ring *ring, bool sending)
{
    const struct plugin_table *table = link->plugin->table;
    if (ring->connection || !link->side || !is_poller)
        return ncclSuccess;
    if (!sending && !ring->listener)
        ASK(link, plugin_listen(link->plugin, link->device, ring->handle, &ring->listener), "listen");
    TRY(move_handle(link, ring, sending));
    if (ring->handle_moved < PLUGIN_HANDLE_BYTES)
        return ncclSuccess;
    ASK(link,
        sending ? plugin_connect(link->plugin, link->device, ring->handle, &ring->connection)
                : table->accept(ring->listener, &ring->connection, &(void *){NULL}),
        "connect");
    if (ring->connection)
        ASK(link,
            table->register_memory(ring->connection, ring->slots, PLUGIN_SLOTS * sizeof *ring->slots,
                                   PLUGIN_HOST_MEMORY, &ring->key),
            "register memory");
    link->has_moved |= ring->is_registered = ring->connection;
    return ncclSuccess;
}

static ncclResult_t turn_ring(struct plugin_link *link, bool sending)
{
    struct plugin_ring *ring = &link->rings[sending];
    TRY(connect_ring(link, ring, sending));
    if (!link->side)
        ring->first = ring->done;
    for (; (!sending || !link->side) && ring->end < MIN(ring->first + PLUGIN_SLOTS, ring->last ?: UINT64_MAX);
         ring->end++) {
        struct plugin_slot *slot = &ring->slots[ring->end % PLUGIN_SLOTS];
        slot->bytes = 0;
        for (int i = 0; sending && i < 2; i++)
            slot->posted_in_place[i] = link->loans[i].lent_end;
    }
    for (; ring->connection && ring->posted < ring->end; ring->posted++) {
        struct plugin_slot *slot = &ring->slots[ring->posted % PLUGIN_SLOTS];
        void **request = &ring->requests[ring->posted % PLUGIN_SLOTS];
        size_t bytes = sending ? offsetof(struct plugin_slot, payload) + slot->bytes : sizeof *slot;
        ASK(link, plugin_post(link->plugin, sending, ring->connection, slot, bytes, ring->key, request),
            "start a transfer");
        if (!*request)
            break;
    }
    for (int done = 0, sizes[MOST_GROUPED]; ring->done < ring->posted; ring->done++, done = 0) {
        ASK(link, link->plugin->table->test(ring->requests[ring->done % PLUGIN_SLOTS], &done, sizes),
            "finish a transfer");
        if (!done)
            break;
        const struct plugin_slot *slot = &ring->slots[ring->done % PLUGIN_SLOTS];
        if (!slot->bytes && !ring->last) {
            ring->last = ring->done + PLUGIN_SLOTS;
            for (int i = 0; i < 2; i++)
                link->loans[i].peers_end = slot->posted_in_place[!i];
        }
        ASK(link, slot->bytes <= sizeof slot->payload ? ncclSuccess : ncclRemoteError, "keep a message whole");
        link->has_moved = true;
    }
    return ncclSuccess;
}

static ncclResult_t register_loan(struct plugin_link *link, struct plugin_loan *loan)
{
    const struct plugin_table *table = link->plugin->table;
    const struct link_memory *memory = loan->memory;
    void *connection = loan->ring.connection;
    int kind = memory->device == DEVICE_HOST ? PLUGIN_HOST_MEMORY : PLUGIN_GPU_MEMORY;
    ncclResult_t result =
        memory->dma_buf < 0
            ? table->register_memory(connection, memory->start, memory->bytes, kind, &loan->key)
            : table->register_dma_buf(connection, memory->start, memory->bytes, kind, 0, memory->dma_buf, &loan->key);
    if (result != ncclSuccess)
        return fail_quietly(ncclRemoteError, "the net plug-in %s cannot register %zu bytes of %s memory",
                            link->methods.name, memory->bytes, kind == PLUGIN_GPU_MEMORY ? "GPU" : "host");
    loan->is_registered = true;
    return ncclSuccess;
}

static void give_back(const struct plugin_link *link, struct plugin_loan *loan)
{
    if (!loan->memory)
        return;
    CONTEXT_GUARD(&link->gpu);
    if (loan->is_registered)
        link->plugin->table->deregister_memory(loan->ring.connection, loan->key);
    loan->memory->is_abandoned |= loan->ring.done < MIN(loan->ring.posted, loan->lent_end);
    loan->memory->loans--; /* Release: all use of the memory, before its owner frees it. */
    loan->memory = NULL;
}

/* An adapter reports a receive before its writes are sure to have reached the GPU. The flush waits for them. */
static ncclResult_t finish_loan(struct plugin_link *link, struct plugin_loan *loan, bool sending)
{
    const struct plugin_table *table = link->plugin->table;
    struct plugin_ring *ring = &loan->ring;
    bool flushes = !sending && !loan->is_withdrawn && loan->memory && loan->memory->device != DEVICE_HOST;
    int sizes[MOST_GROUPED];
    for (int done = 0; loan->arrived < ring->posted; loan->arrived++, done = 0) {
        struct iovec *piece = &loan->pieces[loan->arrived % MOST_REQUESTS];
        void **request = &ring->requests[loan->arrived % MOST_REQUESTS];
        ASK(link, table->test(*request, &done, sizes), "finish a transfer");
        if (!done)
            break;
        *request = NULL;
        if (flushes)
            ASK(link,
                table->flush(ring->connection, 1, &piece->iov_base, &(int){(int)piece->iov_len}, &loan->key, request),
                "start a flush");
    }
    for (; ring->done < loan->arrived; ring->done++, link->has_moved = true) {
        void *flush = ring->requests[ring->done % MOST_REQUESTS];
        int done = !flush;
        if (flush)
            ASK(link, table->test(flush, &done, sizes), "finish a flush");
        if (!done)
            break;
    }
    return ncclSuccess;
}

static ncclResult_t turn_loan(struct plugin_link *link, bool sending)
{
    struct plugin_loan *loan = &link->loans[sending];
    struct plugin_ring *ring = &loan->ring;
    /* The handles share the side link, and are told apart by their order. */
    if (loan->memory && link->rings[sending].handle_moved == PLUGIN_HANDLE_BYTES)
        TRY(connect_ring(link, ring, sending));
    if (!ring->connection)
        return ncclSuccess;
    if (loan->memory && !loan->is_registered)
        TRY(register_loan(link, loan));
    if (!link->side)
        ring->end = MAX(ring->end, loan->peers_end);
    for (; ring->posted < MIN(ring->end, ring->done + MOST_REQUESTS); ring->posted++) {
        bool is_lent = ring->posted < loan->lent_end;
        struct iovec filler = {ring->slots->payload, sending ? 0 : LONGEST_IN_PLACE};
        const struct iovec *piece = is_lent ? &loan->pieces[ring->posted % MOST_REQUESTS] : &filler;
        void **request = &ring->requests[ring->posted % MOST_REQUESTS];
        ASK(link,
            plugin_post(link->plugin, sending, ring->connection, piece->iov_base, piece->iov_len,
                        is_lent ? loan->key : ring->key, request),
            "start a transfer");
        if (!*request)
            break;
    }
    TRY(finish_loan(link, loan, sending));
    if (loan->is_withdrawn && ring->done >= loan->lent_end)
        give_back(link, loan);
    return ncclSuccess;
}

static void turn(struct plugin_link *link, bool sending)
{
    struct plugin_ring *ring = &link->rings[sending], *lent = &link->loans[sending].ring;
    CONTEXT_GUARD(&link->gpu);
    if (!ring->why[0] && turn_ring(link, sending) != ncclSuccess)
        snprintf(ring->why, sizeof ring->why, "%s", error_text());
    if (!lent->why[0] && turn_loan(link, sending) != ncclSuccess)
        snprintf(lent->why, sizeof lent->why, "%s", error_text());
}

static ncclResult_t outcome(const struct plugin_ring *ring, size_t moved)
{
    if (moved || !(ring->why[0] || ring->has_ended))
        return ncclSuccess;
    return fail_quietly(ncclRemoteError, "%s", ring->why[0] ? ring->why : "the peer closed the connection");
}

/* Bytes count as moved when the plug-in is done with their slot. Those still in slots are offered again, and skipped.
 */
static ncclResult_t plugin_send(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct plugin_link *link = (struct plugin_link *)base;
    struct plugin_ring *ring = &link->rings[true];
    LOCK_GUARD(&link->lock);
    for (size_t offered = pieces_bytes(pieces, npieces);
         link->staged < offered && ring->end - ring->first < PLUGIN_SLOTS;) {
        struct plugin_slot *slot = &ring->slots[ring->end++ % PLUGIN_SLOTS];
        link->staged += slot->bytes =
            pieces_copy(slot->payload, sizeof slot->payload, pieces, npieces, link->staged, true);
        turn(link, true);
    }
    turn(link, true);
    for (*moved = 0; ring->first < ring->done; ring->first++)
        *moved += ring->slots[ring->first % PLUGIN_SLOTS].bytes;
    link->staged -= *moved;
    return outcome(ring, *moved);
}

static size_t empty_slots(struct plugin_link *link, const struct iovec *pieces, int npieces, size_t skip)
{
    struct plugin_ring *ring = &link->rings[false];
    size_t moved = 0;
    for (; ring->first < ring->done; ring->first++, link->taken = 0) {
        struct plugin_slot *slot = &ring->slots[ring->first % PLUGIN_SLOTS];
        size_t part =
            pieces_copy(slot->payload + link->taken, slot->bytes - link->taken, pieces, npieces, skip + moved, false);
        moved += part;
        link->taken += part;
        if (link->taken < slot->bytes)
            break;
    }
    link->has_moved |= moved > 0;
    return moved;
}

static ncclResult_t plugin_recv(struct link *base, const struct iovec *pieces, int npieces, size_t *moved)
{
    struct plugin_link *link = (struct plugin_link *)base;
    struct byte_queue *backlog = &link->backlog;
    LOCK_GUARD(&link->lock);
    turn(link, false);
    *moved = queue_take(backlog, pieces, npieces);
    *moved += empty_slots(link, pieces, npieces, *moved);
    return outcome(&link->rings[false], *moved);
}

static ncclResult_t plugin_move_in_place(struct link *base, bool sending, struct link_memory *memory,
                                         const struct iovec *pieces, int npieces, size_t *moved)
{
    struct plugin_link *link = (struct plugin_link *)base;
    struct plugin_loan *loan = &link->loans[sending];
    struct plugin_ring *ring = &loan->ring;
    LOCK_GUARD(&link->lock);
    if (!loan->memory) {
        (loan->memory = memory)->loans++;
        pthread_cond_signal(&poller.changed);
    }
    for (; ring->end < ring->first + MIN(npieces, MOST_REQUESTS); loan->lent_end = ++ring->end) {
        loan->pieces[ring->end % MOST_REQUESTS] = pieces[ring->end - ring->first];
        link->has_moved = true; /* what a peer sent before it went gets its time to arrive from now */
    }
    turn(link, sending);
    for (*moved = 0; ring->first < ring->done; ring->first++)
        *moved += loan->pieces[ring->first % MOST_REQUESTS].iov_len;
    return outcome(ring, *moved);
}

static void plugin_withdraw(struct link *base, bool sending)
{
    struct plugin_link *link = (struct plugin_link *)base;
    struct plugin_loan *loan = &link->loans[sending];
    LOCK_GUARD(&link->lock);
    loan->is_withdrawn = true;
    loan->lent_end = loan->ring.end = loan->ring.posted;
    if (loan->ring.done == loan->lent_end)
        give_back(link, loan);
}

/* The ring on which the caller waits. */
static struct plugin_ring *ring_in_use(struct plugin_link *link, bool sending)
{
    struct plugin_ring *lent = &link->loans[sending].ring;
    return lent->first < lent->end ? lent : &link->rings[sending];
}

static bool has_news(const struct plugin_link *link, const struct plugin_ring *ring)
{
    return ring->first < ring->done || ring->why[0] || ring->has_ended ||
           (ring == &link->rings[false] && queue_size(&link->backlog));
}

static bool plugin_arm(struct link *base, bool sending, struct pollfd *event)
{
    struct plugin_link *link = (struct plugin_link *)base;
    *event = (struct pollfd){.fd = -1};
    LOCK_GUARD(&link->lock);
    struct plugin_ring *ring = ring_in_use(link, sending);
    return ring->has_sleeper = !has_news(link, ring);
}

/* After the first handle, the peer sends at most the second. */
static bool side_has_ended(struct plugin_link *link)
{
    struct plugin_ring *lent = &link->loans[true].ring;
    return lent->handle_moved < PLUGIN_HANDLE_BYTES
               ? move_handle(link, lent, true)
               : link_move(link->side, false, &(struct iovec){&(char){0}, 1}, 1, &(size_t){0});
}

/* What a peer sent before it went gets GRACE_TIME to arrive. Returns when the link last moved. */
static uint64_t poll_link(struct plugin_link *link, uint64_t now)
{
    LOCK_GUARD(&link->lock);
    struct plugin_ring *in = &link->rings[false];
    struct byte_queue *backlog = &link->backlog;
    turn(link, false);
    turn(link, true);
    if (in->done - in->first == PLUGIN_SLOTS && queue_size(backlog) < MOST_BACKLOG &&
        queue_reserve(backlog, MOST_BACKLOG))
        backlog->end += empty_slots(link, &(struct iovec){backlog->bytes + backlog->end, MOST_BACKLOG}, 1, 0);
    if (!link->peer_has_gone && link->rings[true].handle_moved == PLUGIN_HANDLE_BYTES)
        link->has_moved |= link->peer_has_gone = side_has_ended(link);
    link->moved_at = link->has_moved ? now : link->moved_at;
    link->has_moved = false;
    for (int sending = 0; sending < 2; sending++) {
        struct plugin_ring *ring = ring_in_use(link, sending);
        ring->has_ended |= link->peer_has_gone && now - link->moved_at > GRACE_TIME && !has_news(link, ring);
        if (ring->has_sleeper && has_news(link, ring)) {
            doorbell_ring(link->doorbell, link->doorbell->name);
            ring->has_sleeper = false;
        }
    }
    return link->moved_at;
}

/* Returns whether it had requests. */
static bool close_ring(const struct plugin_table *table, const struct plugin_ring *ring, bool sending)
{
    if (ring->is_registered)
        table->deregister_memory(ring->connection, ring->key);
    if (ring->connection)
        (sending ? table->close_send : table->close_recv)(ring->connection);
    if (ring->listener)
        table->close_listener(ring->listener);
    return ring->done < ring->posted;
}

static void destroy(struct plugin_link *link)
{
    bool has_requests = false;
    struct context_guard guard = context_enter(&link->gpu);
    for (int sending = 0; sending < 2; sending++) {
        give_back(link, &link->loans[sending]);
        has_requests |= close_ring(link->plugin->table, &link->loans[sending].ring, sending);
        has_requests |= close_ring(link->plugin->table, &link->rings[sending], sending);
    }
    context_leave(&guard);
    LIST_REMOVE(link, entry);
    /* A plug-in may go on with a request after its connection has closed. Then the pages go, and the addresses stay. */
    if (has_requests)
        madvise(link->rings[0].slots, sizeof(struct plugin_slot[2 * PLUGIN_SLOTS]), MADV_DONTNEED);
    else
        munmap(link->rings[0].slots, sizeof(struct plugin_slot[2 * PLUGIN_SLOTS]));
    free(link->backlog.bytes);
    free(link);
}

/* Returns whether the closed link has no requests left. */
static bool drain(struct plugin_link *link)
{
    bool is_drained = true;
    for (int sending = 0; sending < 2; sending++) {
        const struct plugin_ring *ring = &link->rings[sending], *lent = &link->loans[sending].ring;
        turn(link, sending);
        is_drained &= !ring->connection || ring->why[0] || (ring->last && ring->done == ring->last);
        is_drained &= lent->why[0] || lent->done == lent->end;
    }
    return is_drained;
}

static void *poll_links(void *unused)
{
    is_poller = true;
    LOCK_GUARD(&poller.lock);
    while (!LIST_EMPTY(&poller.links) && !poller.has_ended &&
           (poller.open_links || now_ns() - poller.changed_at < GRACE_TIME)) {
        uint64_t now = now_ns(), moved_at = poller.changed_at;
        for (struct plugin_link *link = LIST_FIRST(&poller.links), *next; link; link = next) {
            next = LIST_NEXT(link, entry);
            context_enter(&link->gpu);
            uint64_t own = link->side ? poll_link(link, now) : 0;
            moved_at = MAX(moved_at, own);
            if (!link->side && drain(link))
                destroy(link);
        }
        condition_wait_for(&poller.changed, &poller.lock,
                           MIN(MAX((now - moved_at) / IDLE_PER_SLEEP, SHORTEST_SLEEP), LONGEST_SLEEP));
    }
    return unused;
}

/* Returns whether the thread must start or end. */
static bool set_open(struct plugin_link *link, bool is_open)
{
    LOCK_GUARD(&poller.lock);
    if (is_open) {
        LIST_INSERT_HEAD(&poller.links, link, entry);
    } else {
        link->side->methods->close(link->side);
        link->side = NULL;
        link->rings[true].last = link->rings[true].end + PLUGIN_SLOTS;
        drain(link);
    }
    poller.changed_at = now_ns();
    poller.open_links += is_open ? 1 : -1;
    pthread_cond_signal(&poller.changed);
    return poller.open_links == is_open;
}

static void destroy_all(void)
{
    for (struct plugin_link *link = LIST_FIRST(&poller.links), *next; link; link = next) {
        next = LIST_NEXT(link, entry);
        destroy(link);
    }
}

static void plugin_close(struct link *base)
{
    plugin_withdraw(base, false);
    plugin_withdraw(base, true);
    LOCK_GUARD(&poller.life);
    if (!set_open((struct plugin_link *)base, false))
        return;
    pthread_join(poller.thread, NULL);
    destroy_all();
}

/* This runs before a plug-in's own destructors, which the thread would not survive. */
static void quiet_at_exit(void)
{
    LOCK_GUARD(&poller.lock);
    poller.has_ended = true;
}

static void forget_in_child(void)
{
    poller = (struct poller){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER};
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(quiet_at_exit);
}

ncclResult_t plugin_link_open(const struct plugin *plugin, int device, struct gpu_context gpu, struct link *side,
                              const struct doorbell *doorbell, struct link **link)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    /* Pages of their own, which a fork does not share: older kernels would let the child take the registered ones. */
    const size_t bytes = sizeof(struct plugin_slot[2 * PLUGIN_SLOTS]);
    struct plugin_link *made = malloc(sizeof *made);
    struct plugin_slot *slots =
        made ? mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) : MAP_FAILED;
    if (slots == MAP_FAILED) {
        free(made);
        side->methods->close(side);
        return fail(ncclSystemError, "out of host memory for a link");
    }
    madvise(slots, bytes, MADV_DONTFORK);
    *made = (struct plugin_link){{&made->methods},
                                 {plugin->table->name, plugin_send, plugin_recv, plugin_arm, plugin_close,
                                  .withdraw = plugin_withdraw, .move_in_place = plugin_move_in_place},
                                 .plugin = plugin,
                                 device,
                                 gpu,
                                 side,
                                 doorbell,
                                 PTHREAD_MUTEX_INITIALIZER,
                                 .rings = {{.slots = slots}, {.slots = slots + PLUGIN_SLOTS}},
                                 .loans = {{.ring.slots = slots}, {.ring.slots = slots + PLUGIN_SLOTS}},
                                 .has_moved = true};
    LOCK_GUARD(&poller.life);
    if (set_open(made, true) && thread_start(&poller.thread, "tutti-plugin", poll_links, NULL) != ncclSuccess) {
        set_open(made, false);
        destroy_all();
        return ncclSystemError;
    }
    *link = &made->link;
    return ncclSuccess;
}
