/* Connects the links between ranks, when either end first asks for one, and connects them again when they are cut.
 * A process that runs short of descriptors parks idle links: it half closes their connections, the peers close the
 * other halves, and whichever end next needs a link calls again. A peer that has gone looks the same until then. */
#include "base/log.h"
#include "base/process.h"
#include "bootstrap/control.h"
#include "transport/net/checksum.h"
#include "transport/net/resumable.h"
#include "transport/net/tcp.h"

#define BETWEEN_LOOKS (50 * MILLISECOND)
#define BETWEEN_TRIES_TO_PARK (5 * MILLISECOND)
/* More than a new link, or a new team, takes. */
enum { PARKED_AT_ONCE = 3 };

/* A hello's argument. */
union link_call {
    struct {
        uint8_t lane;
        uint8_t stripe;      /* counts from 1; 0 for a link's first connection */
        uint16_t sends;      /* the stripe carries the caller's bytes */
        uint32_t generation; /* one more for each call that repairs it */
    };
    uint64_t argument;
};

/* A link's first connection, or one of its stripes. */
struct link_slot {
    struct team_control *control;
    struct suspicion suspicion;
    int lane;
    union link_call call;    /* the latest that either end made, as this rank would make it */
    _Atomic bool has_failed; /* a trial's, for `suspicion.why`, or a one-sided link's */
    bool called;             /* this rank made it */
    bool uses_ucx;           /* until it first heals */
    bool is_retiring;        /* this rank has half closed the connection */
    struct address parked_address;
    struct timer look;
    TAILQ_ENTRY(link_slot) entry;
    struct connection *opening, *connection;
    struct link *resumable; /* NULL if it cannot heal */
    struct link *_Atomic link;
    struct link_slot *_Atomic stripes[2][MOST_STRIPES]; /* by whether this rank sends */
};

struct links {
    int count;
    bool admits_trials;
    ncclResult_t (*on_one_sided_call)(struct team *team);
    struct link_slot *_Atomic slots[]; /* by rank and lane */
};

/* The process's slots that have a connection and can do without, in the order in which they are considered. */
static struct {
    TAILQ_HEAD(, link_slot) slots;
    int count;
    unsigned generation;
} parkable = {TAILQ_HEAD_INITIALIZER(parkable.slots)};

static const struct connection_events link_events;
static void look(struct timer *timer);

struct links *links_create(int nranks)
{
    LOOP_GUARD();
    if (parkable.generation != loop_generation())
        parkable = (typeof(parkable)){TAILQ_HEAD_INITIALIZER(parkable.slots), 0, loop_generation()};
    struct links *links = calloc(1, sizeof *links + (size_t)nranks * LINK_LANES * sizeof *links->slots);
    if (links)
        links->count = nranks * LINK_LANES;
    return links;
}

static void set_connection(struct link_slot *slot, struct connection *connection)
{
    if (slot->entry.tqe_prev) {
        TAILQ_REMOVE(&parkable.slots, slot, entry);
        parkable.count--;
    }
    slot->entry.tqe_prev = NULL;
    if (connection && slot->resumable && !slot->uses_ucx) {
        TAILQ_INSERT_TAIL(&parkable.slots, slot, entry);
        parkable.count++;
    }
    slot->connection = connection;
}

/* The kernel gives out the lowest descriptor that is free, so a high one shows that few are left. */
void links_make_room(int fd)
{
    int wanted = (size_t)fd >= descriptor_limit() / 4 * 3 ? PARKED_AT_ONCE : 0;
    for (int turns = 2 * parkable.count; wanted && turns; turns--) {
        struct link_slot *slot = TAILQ_FIRST(&parkable.slots);
        struct connection *connection = slot->connection;
        set_connection(slot, connection);
        /* Behind unsent bytes, the peer would not see the half close, and might send without end. */
        if (!connection->events || connection_count_pending(connection, true) || !resumable_retire(slot->resumable))
            continue;
        wanted--;
        slot->is_retiring = true;
        shutdown(connection->watcher.fd, SHUT_WR);
        connection_want(connection, POLLIN);
    }
}

static struct link_slot *make_slot(struct team_control *control, int peer, union link_call call,
                                   struct link_slot *_Atomic *place)
{
    struct link_slot *slot = malloc(sizeof *slot);
    if (slot)
        *slot = (struct link_slot){control, {control->gossip, peer}, call.lane, call, .look.run = look};
    else
        control_fail(control, ncclSystemError, "out of host memory for a link");
    *place = slot;
    return slot;
}

