/* Each rank calls ranks + 1, + 2, + 4 and so on, and news floods that graph, so that no rank that is stopped or gone
 * can hold it up. When a rank's successor goes, it calls the next one, and tells it the news so far.
 * A connection that ends without word that its rank has left means that the rank has died. */
#include "bootstrap/control.h"
#include <stdlib.h>
#include <string.h>

#define HISTORY_BYTES MIB
/* How long to wait for news of a rank that could not be found. */
#define NEWS_TIME (200 * MILLISECOND)
#define REPLY_TIME SECOND
#define LAST_SEQUENCE UINT64_MAX

static const struct connection_events events;

static struct frame frame_of(const struct kept *kept)
{
    return (struct frame){FRAME_NEWS, .news = kept->news, .body = kept->body, .size = kept->size};
}

static void add_neighbour(struct team_control *control, struct connection *connection, int peer)
{
    if (!connection)
        return;
    connection_adopt(connection, &events, control, peer, &control->graph);
    control_pass_failure(control, connection);
    struct kept *kept;
    TAILQ_FOREACH(kept, &control->history, entry)
    {
        struct frame frame = frame_of(kept);
        if (frame.news.to != control->team->rank)
            frame_send(connection, &frame);
    }
}

struct connection *gossip_find(const struct team_control *control, int peer, bool calling)
{
    struct connection *connection;
    LIST_FOREACH(connection, &control->graph, sibling)
    if (connection->peer == peer && connection->calling == calling)
        break;
    return connection;
}

static void mend(struct team_control *control)
{
    const struct team *team = control->team;
    if (!control->peer_infos || control->has_left)
        return;
    int next = team->rank;
    do
        next = (next + 1) % team->nranks;
    while (next != team->rank && control->peers[next].presence != PEER_PRESENT);
    if (next != team->rank && !gossip_find(control, next, true) && !gossip_find(control, next, false))
        add_neighbour(control, control_connect(control, &control->peer_infos[next], PURPOSE_REPAIR, 0), next);
}

/* Departures are remembered for good, and other news while there is room. */
static void remember(struct team_control *control, const struct frame *frame)
{
    struct kept *kept = control_keep(control, frame, &control->history);
    if (!kept)
        return;
    if (!control->undelivered)
        control->undelivered = kept;
    if (frame->news.kind != NEWS_LEFT)
        control->history_bytes += sizeof *kept + kept->size;
    for (struct kept *old = TAILQ_FIRST(&control->history), *next; old && control->history_bytes > HISTORY_BYTES;
         old = next) {
        next = TAILQ_NEXT(old, entry);
        if (old == control->undelivered && control->on_note)
            break;
        if (old == control->undelivered)
            control->undelivered = next;
        if (old->news.kind == NEWS_LEFT)
            continue;
        control->history_bytes -= sizeof *old + old->size;
        TAILQ_REMOVE(&control->history, old, entry);
        free(old);
    }
}

/* Flooding every rank's reply to a question would cost n^2 log n. The way that the question came was open just now. */
static bool pass_reply(struct team_control *control, const struct frame *frame, int via)
{
    struct connection *connection = gossip_find(control, via, true) ?: gossip_find(control, via, false);
    if (connection)
        frame_send(connection, frame);
    return connection;
}

static void hear_reply(struct team_control *control, const struct frame *frame)
{
    if (frame->news.to == control->team->rank) {
        remember(control, frame);
        timer_schedule(&control->calling, 0);
    } else if (control->peers[frame->news.to].via_at) {
        pass_reply(control, frame, control->peers[frame->news.to].via);
    }
}

/* Each rank passes news on in the order it came, so one origin's news stays in order on every path. */
static void hear(struct team_control *control, const struct frame *frame, int from)
{
    const struct news_head *news = &frame->news;
    struct peer *origin = &control->peers[news->origin];
    bool own = news->origin == control->team->rank;
    if (news->sequence <= origin->sequence || (own && from != news->origin))
        return;
    origin->sequence = news->sequence;
    /* Ranks that share a limit all reach it at once, and one excuse is enough. */
    if (news->kind == NEWS_CHILD_FAILED && excuse_is_known(control, frame->body))
        return;
    if (news->kind == NEWS_NOTE && news->to == EVERYONE && !own) {
        origin->via = from;
        origin->via_at = now_ns();
    }
    remember(control, frame);
    struct connection *connection;
    LIST_FOREACH(connection, &control->graph, sibling)
    if (own || (connection->peer != from && connection->peer != news->origin && news->to != control->team->rank))
        frame_send(connection, frame);
    if (news->kind == NEWS_ROLL_CALL || news->kind == NEWS_PRESENT)
        exchange_hear_roll_call(control, frame);
    if (own)
        return;
    if (news->kind == NEWS_LEFT) {
        origin->presence = PEER_LEFT;
        mend(control);
        pthread_cond_broadcast(&control->changed);
    }
    timer_schedule(&control->calling, 0);
}

void gossip_spread(struct team_control *control, enum news_kind kind, int to, const void *body, size_t size)
{
    int rank = control->team->rank;
    if (!control->peer_infos || control->has_left)
        return;
    if (to != EVERYONE && control->peers[to].via_at && now_ns() - control->peers[to].via_at < REPLY_TIME &&
        pass_reply(control, &(struct frame){FRAME_NEWS, .news = {0, rank, to, kind}, .body = body, .size = size},
                   control->peers[to].via))
        return;
    struct news_head news = {kind == NEWS_LEFT ? LAST_SEQUENCE : control->peers[rank].sequence + 1, rank, to, kind};
    hear(control, &(struct frame){FRAME_NEWS, .news = news, .body = body, .size = size}, rank);
}

