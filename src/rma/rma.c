/* The RMA proxy's thread, and its links. */
#include "base/log.h"
#include "base/timing.h"
#include "rma/batch.h"
#include <sched.h>

struct rma_direction {
    size_t moved; /* of the batch in hand */
    bool has_ended;
};

struct rma_channel {
    struct rma_peer peer;
    struct link *link;
    struct rma_direction out, in;
    _Atomic bool is_drained; /* the peer can send no more */
    struct stopwatch stall, loss;
    bool has_warned, has_left, is_refused;
};

struct rma {
    pthread_mutex_t lock;       /* guards all but the atomics; the thread holds it except between passes */
    pthread_mutex_t start_lock; /* apart, since the thread takes the event loop's lock, whose holder may start it */
    _Atomic int contenders;
    _Atomic bool has_left_links;
    struct rma_local local;
    struct rma_channel *_Atomic channels; /* by rank, once started */
    struct pollfd *events;
    struct doorbell doorbell;
    pthread_t thread;
    bool is_destroyed;
    _Atomic uint64_t woken_at;
};

/* The thread lets go of the lock only for a moment when it is busy, and must not win it back first. */
static struct rma *enter(struct rma *rma)
{
    rma->contenders++;
    pthread_mutex_lock(&rma->lock);
    rma->contenders--;
    return rma;
}

static void leave(struct rma **rma)
{
    pthread_mutex_unlock(&(*rma)->lock);
}

#define RMA_GUARD(rma) __attribute__((cleanup(leave), unused)) struct rma *entered = enter(rma)

static bool is_serving(const struct rma *rma)
{
    return rma->local.team && !rma->local.team->failure;
}

/* A link's end is a fault only if its peer has not left, which judge_channel finds out. */
static bool move(struct rma_channel *channel, bool sending, char *bytes, size_t size)
{
    struct rma_direction *direction = sending ? &channel->out : &channel->in;
    struct iovec rest = {bytes + direction->moved, size - direction->moved};
    size_t moved = 0;
    direction->has_ended = link_move(channel->link, sending, &rest, 1, &moved) != ncclSuccess;
    direction->moved += moved;
    return moved || direction->has_ended;
}

static ncclResult_t send_batch(struct rma *rma, struct rma_channel *channel, bool *moved)
{
    struct team *team = rma->local.team;
    struct rma_peer *peer = &channel->peer;
    if (!peer->out.size)
        TRY(batch_fill(&rma->local, peer));
    if (peer->out.size && peer->rank == team->rank) {
        TRY(batch_apply(&rma->local, peer, &peer->out));
    } else if (peer->out.size && !channel->has_left) {
        if (!channel->link && !(channel->has_left = team_find_gone(team, &peer->rank, 1) >= 0)) {
            TRY(team_link(team, peer->rank, ONE_SIDED_LANE, &channel->link));
            channel->is_refused = !team_has_link(team, peer->rank, ONE_SIDED_LANE);
        }
        if (channel->link && !channel->out.has_ended)
            *moved |= move(channel, true, peer->out.bytes, peer->out.size);
        if (channel->out.moved < peer->out.size && !channel->has_left)
            return ncclSuccess;
    }
    *moved |= batch_complete(&rma->local, peer->rank) || peer->out.size;
    peer->out.size = channel->out.moved = 0;
    return ncclSuccess;
}

static ncclResult_t receive_batch(struct rma *rma, struct rma_channel *channel, bool *moved)
{
    struct team *team = rma->local.team;
    struct rma_batch *batch = &channel->peer.in;
    if (!channel->link && team_has_link(team, channel->peer.rank, ONE_SIDED_LANE))
        TRY(team_link(team, channel->peer.rank, ONE_SIDED_LANE, &channel->link));
    if (!channel->link || channel->in.has_ended)
        return ncclSuccess;
    TRY(batch_take_buffer(&rma->local, batch));
    while (!channel->in.has_ended && move(channel, false, batch->bytes, batch->size ?: RMA_BATCH_HEADER)) {
        *moved = true;
        if (!batch->size && channel->in.moved == RMA_BATCH_HEADER) {
            memcpy(&batch->size, batch->bytes, sizeof batch->size);
            if (batch->size <= RMA_BATCH_HEADER || batch->size > RMA_BATCH_BYTES)
                return fail(ncclRemoteError, "a batch of puts from rank %d has a damaged header", channel->peer.rank);
        } else if (batch->size && channel->in.moved == batch->size) {
            TRY(batch_apply(&rma->local, &channel->peer, batch));
            batch->size = channel->in.moved = 0;
            break;
        }
    }
    channel->is_drained = channel->in.has_ended;
    return ncclSuccess;
}