static void call_peer(struct link_slot *slot)
{
    int peer = slot->suspicion.peer;
    slot->called = true;
    slot->opening = control_connect(slot->control, &slot->control->peer_infos[peer], PURPOSE_LINK, slot->call.argument);
    if (slot->opening)
        connection_adopt(slot->opening, &link_events, slot, peer, NULL);
}

static struct link *find_or_call(struct team_control *control, int peer, union link_call call,
                                 struct link_slot *_Atomic *place)
{
    struct link_slot *slot = *place;
    if (!slot) {
        LOOP_GUARD();
        if (!*place && !control->team->failure && control_is_served(control) && make_slot(control, peer, call, place))
            call_peer(*place);
        slot = *place;
    }
    return slot ? slot->link : NULL;
}

ncclResult_t team_link(struct team *team, int peer, enum lane lane, struct link **link)
{
    struct team_control *control = team->control;
    *link = find_or_call(control, peer, (union link_call){{lane}}, &control->links->slots[peer * LINK_LANES + lane]);
    return *link ? ncclSuccess : team_check(team);
}

bool team_has_link(const struct team *team, int peer, enum lane lane)
{
    const struct link_slot *slot = team->control->links->slots[peer * LINK_LANES + lane];
    return slot && (slot->link || !slot->has_failed);
}

void team_on_one_sided_link(struct team *team, ncclResult_t (*on_call)(struct team *team))
{
    LOOP_GUARD();
    team->control->links->on_one_sided_call = on_call;
}

ncclResult_t links_trial(struct team_control *control, int peer, struct link **link)
{
    struct link_slot *_Atomic *place = &control->links->slots[peer * LINK_LANES + TRIAL_LANE];
    *link = find_or_call(control, peer, (union link_call){{TRIAL_LANE}}, place);
    LOOP_GUARD();
    return *place && (*place)->has_failed ? fail(ncclSystemError, "%s", (*place)->suspicion.why) : ncclSuccess;
}

static struct link *stripe_link(void *owner, bool sending, int index)
{
    struct link_slot *slot = owner, *_Atomic *place = &slot->stripes[sending][index];
    if (!sending && !*place)
        return NULL;
    return find_or_call(slot->control, slot->suspicion.peer, (union link_call){{slot->lane, index + 1, true}}, place);
}

static void wake_users(const struct link_slot *slot)
{
    const struct doorbell *doorbell = &slot->control->team->doorbell;
    doorbell_ring(doorbell, doorbell->name);
}

static bool may_call_again(const struct link_slot *slot)
{
    const struct team_control *control = slot->control;
    return (slot->resumable || !slot->link) && control->team->settings.heal && !control->team->failure &&
           !control->has_left && !gossip_has_left(control->gossip, slot->suspicion.peer);
}

static bool may_heal(const struct connection *connection)
{
    return may_call_again(connection->owner);
}

static void call_again(struct link_slot *slot, struct address address, uint64_t silent_since)
{
    if (slot->resumable)
        resumable_pause(slot->resumable);
    slot->call.generation++;
    call_peer(slot);
    if (slot->opening)
        connection_replaces(slot->opening, address, silent_since);
}

/* A link to a rank that has gone fails whoever uses it, and nobody else. */
static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct link_slot *slot = connection->owner;
    if (connection == slot->opening)
        slot->opening = NULL;
    if (ending == ENDED_NOT_WANTED || (slot->lane == TRIAL_LANE && !connection->was_cut))
        return;
    bool has_gone = peer_is_gone(ending) || gossip_has_left(slot->control->gossip, connection->peer);
    if (connection->was_cut && may_heal(connection)) {
        call_again(slot, connection->peer_address, connection->silent_since);
    } else if (slot->resumable && has_gone) {
        resumable_end(slot->resumable, why);
        wake_users(slot);
    } else if (slot->lane == ONE_SIDED_LANE && has_gone && !slot->call.stripe) {
        slot->has_failed = true; /* a rank may leave without the puts that are meant for it */
        wake_users(slot);
    } else if (slot->call.stripe && !slot->link) {
        log_info(LOG_NET, "the link to rank %d does without a connection for long messages: %s", connection->peer, why);
    } else {
        gossip_suspect(&slot->suspicion, ending, why);
    }
}

static void fail_link(const struct link_slot *slot, const char *what, const char *detail)
{
    const struct team *team = slot->control->team;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    control_fail(slot->control, ncclRemoteError, "the link between %s and %s %s: %s",
                 team_describe(team, slot->suspicion.peer, who), team_describe(team, team->rank, self), what, detail);
}

