/* The messages that a kernel's blocks send together cross a link as one bundle. So a link carries them in an order that
 * no block can hold up, and in pieces long enough for the network. */
#include "gpu/proxy/net.h"
#include "base/log.h"
#include "base/timing.h"
#include "diag/diagnose.h"
#include "gpu/rank.h"
#include <sched.h>
#include <stdlib.h>
#include <unistd.h>

/* Trying this many links costs no more than asking which of them have data. */
enum { TRIED_IN_TURN = 2, MOST_EVENTS = 1024 };
_Static_assert(RUN_AHEAD_BYTES / NET_PROXY_BLOCKS / FIFO_SLOTS >= SHORTEST_IN_PLACE, "a slot holds the shortest piece");

struct bundle_header {
    _Alignas(CACHE_LINE) uint64_t signature;
    uint32_t blocks, lengths[NET_PROXY_BLOCKS];
};

struct net_fifo {
    struct net_fifo *next;
    struct fifo_end end;
    struct link_memory *slots;
    enum lane lane;
    struct link *link;
    _Atomic uint32_t messages[NET_PROXY_BLOCKS]; /* that have crossed, by block */

    /* The bundle in hand. */
    struct bundle_header header;
    struct iovec pieces[1 + NET_PROXY_BLOCKS];
    int first_piece, npieces; /* those that are left */
    bool has_slots;           /* the pieces include them */
    bool is_in_place;         /* those go by the link's move_in_place */

    bool stalled, ended; /* on the link */
};

