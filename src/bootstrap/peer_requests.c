/* What one rank may ask of another at any time: a link, or a descriptor. */
#include "base/log.h"
#include "bootstrap/control.h"
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* When a peer is not there, news of why may be on its way. */
#define NEWS_TIME (300 * MILLISECOND)

struct link_slot {
    struct team_control *control;
    int peer;
    struct connection *connection; /* NULL while the peer's call is awaited */
    struct link *_Atomic link;
    struct timer complaint;
    enum ending ending;
    char why[512];
};

struct offer {
    uint64_t key;
    struct watcher watcher;
    LIST_ENTRY(offer) entry;
};

struct fetch {
    struct team_control *control;
    struct connection *connection;
    int fd;
    enum ending ending;
    char why[512];
};

static void complain(struct team_control *control, int peer, enum ending ending, const char *why)
{
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    const struct team *team = control->team;
    team_describe(team, peer, who);
    if (control->peers[peer].presence == PEER_LEFT)
        control_fail(control, ncclRemoteError, "%s has left communicator \"%s\", but %s still needs it", who,
                     team->name, team_describe(team, team->rank, self));
    else
        control_fail_for(control, who, ending, why);
}

static void complain_of_link(struct timer *timer)
{
    struct link_slot *slot = CONTAINER_OF(timer, struct link_slot, complaint);
    complain(slot->control, slot->peer, slot->ending, slot->why);
}

static void on_link_opened(struct connection *connection)
{
    struct link_slot *slot = connection->owner;
    struct team *team = slot->control->team;
    struct link *link;
    if (network_link(slot->control, connection, &link) != ncclSuccess) {
        control_fail(slot->control, ncclSystemError, "%s", error_text());
        return;
    }
    log_info(LOG_NET, "rank %d has a %s link to rank %d", team->rank, link->methods->name, slot->peer);
    timer_cancel(&slot->complaint);
    slot->link = link;
    doorbell_ring(&team->doorbell, team->doorbell.name);
}

static void on_link_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct link_slot *slot = connection->owner;
    if (!slot->link)
        slot->connection = NULL;
    slot->ending = ending;
    snprintf(slot->why, sizeof slot->why, "%s", why);
    if (ending != ENDED_NOT_WANTED)
        timer_schedule(&slot->complaint, ending == ENDED_ABSENT || ending == ENDED_CLOSED ? now_ns() + NEWS_TIME : 0);
}

static const struct connection_events link_events = {.opened = on_link_opened, .ended = on_link_ended};

static struct link_slot *make_slot(struct team_control *control, int peer, enum lane lane)
{
    struct link_slot *slot = calloc(1, sizeof *slot);
    if (!slot) {
        control_fail(control, ncclSystemError, "out of host memory for a link");
        return NULL;
    }
    slot->control = control;
    slot->peer = peer;
    slot->complaint.run = complain_of_link;
    control->links[peer * LANES + lane] = slot;
    return slot;
}

ncclResult_t team_link(struct team *team, int peer, enum lane lane, struct link **link)
{
    struct team_control *control = team->control;
    struct link_slot *slot = control->links[peer * LANES + lane];
    if (!slot) {
        loop_lock();
        if (!control->links[peer * LANES + lane] && !team->failure && control->generation == loop_generation() &&
            (slot = make_slot(control, peer, lane)) &&
            (slot->connection = control_connect(control, &control->peer_infos[peer], PURPOSE_LINK, lane)))
            connection_adopt(slot->connection, &link_events, slot, peer, NULL);
        loop_unlock();
        slot = control->links[peer * LANES + lane];
    }
    *link = slot ? slot->link : NULL;
    return *link ? ncclSuccess : team_check(team);
}

/* If both ends call at once, the lower rank's call is the one that counts. */
static enum reply_status admit_link(struct team_control *control, struct connection *connection, int peer, enum lane lane)
{
    struct link_slot *slot = control->links[peer * LANES + lane];
    if (slot && (slot->link || peer >= control->team->rank || (slot->connection && !slot->connection->calling)))
        return REPLY_NOT_WANTED;
    if (!slot && !(slot = make_slot(control, peer, lane)))
        return REPLY_NO_LISTENER;
    connection_close(slot->connection);
    slot->connection = connection;
    connection_adopt(connection, &link_events, slot, peer, NULL);
    return REPLY_WELCOME;
}

static struct offer *find_offer(const struct team_control *control, uint64_t key)
{
    struct offer *offer;
    LIST_FOREACH(offer, &control->offers, entry)
    if (offer->key == key)
        break;
    return offer;
}

static void serve_fetchers(struct timer *timer)
{
    struct team_control *control = CONTAINER_OF(timer, struct team_control, serving);
    for (struct connection *fetcher = LIST_FIRST(&control->fetchers), *next; fetcher; fetcher = next) {
        next = LIST_NEXT(fetcher, sibling);
        const struct offer *offer = find_offer(control, fetcher->hello.argument);
        if (offer)
            listener_hand_over(fetcher, offer->watcher.fd);
    }
}