static bool is_waiting(const struct rma_channel *channel)
{
    return channel->peer.out.size || channel->peer.awaits_reply;
}

static bool is_lost(const struct rma_channel *channel)
{
    return (channel->is_refused || channel->in.has_ended || channel->out.has_ended) && !channel->has_left;
}

/* As within a host, puts to a rank that has left do no harm. */
static ncclResult_t judge_channel(struct team *team, struct rma_channel *channel, bool has_moved)
{
    char who[RANK_TEXT_BYTES];
    int peer = channel->peer.rank;
    if (is_lost(channel) && !(channel->has_left = team_find_gone(team, &peer, 1) >= 0) &&
        stopwatch_read(&channel->loss) > STALL_TIME)
        return fail(ncclRemoteError, "rank %d lost its link for puts and signals to %s", team->rank,
                    team_describe(team, peer, who));
    if (channel->peer.awaits_reply && channel->has_left && (!channel->link || channel->in.has_ended))
        return fail(ncclRemoteError, "%s left the communicator before it answered a get by rank %d",
                    team_describe(team, peer, who), team->rank);
    if (has_moved || !is_waiting(channel))
        channel->stall = (struct stopwatch){0};
    uint64_t waited = is_waiting(channel) ? stopwatch_read(&channel->stall) : 0;
    uint64_t timeout = team->settings.timeout, warn_after = team->settings.warn_after;
#define STALL_TEXT                                                                                              \
    "rank %d has waited %.1f s for %s to take its puts, gets and signals", team->rank, (double)waited / SECOND, \
        team_describe(team, peer, who)
    if (timeout && waited >= timeout)
        return fail(ncclTimeout, STALL_TEXT);
    bool is_late = warn_after && waited >= warn_after;
    if (is_late && !channel->has_warned)
        log_notice(STALL_TEXT);
    channel->has_warned = is_late;
    return ncclSuccess;
}

/* NULL stands for all queues. */
static bool are_flushed(const struct rma *rma, const struct rma_queues *wanted)
{
    const struct rma_queues *queues = is_serving(rma) ? rma->local.queues : NULL;
    while (queues && ((wanted && queues != wanted) || queues_are_empty(&rma->local, queues)))
        queues = queues->next;
    return !queues;
}

static void fail_at_exit(struct team *team)
{
    char self[RANK_TEXT_BYTES];
    team_fail(team, ncclRemoteError, "%s is exiting, and can no longer send or receive puts and signals",
              team_describe(team, team->rank, self));
}

static bool advance_all(struct rma *rma)
{
    struct team *team = rma->local.team;
    bool moved = false;
    if (rma->has_left_links && is_serving(rma)) {
        if (are_flushed(rma, NULL))
            return false;
        fail_at_exit(team);
    }
    for (struct rma_channel *channel = rma->channels; channel < rma->channels + rma->local.nranks; channel++) {
        if (!is_serving(rma)) {
            moved |= batch_discard(&rma->local, channel->peer.rank);
            continue;
        }
        bool has_moved = false;
        ncclResult_t result = send_batch(rma, channel, &has_moved) ?: receive_batch(rma, channel, &has_moved) ?: judge_channel(team, channel, has_moved);
        if (result != ncclSuccess)
            team_fail(team, result, "%s", error_text());
        moved |= has_moved || result != ncclSuccess;
    }
    /* A host rank may be asleep in a put or a wait. */
    if (moved && team && team->device == DEVICE_HOST)
        doorbell_ring(&rma->doorbell, team->doorbell.name);
    return moved;
}