struct net_proxy {
    struct net_proxy *next;
    struct gpu_rank *rank;
    struct net_fifo *_Atomic fifos;
    pthread_t thread;
    _Atomic bool stopping, sleeping;
    _Atomic bool must_leave_links, has_left_links; /* see leave_links */
    _Atomic uint64_t launches, moves;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct net_proxy *proxies;

/* Whether a block has posted its next message. Acquire: the kernel's slot, before its flag. */
static bool read_message(const struct net_fifo *fifo, unsigned block, struct message_flag *flag)
{
    uint32_t number = atomic_load_explicit(&fifo->messages[block], memory_order_relaxed) + 1;
    const struct message_flag *place = &fifo->end.own[block].flags[number % FIFO_SLOTS];
    flag->payload = __atomic_load_n(&place->payload, __ATOMIC_ACQUIRE) ^ flag_word(number, 0);
    flag->signature = __atomic_load_n(&place->signature, __ATOMIC_ACQUIRE) ^ flag_word(number, 0);
    return (flag->payload | flag->signature) >> FLAG_BITS == 0;
}

/* Both ends must answer alike. What moves in place waits for its receiver, so short bundles do so only if they must. */
static bool moves_in_place(const struct net_proxy *proxy, const struct net_fifo *fifo)
{
    if (!fifo->link->methods->move_in_place)
        return false;
    size_t bytes = 0;
    for (unsigned block = 0; block < fifo->header.blocks; block++)
        bytes += fifo->header.lengths[block];
    return bytes > RUN_AHEAD_BYTES || proxy->rank->fifos.net.uses_gpudirect;
}

static void add_slots(const struct net_proxy *proxy, struct net_fifo *fifo)
{
    fifo->is_in_place = moves_in_place(proxy, fifo);
    size_t shortest = fifo->is_in_place ? SHORTEST_IN_PLACE : 0;
    for (unsigned block = 0; block < fifo->header.blocks; block++)
        if (fifo->header.lengths[block])
            fifo->pieces[fifo->npieces++] = (struct iovec){fifo_slot(&fifo->end, block, fifo->messages[block]),
                                                           MAX(fifo->header.lengths[block], shortest)};
    fifo->has_slots = true;
}

static void start_bundle(struct net_fifo *fifo)
{
    fifo->pieces[0] = (struct iovec){&fifo->header, sizeof fifo->header};
    fifo->first_piece = 0;
    fifo->npieces = 1;
    fifo->has_slots = fifo->is_in_place = false;
}

static bool gather_bundle(const struct net_proxy *proxy, struct net_fifo *fifo)
{
    struct bundle_header *header = &fifo->header;
    struct message_flag flag;
    if (!read_message(fifo, 0, &flag))
        return false;
    *header = (struct bundle_header){flag.signature, payload_blocks(flag.payload)};
    for (unsigned block = 0; block < header->blocks; block++) {
        if (!read_message(fifo, block, &flag))
            return false;
        header->lengths[block] = (uint32_t)flag.payload;
    }
    add_slots(proxy, fifo);
    return true;
}

static ncclResult_t check_header(const struct net_proxy *proxy, const struct net_fifo *fifo)
{
    const struct bundle_header *header = &fifo->header;
    bool sound = header->blocks > 0 && header->blocks <= (unsigned)proxy->rank->fifos.blocks;
    for (unsigned block = 0; sound && block < header->blocks; block++)
        sound = header->lengths[block] <= fifo->end.slot_bytes;
    return sound ? ncclSuccess : fail(ncclRemoteError, "a message's header is damaged");
}

/* Acquire: the kernel's reads of the slots, before the link's writes. */
static bool has_room(const struct net_fifo *fifo)
{
    for (unsigned block = 0; block < fifo->header.blocks; block++)
        if (fifo->messages[block] - __atomic_load_n(&fifo->end.own[block].freed, __ATOMIC_ACQUIRE) >= FIFO_SLOTS)
            return false;
    return true;
}

/* Release: the link's use of each slot, before the kernel's. */
static void end_bundle(struct net_fifo *fifo)
{
    const struct bundle_header *header = &fifo->header;
    for (unsigned block = 0; block < header->blocks; block++) {
        struct fifo_words *words = &fifo->end.own[block];
        uint32_t number = ++fifo->messages[block];
        struct message_flag *flag = &words->flags[number % FIFO_SLOTS];
        if (fifo->end.sends) {
            __atomic_store_n(&words->freed, number, __ATOMIC_RELEASE);
            continue;
        }
        __atomic_store_n(&flag->payload, flag_word(number, payload_in_slots(header->lengths[block], header->blocks)),
                         __ATOMIC_RELEASE);
        __atomic_store_n(&flag->signature, flag_word(number, header->signature), __ATOMIC_RELEASE);
    }
    start_bundle(fifo);
}

static bool is_between_bundles(const struct net_fifo *fifo)
{
    return !fifo->has_slots && fifo->first_piece == 0 && fifo->pieces[0].iov_len == sizeof fifo->header;
}

static ncclResult_t move_pieces(struct recorder *recorder, struct net_fifo *fifo, bool *moved)
{
    struct link *link = fifo->link;
    struct iovec *piece = &fifo->pieces[fifo->first_piece];
    int left = fifo->npieces - fifo->first_piece;
    size_t bytes;
    if (fifo->is_in_place && fifo->first_piece > 0)
        TRY(link->methods->move_in_place(link, fifo->end.sends, fifo->slots, piece, left, &bytes));
    else
        TRY(link_move(link, fifo->end.sends, piece, fifo->is_in_place ? 1 : left, &bytes));
    link_count(&recorder->counts[fifo->end.peer].link, fifo->end.sends, !is_between_bundles(fifo), bytes);
    fifo->stalled = bytes == 0;
    *moved |= bytes > 0;
    for (; bytes && bytes >= piece->iov_len; piece++, fifo->first_piece++)
        bytes -= piece->iov_len;
    if (bytes)
        *piece = (struct iovec){(char *)piece->iov_base + bytes, piece->iov_len - bytes};
    return ncclSuccess;
}

/* Takes a FIFO at most one bundle further. */
static ncclResult_t advance(const struct net_proxy *proxy, struct net_fifo *fifo, bool *moved)
{
    if (fifo->end.sends && !fifo->has_slots && !gather_bundle(proxy, fifo))
        return ncclSuccess;
    if (fifo->first_piece < fifo->npieces)
        TRY(move_pieces(proxy->rank->team->recorder, fifo, moved));
    if (fifo->first_piece == fifo->npieces && !fifo->has_slots) {
        TRY(check_header(proxy, fifo));
        if (!has_room(fifo))
            return ncclSuccess;
        add_slots(proxy, fifo);
        if (fifo->first_piece < fifo->npieces)
            TRY(move_pieces(proxy->rank->team->recorder, fifo, moved));
    }
    if (fifo->first_piece == fifo->npieces) {
        end_bundle(fifo);
        *moved = true;
    }
    return ncclSuccess;
}

/* A kernel says after which of a peer's messages it waits, but not on which lane. */
static bool may_be_awaited(const struct net_fifo *fifo, uint64_t waiting)
{
    uint32_t taken = __atomic_load_n(&fifo->end.own->freed, __ATOMIC_RELAXED);
    return !fifo->end.sends && taken == fifo->messages[0] && waiting == with_peer(taken, fifo->end.peer);
}

/* A peer that has sent all it has to may close its links. That is a fault only if a kernel is left waiting, and not for
 * a link that has yet to deliver. */
static bool is_missed(const struct net_proxy *proxy, const struct net_fifo *ended)
{
    const struct gpu_rank *rank = proxy->rank;
    if (ended->end.sends)
        return read_message(ended, 0, &(struct message_flag){0});
    uint64_t waiting = __atomic_load_n(&rank->page->ranks[rank->blank.rank].waiting, __ATOMIC_RELAXED);
    bool missed = may_be_awaited(ended, waiting);
    for (const struct net_fifo *other = proxy->fifos; other && missed; other = other->next)
        missed = other->ended || !may_be_awaited(other, waiting);
    return missed;
}

static bool advance_all(const struct net_proxy *proxy, bool tries_stalled, uint64_t idle_ns)
{
    struct team *team = proxy->rank->team;
    bool moved = false;
    for (struct net_fifo *fifo = proxy->fifos; fifo && !team->failure; fifo = fifo->next) {
        fifo->ended |= proxy->has_left_links;
        ncclResult_t result =
            fifo->link || fifo->ended ? ncclSuccess : team_link(team, fifo->end.peer, fifo->lane, &fifo->link);
        bool missed = fifo->ended && idle_ns > GRACE_TIME && is_missed(proxy, fifo);
        if (result != ncclSuccess) {
            team_fail(team, result, "%s", error_text());
        } else if (missed && proxy->has_left_links) {
            team_fail(team, ncclRemoteError, "rank %d is exiting, and can no longer use the network \"%s\"", team->rank,
                      team->network);
        } else if (missed) {
            error_set("the connection has ended");
            diagnose_lost_link(team, fifo->end.peer);
        } else if (fifo->link && !fifo->ended && (tries_stalled || !fifo->stalled || !is_between_bundles(fifo)) &&
                   advance(proxy, fifo, &moved) != ncclSuccess) {
            fifo->ended = true;
            if (!is_between_bundles(fifo))
                diagnose_lost_link(team, fifo->end.peer);
        }
    }
    return moved;
}

/* Finds the stalled links that can move, and sleeps up to `limit` for one. False if there are too many to ask about. */
static bool poll_links(const struct net_proxy *proxy, uint64_t limit)
{
    const struct doorbell *doorbell = &proxy->rank->team->doorbell;
    struct pollfd events[MOST_EVENTS];
    struct net_fifo *polled[MOST_EVENTS], *fifo = proxy->fifos;
    events[0] = (struct pollfd){doorbell->fd, POLLIN};
    size_t count = 1;
    for (; fifo && count < MOST_EVENTS; fifo = fifo->next) {
        if (!fifo->stalled || fifo->ended || (!limit && !is_between_bundles(fifo)))
            continue;
        fifo->stalled = fifo->link->methods->arm(fifo->link, fifo->end.sends, &events[count]);
        limit = fifo->stalled ? limit : 0;
        polled[count] = fifo;
        count += fifo->stalled;
    }
    ppoll(events, count, &(struct timespec){.tv_nsec = (long)(fifo ? MIN(limit, LONGEST_POLLING_SLEEP) : limit)}, NULL);
    if (events[0].revents)
        doorbell_silence(doorbell);
    for (size_t i = 1; i < count; i++)
        polled[i]->stalled = events[i].fd >= 0 && !events[i].revents;
    return !fifo;
}

static int count_awaiting_bundles(const struct net_proxy *proxy)
{
    int count = 0;
    for (const struct net_fifo *fifo = proxy->fifos; fifo; fifo = fifo->next)
        count += fifo->stalled && !fifo->ended && is_between_bundles(fifo);
    return count;
}

static bool kernels_may_run(const struct gpu_rank *rank)
{
    return rank->order.graphs || rank_completed(rank) < rank->launched;
}

static void *serve(void *argument)
{
    struct net_proxy *proxy = argument;
    uint64_t launches = 0, active_at = now_ns(), idle_ns = 0;
    bool tries_stalled = true;
    if (network_medium(proxy->rank->team) != MEDIUM_TCP)
        context_enter(&proxy->rank->team->gpu);
    while (!proxy->stopping && !proxy->rank->team->failure) {
        proxy->has_left_links = proxy->must_leave_links;
        /* Asked first, so that a kernel which has ended is known to have posted all that the look below can find. */
        bool quiet = polling_sleep(idle_ns) == LONGEST_POLLING_SLEEP && !kernels_may_run(proxy->rank);
        bool moved = advance_all(proxy, tries_stalled, idle_ns);
        uint64_t now = now_ns(), earlier_launches = launches;
        launches = proxy->launches;
        if (moved || launches != earlier_launches)
            active_at = now;
        proxy->moves += moved;
        idle_ns = now - active_at;
        uint64_t sleep = polling_sleep(idle_ns);
        if (!sleep) {
            tries_stalled = count_awaiting_bundles(proxy) <= TRIED_IN_TURN || !poll_links(proxy, 0);
            if (!moved)
                sched_yield();
            continue;
        }
        /* Sequentially consistent: either this sees the launch, or net_proxy_wake sees that it sleeps. */
        proxy->sleeping = true;
        if (launches == proxy->launches)
            poll_links(proxy, quiet ? WATCHDOG_TICK : sleep);
        proxy->sleeping = false;
        tries_stalled = true;
    }
    proxy->has_left_links = true;
    return NULL;
}

static void ring(const struct net_proxy *proxy)
{
    const struct doorbell *doorbell = &proxy->rank->team->doorbell;
    doorbell_ring(doorbell, doorbell->name);
}

/* The thread would not survive the destructors of UCX or of a plug-in. It stays, to end the waits of later calls. */
static void leave_links(struct net_proxy *proxy)
{
    proxy->must_leave_links = true;
    ring(proxy);
    for (uint64_t since = now_ns(); !proxy->has_left_links && now_ns() - since < STALL_TIME;)
        back_off(since);
}

/* A kernel ends when its last message is in a FIFO, and the process may exit straight after. */
static void flush_at_exit(void)
{
    pthread_mutex_lock(&lock);
    for (struct net_proxy *proxy = proxies; proxy; proxy = proxy->next) {
        if (!net_proxy_flush(proxy, LINGER_TIME) && !proxy->rank->team->failure)
            log_notice("rank %d exits with sends that no peer has received. Destroying its communicator waits for them",
                       proxy->rank->team->rank);
        if (network_medium(proxy->rank->team) != MEDIUM_TCP)
            leave_links(proxy);
    }
    pthread_mutex_unlock(&lock);
}

static void forget_in_child(void)
{
    lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    proxies = NULL;
}

static void install_handlers(void)
{
    pthread_atfork(NULL, NULL, forget_in_child);
    atexit(flush_at_exit);
}

ncclResult_t net_proxy_open(struct gpu_rank *rank, struct net_proxy **opened)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handlers);
    struct net_proxy *proxy = calloc(1, sizeof *proxy);
    if (!proxy)
        return fail_errno("cannot allocate a proxy");
    proxy->rank = rank;
    ncclResult_t result = thread_start(&proxy->thread, "tutti-proxy", serve, proxy);
    if (result != ncclSuccess) {
        free(proxy);
        return result;
    }
    pthread_mutex_lock(&lock);
    proxy->next = proxies;
    *opened = proxies = proxy;
    pthread_mutex_unlock(&lock);
    return ncclSuccess;
}