/* It waits until the peer's host has all that was sent, since this rank may leave before it could send that again.
 * A reset leaves neither host in TIME_WAIT, where busy links would use up its ports. */
static void park(struct link_slot *slot)
{
    if (connection_count_pending(slot->connection, false) && !connection_is_reset(slot->connection)) {
        if (!slot->is_retiring)
            resumable_pause(slot->resumable);
        timer_schedule(&slot->look, now_ns() + BETWEEN_TRIES_TO_PARK);
        connection_want(slot->connection, 0);
        return;
    }
    if (resumable_park(slot->resumable) != ncclSuccess)
        control_fail(slot->control, ncclSystemError, "%s", error_text());
    slot->parked_address = slot->connection->peer_address;
    connection_abort(slot->connection);
    set_connection(slot, NULL);
}

static void judge_break(struct link_slot *slot)
{
    struct connection *connection = slot->connection;
    bool is_served = control_is_served(slot->control), is_watched = is_served && connection && connection->events;
    bool is_broken = resumable_is_broken(slot->resumable);
    if (is_watched && !slot->uses_ucx && (slot->is_retiring ? is_broken : connection_is_half_closed(connection)))
        park(slot);
    else if (is_watched && !slot->is_retiring && connection_is_reset(connection))
        connection_end(connection, ENDED_CLOSED, "the connection was reset");
    else if (is_broken && !connection && is_served && may_call_again(slot))
        call_again(slot, slot->parked_address, 0);
    else if (is_broken)
        resumable_end(slot->resumable, connection ? NULL : "the peer closed the connection");
    wake_users(slot);
}

static void on_altered(void *owner)
{
    LOOP_GUARD();
    fail_link(owner, "altered a message", "the second of them found a wrong checksum");
}

static void on_ready(struct connection *connection)
{
    struct link_slot *slot = connection->owner;
    short events;
    if (resumable_advance(slot->resumable, &events) != ncclSuccess)
        fail_link(slot, "cannot resume", error_text());
    /* A reset or a close must be noticed even if this rank has no use for the link. UCX tells of a close itself.
     * Every packet for a socket that is watched takes a lock, so a busy one is looked at from time to time instead. */
    if (connection_want(connection, events | (slot->uses_ucx ? POLLHUP : slot->look.queued ? 0 : POLLRDHUP)))
        judge_break(slot);
}

static void look(struct timer *timer)
{
    struct link_slot *slot = CONTAINER_OF(timer, struct link_slot, look);
    if (resumable_is_busy(slot->resumable))
        timer_schedule(timer, round_up(now_ns() + BETWEEN_LOOKS / 2, BETWEEN_LOOKS)); /* all in one wake-up */
    if (slot->connection && slot->connection->events)
        on_ready(slot->connection);
}

static void on_changed(void *owner)
{
    struct link_slot *slot = owner;
    LOOP_GUARD();
    judge_break(slot);
    if (control_is_served(slot->control))
        timer_schedule(&slot->look, 0);
}

static ncclResult_t carry_on(struct link_slot *slot, struct connection *connection)
{
    struct link *carrier;
    char who[RANK_TEXT_BYTES];
    if (slot->uses_ucx)
        log_notice("rank %d goes on over TCP to %s, since their UCX link has broken", slot->control->team->rank,
                   team_describe(slot->control->team, connection->peer, who));
    slot->uses_ucx = network_heals(slot->control, slot->lane) && !slot->call.generation;
    TRY(slot->uses_ucx ? network_link(slot->control, connection, slot->lane, &carrier)
                       : tcp_carrier_open(connection, &carrier));
    TRY(resumable_adopt(slot->resumable, carrier));
    if (slot->uses_ucx)
        resumable_skip_greeting(slot->resumable);
    return ncclSuccess;
}

/* From the bottom up: a provider, resumption, checksums, stripes. */
static ncclResult_t make_link(struct link_slot *slot, struct connection *connection, struct link **link)
{
    const struct team_control *control = slot->control;
    const struct settings *settings = &control->team->settings;
    bool is_tcp = connection->over_tcp && network_is_tcp(control);
    if (is_tcp ? settings->heal : connection->over_tcp && network_heals(control, slot->lane)) {
        if (!(*link = slot->resumable = resumable_link_open(on_changed, slot)))
            return fail(ncclSystemError, "out of host memory for a link");
        ncclResult_t result = carry_on(slot, connection);
        if (result != ncclSuccess) {
            (*link)->methods->close(*link);
            return result;
        }
    } else {
        TRY(is_tcp || !connection->over_tcp ? tcp_link_open(connection, link)
                                            : network_link(control, connection, slot->lane, link));
    }
    if (connection->over_tcp && settings->checksum && slot->lane != TRIAL_LANE)
        TRY(checksum_link_open(*link, on_altered, slot, link));
    if (!is_tcp || slot->call.stripe)
        return ncclSuccess;
    struct striping striping = {.connection = stripe_link, .owner = slot};
    network_size_striping(control, &striping);
    return striped_link_open(*link, &striping, link);
}