/* Lists what to sleep on, and gives the longest sleep. A kernel's posts ring no doorbell. */
static uint64_t prepare_to_sleep(struct rma *rma, uint64_t idle_ns, size_t *nevents)
{
    uint64_t limit = rma->local.copier && rma->local.queues ? polling_sleep(idle_ns) : UINT64_MAX;
    rma->events[(*nevents)++] = (struct pollfd){rma->doorbell.fd, POLLIN};
    for (int i = 0; limit && is_serving(rma) && !rma->has_left_links && i < 2 * rma->local.nranks; i++) {
        struct rma_channel *channel = &rma->channels[i / 2];
        bool sending = i % 2,
             is_used = sending ? channel->peer.out.size && !channel->out.has_ended : !channel->in.has_ended;
        if (is_waiting(channel) || is_lost(channel))
            limit = MIN(limit, SETTLE_TIME);
        if (channel->link && is_used &&
            !channel->link->methods->arm(channel->link, sending, &rma->events[(*nevents)++]))
            limit = 0;
    }
    return limit;
}

static void *serve(void *argument)
{
    struct rma *rma = argument;
    uint64_t active_at = 0;
    /* Its channels are there once rma_start lets go. */
    pthread_mutex_lock(&rma->start_lock);
    pthread_mutex_unlock(&rma->start_lock);
    pthread_mutex_lock(&rma->lock);
    while (!rma->is_destroyed) {
        bool moved = advance_all(rma);
        uint64_t woken_at = rma->woken_at, now = now_ns();
        active_at = moved ? now : MAX(active_at, woken_at);
        size_t nevents = 0;
        uint64_t limit = moved ? 0 : prepare_to_sleep(rma, now - active_at, &nevents);
        pthread_mutex_unlock(&rma->lock);
        if (limit) {
            ppoll(rma->events, nevents, limit < SECOND ? &(struct timespec){.tv_nsec = (long)limit} : NULL, NULL);
            if (rma->events[0].revents)
                doorbell_silence(&rma->doorbell);
        } else if (!moved) {
            sched_yield();
        }
        while (rma->contenders)
            sched_yield();
        pthread_mutex_lock(&rma->lock);
    }
    pthread_mutex_unlock(&rma->lock);
    return NULL;
}

struct rma *rma_create(struct team *team, struct rma_copier *copier)
{
    struct rma *rma = malloc(sizeof *rma);
    if (rma)
        *rma =
            (struct rma){PTHREAD_MUTEX_INITIALIZER, PTHREAD_MUTEX_INITIALIZER, .local = {team, team->nranks, copier}};
    return rma;
}

ncclResult_t rma_start(struct rma *rma)
{
    LOCK_GUARD(&rma->start_lock);
    if (rma->channels)
        return ncclSuccess;
    struct team *team = rma->local.team;
    if (!rma->doorbell.name)
        TRY(doorbell_open(&rma->doorbell));
    if (!rma->events)
        rma->events = TRY_ALLOC(calloc(1 + 2 * (size_t)team->nranks, sizeof *rma->events), "an RMA proxy");
    struct rma_channel *channels = TRY_ALLOC(calloc(team->nranks, sizeof *channels), "an RMA proxy");
    for (int rank = 0; rank < team->nranks; rank++)
        channels[rank].peer.rank = rank;
    team->doorbell.echo = rma->doorbell.name;
    ncclResult_t result = thread_start(&rma->thread, "tutti-rma", serve, rma);
    if (result == ncclSuccess)
        rma->channels = channels;
    else
        free(channels);
    return result;
}

void rma_wake(struct rma *rma)
{
    rma->woken_at = now_ns();
    if (rma->channels)
        doorbell_ring(&rma->doorbell, rma->doorbell.name);
}