ncclResult_t net_proxy_add(struct net_proxy *proxy, enum lane lane, struct fifo_end end, struct link_memory *slots)
{
    struct net_fifo *fifo = aligned_alloc(CACHE_LINE, sizeof *fifo);
    if (!fifo)
        return fail_errno("cannot allocate a proxy's FIFO");
    *fifo = (struct net_fifo){.next = proxy->fifos, .end = end, .slots = slots, .lane = lane};
    start_bundle(fifo);
    proxy->fifos = fifo;
    return ncclSuccess;
}

void net_proxy_wake(struct net_proxy *proxy)
{
    if (!proxy)
        return;
    proxy->launches++;
    if (proxy->sleeping)
        ring(proxy);
}

static bool holds_messages(const struct net_proxy *proxy)
{
    struct message_flag flag;
    const struct net_fifo *fifo = proxy->fifos;
    while (fifo && !(fifo->end.sends && read_message(fifo, 0, &flag)))
        fifo = fifo->next;
    return fifo;
}

bool net_proxy_flush(struct net_proxy *proxy, uint64_t timeout_ns)
{
    net_proxy_wake(proxy);
    for (uint64_t since = now_ns(), moves = 0; proxy && holds_messages(proxy); back_off(since)) {
        since = moves == proxy->moves ? since : now_ns();
        moves = proxy->moves;
        if (proxy->rank->team->failure || now_ns() - since > timeout_ns)
            return false;
    }
    return true;
}

void net_proxy_close(struct net_proxy *proxy)
{
    if (!proxy)
        return;
    pthread_mutex_lock(&lock);
    struct net_proxy **place = &proxies;
    while (*place != proxy)
        place = &(*place)->next;
    *place = proxy->next;
    pthread_mutex_unlock(&lock);
    proxy->stopping = true;
    ring(proxy);
    pthread_join(proxy->thread, NULL);
    for (struct net_fifo *fifo; (fifo = proxy->fifos); free(fifo)) {
        link_withdraw(fifo->link, fifo->end.sends);
        proxy->fifos = fifo->next;
    }
    free(proxy);
}