static void on_opened(struct connection *connection)
{
    struct link_slot *slot = connection->owner;
    struct link *link = slot->link;
    if ((link ? carry_on(slot, connection) : make_link(slot, connection, &link)) != ncclSuccess) {
        slot->resumable = slot->link ? slot->resumable : NULL;
        snprintf(slot->suspicion.why, sizeof slot->suspicion.why, "%s", error_text());
        if (!(slot->has_failed = slot->lane == TRIAL_LANE))
            control_fail(slot->control, ncclSystemError, "%s", error_text());
        return;
    }
    if (!slot->link)
        log_info(LOG_NET, "rank %d has a %s %s rank %d", slot->control->team->rank, link->methods->name,
                 !slot->call.stripe ? "link to"
                 : slot->call.sends ? "connection for long messages to"
                                    : "connection for long messages from",
                 connection->peer);
    bool was_parked = slot->link && (!slot->connection || slot->is_retiring);
    if (!was_parked)
        control_report_repair(slot->control, connection);
    if (slot->link && !was_parked && slot->control->team->recorder)
        counter_add(&slot->control->team->recorder->counts[connection->peer].link.repairs, 1);
    connection_abort(slot->connection);
    links_make_room(connection->watcher.fd);
    set_connection(slot, connection);
    slot->is_retiring = false;
    slot->opening = NULL;
    timer_cancel(&slot->suspicion.timer);
    slot->link = link;
    if (slot->resumable)
        on_ready(connection);
    else
        wake_users(slot);
}

static const struct connection_events link_events = {
    .opened = on_opened, .ended = on_ended, .ready = on_ready, .may_heal = may_heal};

/* The later generation's call is the one that counts. If both ends call at once, it is the lower rank's. */
enum reply_status links_admit(struct team_control *control, struct connection *connection)
{
    union link_call call = {.argument = connection->hello.argument};
    if (call.lane >= LINK_LANES || call.stripe > MOST_STRIPES || !control->peer_infos)
        return REPLY_NO_LISTENER;
    int peer = connection->hello.rank;
    struct link_slot *_Atomic *place = &control->links->slots[peer * LINK_LANES + call.lane];
    call.sends = call.stripe && !call.sends;
    if ((call.stripe && !*place) || (call.lane == TRIAL_LANE && !control->links->admits_trials))
        return REPLY_NOT_WANTED;
    if (call.stripe)
        place = &(*place)->stripes[call.sends][call.stripe - 1];
    struct link_slot *slot = *place;
    if (slot && ((slot->link && !slot->resumable) || call.generation < slot->call.generation ||
                 (call.generation == slot->call.generation && slot->called && peer >= control->team->rank)))
        return REPLY_NOT_WANTED;
    if (!slot && !(slot = make_slot(control, peer, call, place)))
        return REPLY_NO_LISTENER;
    if (call.lane == ONE_SIDED_LANE && control->links->on_one_sided_call &&
        control->links->on_one_sided_call(control->team) != ncclSuccess)
        control_fail(control, ncclSystemError, "%s", error_text());
    if (slot->resumable)
        resumable_pause(slot->resumable);
    if (slot->connection)
        connection_disown(slot->connection);
    connection_abort(slot->opening);
    slot->opening = connection;
    slot->call = call;
    slot->called = false;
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
    connection_close(slot->opening);
    connection_close(slot->connection);
    set_connection(slot, NULL);
    timer_cancel(&slot->suspicion.timer);
    timer_cancel(&slot->look);
    free(slot);
}

void links_admit_trials(struct links *links, bool admits)
{
    links->admits_trials = admits;
    for (int i = TRIAL_LANE; !admits && i < links->count; i += LINK_LANES) {
        close_slot(links->slots[i]);
        links->slots[i] = NULL;
    }
}

void links_close(struct links *links)
{
    /* A socket thread that is still at work on a link may be waiting for the lock. */
    loop_unlock();
    for (int i = 0; i < 2 * links->count; i++)
        if (links->slots[i / 2])
            link_withdraw(links->slots[i / 2]->link, i % 2);
    loop_lock();
    for (int i = 0; i < links->count; i++)
        close_slot(links->slots[i]);
}
