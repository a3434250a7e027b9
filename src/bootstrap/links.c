/* Connects the links between ranks, when either end first asks for one. */
#include "base/log.h"
#include "bootstrap/control.h"
#include "transport/net/tcp.h"

struct link_slot {
    struct team_control *control;
    struct connection *connection; /* NULL while the peer's call is awaited */
    struct link *_Atomic link;
    struct suspicion suspicion;
    enum lane lane;
    bool is_stripe;
    struct link_slot *_Atomic stripes[2][MOST_STRIPES]; /* by whether this rank sends, and so called */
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

static struct link *stripe_link(void *owner, bool sending, int index);

static void on_link_opened(struct connection *connection)
{
    struct link_slot *slot = connection->owner;
    struct team *team = slot->control->team;
    struct striping striping = {.connection = stripe_link, .owner = slot};
    struct link *link;
    if ((slot->is_stripe ? tcp_link_open(connection, &link)
                         : network_link(slot->control, connection, striping, &link)) != ncclSuccess) {
        control_fail(slot->control, ncclSystemError, "%s", error_text());
        return;
    }
    log_info(LOG_NET, "rank %d has a %s %s rank %d", team->rank, link->methods->name,
             !slot->is_stripe      ? "link to"
             : connection->calling ? "connection for long messages to"
                                   : "connection for long messages from",
             connection->peer);
    timer_cancel(&slot->suspicion.timer);
    slot->link = link;
    doorbell_ring(&team->doorbell, team->doorbell.name);
}

static void on_link_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct link_slot *slot = connection->owner;
    if (!slot->link)
        slot->connection = NULL;
    if (slot->is_stripe && !slot->link)
        log_info(LOG_NET, "the link to rank %d does without a connection for long messages: %s", connection->peer, why);
    else if (ending != ENDED_NOT_WANTED)
        gossip_suspect(&slot->suspicion, ending, why);
}

static const struct connection_events link_events = {.opened = on_link_opened, .ended = on_link_ended};

static struct link_slot *make_slot(struct team_control *control, int peer, uint64_t argument,
                                   struct link_slot *_Atomic *place)
{
    struct link_slot *slot = malloc(sizeof *slot);
    if (slot)
        *slot = (struct link_slot){control, .suspicion = {control->gossip, peer}, argument % LANES, argument >= LANES};
    else
        control_fail(control, ncclSystemError, "out of host memory for a link");
    *place = slot;
    return slot;
}

/* A hello's argument is the lane, plus LANES for each stripe up to the one that it is for. */
static struct link *find_or_call(struct team_control *control, int peer, uint64_t argument,
                                 struct link_slot *_Atomic *place)
{
    struct link_slot *slot = *place;
    if (!slot) {
        loop_lock();
        if (!*place && !control->team->failure && control_is_served(control) &&
            (slot = make_slot(control, peer, argument, place)) &&
            (slot->connection = control_connect(control, &control->peer_infos[peer], PURPOSE_LINK, argument)))
            connection_adopt(slot->connection, &link_events, slot, peer, NULL);
        loop_unlock();
        slot = *place;
    }
    return slot ? slot->link : NULL;
}

static struct link *stripe_link(void *owner, bool sending, int index)
{
    struct link_slot *slot = owner, *_Atomic *place = &slot->stripes[sending][index];
    if (!sending && !*place)
        return NULL;
    return find_or_call(slot->control, slot->suspicion.peer, slot->lane + (index + 1) * LANES, place);
}

ncclResult_t team_link(struct team *team, int peer, enum lane lane, struct link **link)
{
    *link = find_or_call(team->control, peer, lane, &team->control->links->slots[peer * LANES + lane]);
    return *link ? ncclSuccess : team_check(team);
}

/* If both ends call at once, the lower rank's call is the one that counts. */
enum reply_status links_admit(struct team_control *control, struct connection *connection)
{
    uint64_t argument = connection->hello.argument, stripe = argument / LANES;
    if (stripe > MOST_STRIPES || !control->peer_infos)
        return REPLY_NO_LISTENER;
    int peer = connection->hello.rank;
    struct link_slot *_Atomic *place = &control->links->slots[(size_t)peer * LANES + argument % LANES], *slot = *place;
    if (stripe && slot)
        slot = *(place = &slot->stripes[false][stripe - 1]);
    else if (stripe ||
             (slot && (slot->link || peer >= control->team->rank || (slot->connection && !slot->connection->calling))))
        return REPLY_NOT_WANTED;
    if (stripe && slot)
        return REPLY_NOT_WANTED;
    if (!slot && !(slot = make_slot(control, peer, argument, place)))
        return REPLY_NO_LISTENER;
    connection_close(slot->connection);
    slot->connection = connection;
    connection_adopt(connection, &link_events, slot, peer, NULL);
    return REPLY_WELCOME;
}

static void close_slot(struct link_slot *slot)
{
    if (!slot)
        return;
    if (slot->link)
        slot->link->methods->close(slot->link);
    for (int i = 0; i < 2 * MOST_STRIPES; i++)
        close_slot(slot->stripes[i % 2][i / 2]);
    connection_close(slot->connection);
    timer_cancel(&slot->suspicion.timer);
    free(slot);
}

void links_close(struct links *links)
{
    for (int i = 0; i < links->count; i++)
        close_slot(links->slots[i]);
}