static void on_fetcher_ended(struct connection *connection, enum ending ending, const char *why)
{
    (void)connection, (void)ending, (void)why;
}

enum reply_status handout_admit(struct team_control *control, struct connection *connection)
{
    static const struct connection_events fetcher_events = {.ended = on_fetcher_ended};
    const struct hello *hello = &connection->hello;
    if (hello->purpose == PURPOSE_LINK && hello->argument < LANES && control->peer_infos)
        return admit_link(control, connection, hello->rank, hello->argument);
    if (hello->purpose != PURPOSE_DESCRIPTOR || connection->over_tcp)
        return REPLY_NO_LISTENER;
    connection_adopt(connection, &fetcher_events, control, hello->rank, &control->fetchers);
    control->serving.run = serve_fetchers;
    timer_schedule(&control->serving, 0);
    return REPLY_LATER;
}

static void withdraw(struct offer *offer)
{
    if (!offer)
        return;
    LIST_REMOVE(offer, entry);
    watcher_close(&offer->watcher);
    free(offer);
}

ncclResult_t team_offer_fd(struct team *team, uint64_t key, int fd)
{
    struct team_control *control = team->control;
    struct offer *offer = calloc(1, sizeof *offer);
    int copy = offer ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy < 0) {
        free(offer);
        return fail_errno("cannot keep a descriptor for other ranks");
    }
    offer->key = key;
    loop_lock();
    withdraw(find_offer(control, key));
    watcher_open(&offer->watcher, copy);
    LIST_INSERT_HEAD(&control->offers, offer, entry);
    serve_fetchers(&control->serving);
    loop_unlock();
    return ncclSuccess;
}

void team_withdraw_fd(struct team *team, uint64_t key)
{
    loop_lock();
    withdraw(find_offer(team->control, key));
    loop_unlock();
}

static void on_fetch_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct fetch *fetch = connection->owner;
    fetch->connection = NULL;
    fetch->ending = ending;
    snprintf(fetch->why, sizeof fetch->why, "%s", why);
    pthread_cond_broadcast(&fetch->control->changed);
}

/* The kernel drops a descriptor that the receiver has no room for. */
static void on_fetch_opened(struct connection *connection)
{
    struct fetch *fetch = connection->owner;
    fetch->fd = connection->received_fd;
    connection->received_fd = -1;
    if (fetch->fd < 0) {
        errno = EMFILE;
        error_set_errno("cannot take a descriptor from another rank");
    }
    on_fetch_ended(connection, ENDED_LOCALLY, fetch->fd < 0 ? error_text() : "");
    connection_close(connection);
}

static void await_fetch(struct fetch *fetch, int peer)
{
    struct team_control *control = fetch->control;
    const struct team *team = control->team;
    struct vigil vigil = {now_ns()};
    while (fetch->connection && !team->failure) {
        enum vigil_outcome outcome = control_wait(control, &vigil);
        char who[RANK_TEXT_BYTES], text[4 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s has not shared its memory with communicator \"%s\" after %.1f s",
                 team_describe(team, peer, who), team->name, (double)(now_ns() - vigil.start) / SECOND);
        if (fetch->connection)
            control_report_late(control, outcome, text);
    }
    connection_close(fetch->connection);
    if (fetch->fd >= 0)
        return;
    uint64_t deadline = now_ns() + (fetch->ending == ENDED_ABSENT ? NEWS_TIME : 0);
    while (!team->failure && control->peers[peer].presence != PEER_LEFT && loop_wait(&control->changed, deadline))
        ;
    complain(control, peer, fetch->ending, fetch->why);
}

ncclResult_t team_fetch_fd(struct team *team, int peer, uint64_t key, int *fd)
{
    static const struct connection_events events = {.opened = on_fetch_opened, .ended = on_fetch_ended};
    struct team_control *control = team->control;
    struct fetch fetch = {control, .fd = -1};
    loop_lock();
    fetch.connection = control_connect(control, &control->peer_infos[peer], PURPOSE_DESCRIPTOR, key);
    if (fetch.connection) {
        connection_adopt(fetch.connection, &events, &fetch, peer, NULL);
        await_fetch(&fetch, peer);
    }
    loop_unlock();
    if (fetch.fd < 0)
        return team_check(team);
    *fd = fetch.fd;
    return ncclSuccess;
}

void handout_close(struct team_control *control)
{
    for (int i = 0; control->links && i < control->team->nranks * LANES; i++) {
        struct link_slot *slot = control->links[i];
        if (!slot)
            continue;
        if (slot->link)
            slot->link->methods->close(slot->link);
        connection_close(slot->connection);
        timer_cancel(&slot->complaint);
        free(slot);
    }
    for (struct offer *offer = LIST_FIRST(&control->offers), *next; offer; offer = next) {
        next = LIST_NEXT(offer, entry);
        withdraw(offer);
    }
    connections_close(&control->fetchers);
    timer_cancel(&control->serving);
}
