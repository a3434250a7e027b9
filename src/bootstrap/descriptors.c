/* Passes descriptors between the ranks of a host, over Unix sockets. */
#include "bootstrap/control.h"
#include <fcntl.h>

struct fd_offer {
    uint64_t key;
    struct watcher watcher;
    LIST_ENTRY(fd_offer) entry;
};

struct descriptors {
    LIST_HEAD(, fd_offer) offers;
    struct connections fetchers;
};

struct fd_fetch {
    struct team_control *control;
    struct connection *connection;
    int fd;
    struct suspicion suspicion;
};

static struct fd_offer *find_offer(const struct descriptors *descriptors, uint64_t key)
{
    struct fd_offer *offer;
    LIST_FOREACH(offer, &descriptors->offers, entry)
    if (offer->key == key)
        break;
    return offer;
}

static void serve_fetchers(struct descriptors *descriptors)
{
    for (struct connection *fetcher = LIST_FIRST(&descriptors->fetchers), *next; fetcher; fetcher = next) {
        next = LIST_NEXT(fetcher, sibling);
        const struct fd_offer *offer = find_offer(descriptors, fetcher->hello.argument);
        if (offer)
            listener_hand_over(fetcher, offer->watcher.fd);
    }
}

struct descriptors *descriptors_create(void)
{
    return calloc(1, sizeof(struct descriptors));
}

enum reply_status descriptors_admit(struct descriptors *descriptors, struct connection *connection)
{
    static const struct connection_events events = {0};
    if (connection->over_tcp)
        return REPLY_NO_LISTENER;
    connection_adopt(connection, &events, descriptors, connection->hello.rank, &descriptors->fetchers);
    serve_fetchers(descriptors);
    return REPLY_LATER;
}

static void withdraw(struct fd_offer *offer)
{
    if (!offer)
        return;
    LIST_REMOVE(offer, entry);
    watcher_close(&offer->watcher);
    free(offer);
}

ncclResult_t team_offer_fd(struct team *team, uint64_t key, int fd)
{
    struct descriptors *descriptors = team->control->descriptors;
    struct fd_offer *offer = calloc(1, sizeof *offer);
    int copy = offer ? fcntl(fd, F_DUPFD_CLOEXEC, 0) : -1;
    if (copy < 0) {
        free(offer);
        return fail_errno("cannot keep a descriptor for other ranks");
    }
    offer->key = key;
    LOOP_GUARD();
    withdraw(find_offer(descriptors, key));
    watcher_open(&offer->watcher, copy);
    LIST_INSERT_HEAD(&descriptors->offers, offer, entry);
    serve_fetchers(descriptors);
    return ncclSuccess;
}

void team_withdraw_fd(struct team *team, uint64_t key)
{
    LOOP_GUARD();
    withdraw(find_offer(team->control->descriptors, key));
}

static void on_fetch_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct fd_fetch *fetch = connection->owner;
    fetch->connection = NULL;
    gossip_suspect(&fetch->suspicion, ending, why);
}

static void on_fetch_opened(struct connection *connection)
{
    struct fd_fetch *fetch = connection->owner;
    fetch->fd = connection->received_fd;
    connection->received_fd = -1;
    /* The kernel drops a descriptor that the receiver has no room for. */
    if (fetch->fd < 0) {
        errno = EMFILE;
        error_set_errno("cannot take a descriptor from another rank");
        control_fail(fetch->control, ncclSystemError, "%s", error_text());
    }
    fetch->connection = NULL;
    connection_close(connection);
    pthread_cond_broadcast(&fetch->control->changed);
}

ncclResult_t team_fetch_fd(struct team *team, int peer, uint64_t key, int *fd)
{
    static const struct connection_events events = {.opened = on_fetch_opened, .ended = on_fetch_ended};
    struct team_control *control = team->control;
    struct fd_fetch fetch = {control, .fd = -1, .suspicion = {control->gossip, peer}};
    loop_lock();
    if ((fetch.connection = control_connect(control, &control->peer_infos[peer], PURPOSE_DESCRIPTOR, key)))
        connection_adopt(fetch.connection, &events, &fetch, peer, NULL);
    for (struct deadline deadline = {0}; fetch.fd < 0 && !team->failure;) {
        enum lateness lateness = control_wait(control, &deadline);
        char who[RANK_TEXT_BYTES], text[4 * RANK_TEXT_BYTES];
        snprintf(text, sizeof text, "%s has not shared its memory with communicator \"%s\" after %.1f s",
                 team_describe(team, peer, who), team->name, (double)deadline.clock.elapsed / SECOND);
        if (fetch.connection)
            control_report_late(control, lateness, text);
    }
    connection_close(fetch.connection);
    timer_cancel(&fetch.suspicion.timer);
    loop_unlock();
    if (fetch.fd < 0)
        return team_check(team);
    *fd = fetch.fd;
    return ncclSuccess;
}

void descriptors_close(struct descriptors *descriptors)
{
    for (struct fd_offer *offer = LIST_FIRST(&descriptors->offers), *next; offer; offer = next) {
        next = LIST_NEXT(offer, entry);
        withdraw(offer);
    }
    connections_close(&descriptors->fetchers);
}