static void withdraw_links(struct rma *rma)
{
    for (int i = 0; !rma->has_left_links && rma->channels && i < 2 * rma->local.nranks; i++)
        link_withdraw(rma->channels[i / 2].link, i % 2);
    rma->has_left_links = true;
    rma_wake(rma);
}

void rma_stop(struct rma *rma)
{
    RMA_GUARD(rma);
    withdraw_links(rma);
    rma->local.team = NULL;
}

void rma_destroy(struct rma *rma)
{
    if (rma->channels) {
        enter(rma)->is_destroyed = true;
        rma_wake(rma);
        leave(&rma);
        pthread_join(rma->thread, NULL);
    }
    for (int rank = 0; rma->channels && rank < rma->local.nranks; rank++) {
        batch_return_buffer(&rma->local, &rma->channels[rank].peer.out);
        batch_return_buffer(&rma->local, &rma->channels[rank].peer.in);
    }
    for (struct rma_queues *queues = rma->local.queues; queues; queues = queues->next)
        free(queues->cursors);
    doorbell_close(&rma->doorbell);
    free(rma->channels);
    free(rma->events);
    free(rma);
}

void rma_expose(struct rma *rma, struct rma_region *region)
{
    RMA_GUARD(rma);
    region->next = rma->local.regions;
    rma->local.regions = region;
}

void rma_conceal(struct rma *rma, struct rma_region *region)
{
    RMA_GUARD(rma);
    struct rma_region **place = &rma->local.regions;
    while (*place && *place != region)
        place = &(*place)->next;
    if (*place)
        *place = region->next;
}

/* Opening a copier, or pinning a buffer, might have to wait for a stream that waits for the proxy. A large team only
 * opens the copier, since a rank may never use most of its peers. */
static ncclResult_t pin_buffers(struct rma *rma)
{
    enum { MOST_RANKS = 64 };
    int count = rma->local.nranks <= MOST_RANKS ? rma->local.nranks : 1;
    for (int rank = 0; rank < count; rank++) {
        TRY(batch_take_buffer(&rma->local, &rma->channels[rank].peer.out));
        TRY(batch_take_buffer(&rma->local, &rma->channels[rank].peer.in));
    }
    return ncclSuccess;
}

ncclResult_t rma_add_queues(struct rma *rma, struct rma_queues *queues)
{
    RMA_GUARD(rma);
    if (queues->cursors)
        return ncclSuccess;
    if (rma->local.copier)
        TRY(pin_buffers(rma));
    queues->cursors =
        TRY_ALLOC(calloc((size_t)queues->contexts * rma->local.nranks, sizeof *queues->cursors), "the proxy's queues");
    queues->next = rma->local.queues;
    rma->local.queues = queues;
    rma_wake(rma);
    return ncclSuccess;
}

static void flush(struct rma *rma, const struct rma_queues *wanted, uint64_t timeout_ns)
{
    for (uint64_t since = now_ns(); now_ns() - since < timeout_ns; back_off(since)) {
        RMA_GUARD(rma);
        if (are_flushed(rma, wanted))
            return;
    }
}

void rma_flush(struct rma *rma)
{
    flush(rma, NULL, UINT64_MAX);
}

void rma_leave_links(struct rma *rma)
{
    flush(rma, NULL, LINGER_TIME);
    RMA_GUARD(rma);
    if (!are_flushed(rma, NULL))
        fail_at_exit(rma->local.team);
    withdraw_links(rma);
}

void rma_remove_queues(struct rma *rma, struct rma_queues *queues)
{
    flush(rma, queues, UINT64_MAX);
    RMA_GUARD(rma);
    struct rma_queues **place = &rma->local.queues;
    while (*place && *place != queues)
        place = &(*place)->next;
    if (*place)
        *place = queues->next;
    free(queues->cursors);
}

bool rma_peer_has_ended(const struct rma *rma, struct team *team, int peer)
{
    if (rma->has_left_links)
        fail_at_exit(team);
    return team_find_gone(team, &peer, 1) >= 0 &&
           (!team_has_link(team, peer, ONE_SIDED_LANE) || (rma->channels && rma->channels[peer].is_drained));
}