void gossip_send_hint(struct team_control *control, int to, const void *body, size_t size)
{
    struct frame frame = {FRAME_NEWS, .news = {0, control->team->rank, to, NEWS_NOTE}, .body = body, .size = size};
    if (to == EVERYONE || !pass_reply(control, &frame, to))
        gossip_spread(control, NEWS_NOTE, to, body, size);
}

struct kept *gossip_next_note(struct team_control *control)
{
    int rank = control->team->rank;
    for (struct kept *kept; (kept = control->undelivered);) {
        control->undelivered = TAILQ_NEXT(kept, entry);
        /* No other rank will need a reply. */
        if (kept->news.sequence == 0 && kept->news.kind == NEWS_NOTE) {
            control->history_bytes -= sizeof *kept + kept->size;
            TAILQ_REMOVE(&control->history, kept, entry);
            return kept;
        }
        struct frame frame = frame_of(kept);
        if (frame.news.origin != rank && (frame.news.to == rank || frame.news.to == EVERYONE) &&
            (frame.news.kind == NEWS_NOTE || frame.news.kind == NEWS_LEFT))
            return control_keep(control, &frame, NULL);
    }
    return NULL;
}

static void judge_absent(struct timer *timer)
{
    struct team_control *control = CONTAINER_OF(timer, struct team_control, judging);
    const struct team *team = control->team;
    for (int rank = 0; rank < team->nranks; rank++) {
        char who[RANK_TEXT_BYTES];
        struct peer *peer = &control->peers[rank];
        if (peer->presence == PEER_LOST)
            control_fail_for(control, team_describe(team, rank, who), ENDED_CLOSED, "");
        if (peer->presence == PEER_MISSING && !team->failure)
            hear(control, &(struct frame){FRAME_NEWS, .news = {LAST_SEQUENCE, rank, EVERYONE, NEWS_LEFT}}, team->rank);
        else if (peer->presence == PEER_MISSING || peer->presence == PEER_LOST)
            peer->presence = PEER_DEAD;
    }
}

static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct team_control *control = connection->owner;
    struct peer *peer = &control->peers[connection->peer];
    bool repair = connection->hello.purpose == PURPOSE_REPAIR;
    /* A rank that goes in the middle of a handshake has no way to say why. */
    bool unexplained = ending == ENDED_ABSENT || (ending == ENDED_CLOSED && !connection->heard &&
                                                  (repair || !control->peer_infos || !connection->calling));
    char who[RANK_TEXT_BYTES];
    if (peer->presence != PEER_LEFT && peer->presence != PEER_DEAD && !unexplained) {
        peer->presence = PEER_DEAD;
        control_fail_for(control, team_describe(control->team, connection->peer, who), ending, why);
    } else if (peer->presence == PEER_PRESENT || (peer->presence == PEER_MISSING && !repair)) {
        peer->presence = repair ? PEER_MISSING : PEER_LOST;
        control->judging.run = judge_absent;
        timer_schedule(&control->judging, now_ns() + NEWS_TIME);
    }
    if (ending != ENDED_LOCALLY && ending != ENDED_STARVED)
        mend(control);
    pthread_cond_broadcast(&control->changed);
}

static bool on_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct team_control *control = connection->owner;
    struct frame frame;
    if (!frame_parse(type, bytes, size, control->team->nranks, &frame))
        return false;
    switch (frame.type) {
    case FRAME_NEWS:
        if (frame.news.sequence)
            hear(control, &frame, connection->peer);
        else
            hear_reply(control, &frame);
        return true;
    case FRAME_FAILURE:
        control_take_failure(control, &frame);
        return true;
    case FRAME_ALLGATHER:
        control_keep(control, &frame, &control->blocks);
        pthread_cond_broadcast(&control->changed);
        return true;
    default:
        return false;
    }
}

static void on_drained(struct connection *connection)
{
    struct team_control *control = connection->owner;
    pthread_cond_broadcast(&control->changed);
}

static const struct connection_events events = {.frame = on_frame, .drained = on_drained, .ended = on_ended};

int team_find_gone(const struct team *team, const struct rank_bits *ignored)
{
    int gone = -1;
    loop_lock();
    for (int rank = 0; rank < team->nranks && gone < 0; rank++) {
        enum presence presence = team->control->peers[rank].presence;
        if ((presence == PEER_DEAD || presence == PEER_LEFT) && !rank_bits_have(ignored, rank))
            gone = rank;
    }
    loop_unlock();
    return gone;
}

void gossip_start(struct team_control *control)
{
    const struct team *team = control->team;
    for (int distance = 1; distance < team->nranks; distance *= 2) {
        int peer = (team->rank + distance) % team->nranks;
        add_neighbour(control, control_connect(control, &control->peer_infos[peer], PURPOSE_GRAPH, 0), peer);
    }
}

enum reply_status gossip_admit(struct team_control *control, struct connection *connection)
{
    const struct hello *hello = &connection->hello;
    if (!control->peers || (hello->purpose != PURPOSE_GRAPH && hello->purpose != PURPOSE_REPAIR))
        return REPLY_NO_LISTENER;
    add_neighbour(control, connection, hello->rank);
    return REPLY_WELCOME;
}

void gossip_leave(struct team_control *control)
{
    if (!control->team->failure)
        gossip_spread(control, NEWS_LEFT, EVERYONE, NULL, 0);
    connections_close(&control->graph);
    timer_cancel(&control->judging);
}
