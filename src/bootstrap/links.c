/* Connects the links between ranks, when either end first asks for one. */
#include "base/log.h"
#include "bootstrap/control.h"

struct link_slot {
    struct team_control *control;
    struct connection *connection; /* NULL while the peer's call is awaited */
    struct link *_Atomic link;
    struct suspicion suspicion;
};

struct links {
    int count;
    struct link_slot *_Atomic slots[]; /* by rank and lane */
};

struct links *links_create(int nranks)
{
    struct links *links = calloc(1, sizeof *links + (size_t)nranks * LANES * sizeof *links->slots);
    if (links)
        links->count = nranks * LANES;
    return links;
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
    log_info(LOG_NET, "rank %d has a %s link to rank %d", team->rank, link->methods->name, connection->peer);
    timer_cancel(&slot->suspicion.timer);
    slot->link = link;
    doorbell_ring(&team->doorbell, team->doorbell.name);
}

static void on_link_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct link_slot *slot = connection->owner;
    if (!slot->link)
        slot->connection = NULL;
    if (ending != ENDED_NOT_WANTED)
        gossip_suspect(&slot->suspicion, ending, why);
}

static const struct connection_events link_events = {.opened = on_link_opened, .ended = on_link_ended};

static struct link_slot *make_slot(struct team_control *control, int peer, enum lane lane)
{
    struct link_slot *slot = malloc(sizeof *slot);
    if (slot)
        *slot = (struct link_slot){control, .suspicion = {control->gossip, peer}};
    else
        control_fail(control, ncclSystemError, "out of host memory for a link");
    control->links->slots[peer * LANES + lane] = slot;
    return slot;
}

ncclResult_t team_link(struct team *team, int peer, enum lane lane, struct link **link)
{
    struct team_control *control = team->control;
    struct link_slot *slot = control->links->slots[peer * LANES + lane];
    if (!slot) {
        loop_lock();
        if (!control->links->slots[peer * LANES + lane] && !team->failure && control_is_served(control) &&
            (slot = make_slot(control, peer, lane)) &&
            (slot->connection = control_connect(control, &control->peer_infos[peer], PURPOSE_LINK, lane)))
            connection_adopt(slot->connection, &link_events, slot, peer, NULL);
        loop_unlock();
        slot = control->links->slots[peer * LANES + lane];
    }
    *link = slot ? slot->link : NULL;
    return *link ? ncclSuccess : team_check(team);
}

/* If both ends call at once, the lower rank's call is the one that counts. */
enum reply_status links_admit(struct team_control *control, struct connection *connection)
{
    if (connection->hello.argument >= LANES || !control->peer_infos)
        return REPLY_NO_LISTENER;
    int peer = connection->hello.rank;
    enum lane lane = connection->hello.argument;
    struct link_slot *slot = control->links->slots[peer * LANES + lane];
    if (slot && (slot->link || peer >= control->team->rank || (slot->connection && !slot->connection->calling)))
        return REPLY_NOT_WANTED;
    if (!slot && !(slot = make_slot(control, peer, lane)))
        return REPLY_NO_LISTENER;
    connection_close(slot->connection);
    slot->connection = connection;
    connection_adopt(connection, &link_events, slot, peer, NULL);
    return REPLY_WELCOME;
}

void links_close(struct links *links)
{
    for (int i = 0; i < links->count; i++) {
        struct link_slot *slot = links->slots[i];
        if (!slot)
            continue;
        if (slot->link)
            slot->link->methods->close(slot->link);
        connection_close(slot->connection);
        timer_cancel(&slot->suspicion.timer);
        free(slot);
    }
}
