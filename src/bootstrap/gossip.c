/* Each rank calls ranks + 1, + 2, + 4 and so on, and news floods that graph, so that no rank that is stopped or gone
 * can hold it up. When a rank's successor goes, it calls the next one, and tells it the news so far.
 * A rank has died, which is news too, if its host closes or refuses a connection without word that the rank has left.
 * A reset shows nothing. */
#include "bootstrap/control.h"

#define HISTORY_BYTES MIB
#define LAST_SEQUENCE UINT64_MAX
enum { MOST_REPAIRS = 64 };

enum presence {
    PEER_PRESENT,
    PEER_MISSING, /* not found when the graph was mended: it has left, unless news of its death follows */
    PEER_LOST,    /* not found when the graph was made: it has died, unless other news follows */
    PEER_DEAD,    /* or cut off */
    PEER_LEFT,
};

struct peer {
    enum presence presence;
    uint64_t sequence; /* of the last news from it */
    int via;           /* the neighbour that first brought its last note to everyone */
    uint64_t via_at;
};

struct gossip {
    struct team_control *control;
    struct team *team;
    const struct gossip_events *events;
    struct connections graph;
    struct kept_list history;
    struct kept *undelivered;
    size_t history_bytes;
    bool has_reader;
    int ncut_off;
    struct timer judging;
    struct peer peers[];
};

static const struct connection_events events;

static struct frame frame_of(const struct kept *kept)
{
    return (struct frame){FRAME_NEWS, .news = kept->news, .body = kept->body, .size = kept->size};
}

static void add_neighbour(struct gossip *gossip, struct connection *connection, int peer)
{
    if (!connection)
        return;
    connection_adopt(connection, &events, gossip, peer, &gossip->graph);
    control_pass_failure(gossip->control, connection);
    struct kept *kept;
    TAILQ_FOREACH(kept, &gossip->history, entry)
    {
        struct frame frame = frame_of(kept);
        if (frame.news.to != gossip->team->rank)
            frame_send(connection, &frame);
    }
}

struct connection *gossip_find(const struct gossip *gossip, int peer, bool calling)
{
    struct connection *connection;
    LIST_FOREACH(connection, &gossip->graph, sibling)
    if (connection->peer == peer && connection->calling == calling)
        break;
    return connection;
}

/* Only a long silence shows that a rank is cut off. After a partition there are many, so more are tried at once. */
static void mend(struct gossip *gossip)
{
    const struct team *team = gossip->team;
    if (!gossip->control->peer_infos || gossip->control->has_left)
        return;
    int wanted = MIN(1 + 2 * gossip->ncut_off, MOST_REPAIRS);
    for (int next = team->rank; wanted && (next = (next + 1) % team->nranks) != team->rank;) {
        if (gossip->peers[next].presence != PEER_PRESENT)
            continue;
        wanted--;
        if (!gossip_find(gossip, next, true) && !gossip_find(gossip, next, false))
            add_neighbour(
                gossip, control_connect(gossip->control, &gossip->control->peer_infos[next], PURPOSE_REPAIR, 0), next);
    }
}

static bool is_gone(const struct peer *peer)
{
    return peer->presence == PEER_DEAD || peer->presence == PEER_LEFT;
}

/* News of who takes part is remembered for good, and other news while there is room. */
static bool is_lasting(const struct news_head *news)
{
    return news->kind == NEWS_LEFT || news->kind == NEWS_CAUSE_OF_LEAVING || news->kind == NEWS_LOSS ||
           news->kind == NEWS_VOTE;
}

static void remember(struct gossip *gossip, const struct frame *frame)
{
    struct kept *kept = control_keep(gossip->control, frame, &gossip->history);
    if (!kept)
        return;
    if (!gossip->undelivered)
        gossip->undelivered = kept;
    if (!is_lasting(&frame->news))
        gossip->history_bytes += sizeof *kept + kept->size;
    for (struct kept *old = TAILQ_FIRST(&gossip->history), *next; old && gossip->history_bytes > HISTORY_BYTES;
         old = next) {
        next = TAILQ_NEXT(old, entry);
        if (old == gossip->undelivered && gossip->has_reader)
            break;
        if (old == gossip->undelivered)
            gossip->undelivered = next;
        if (is_lasting(&old->news))
            continue;
        gossip->history_bytes -= sizeof *old + old->size;
        TAILQ_REMOVE(&gossip->history, old, entry);
        free(old);
    }
}

const struct child_failure *gossip_find_child_failure(const struct gossip *gossip, uint64_t salt)
{
    const struct kept *kept;
    TAILQ_FOREACH(kept, &gossip->history, entry)
    if (kept->news.kind == NEWS_CHILD_FAILED && ((const struct child_failure *)kept->body)->salt == salt)
        return (const struct child_failure *)kept->body;
    return NULL;
}

/* Flooding every rank's reply to a question would cost n^2 log n. The way that the question came was open just now. */
static bool pass_reply(struct gossip *gossip, const struct frame *frame, int via)
{
    struct connection *connection = gossip_find(gossip, via, true) ?: gossip_find(gossip, via, false);
    if (connection)
        frame_send(connection, frame);
    return connection;
}

static void hear_reply(struct gossip *gossip, const struct frame *frame)
{
    if (frame->news.to == gossip->team->rank) {
        remember(gossip, frame);
        gossip->events->note(gossip->control);
    } else if (gossip->peers[frame->news.to].via_at) {
        pass_reply(gossip, frame, gossip->peers[frame->news.to].via);
    }
}

/* Many ranks see a death, or reach a shared limit, at once. One report is enough. */
static bool is_repeat(const struct gossip *gossip, const struct frame *frame)
{
    if (!frame->body)
        return false;
    if (frame->news.kind == NEWS_LOSS)
        return is_gone(&gossip->peers[((const struct loss *)frame->body)->rank]);
    return frame->news.kind == NEWS_CHILD_FAILED &&
           gossip_find_child_failure(gossip, ((const struct child_failure *)frame->body)->salt);
}

static void lose(struct gossip *gossip, struct loss loss, enum presence presence)
{
    gossip->peers[loss.rank].presence = presence;
    gossip->ncut_off += loss.standing == STANDING_SUSPECTED;
    agreement_lose(gossip->control->agreement, loss.rank, loss.standing);
    mend(gossip);
}

/* Each rank passes news on in the order it came, so one origin's news stays in order on every path. */
static void hear(struct gossip *gossip, const struct frame *frame, int from)
{
    const struct news_head *news = &frame->news;
    struct peer *origin = &gossip->peers[news->origin];
    bool own = news->origin == gossip->team->rank;
    if (news->sequence <= origin->sequence || (own && from != news->origin))
        return;
    origin->sequence = news->sequence;
    if (is_repeat(gossip, frame))
        return;
    if (news->kind == NEWS_NOTE && news->to == EVERYONE && !own) {
        origin->via = from;
        origin->via_at = now_ns();
    }
    remember(gossip, frame);
    struct connection *connection;
    LIST_FOREACH(connection, &gossip->graph, sibling)
    if (own || (connection->peer != from && connection->peer != news->origin && news->to != gossip->team->rank))
        frame_send(connection, frame);
    if (news->kind == NEWS_ROLL_CALL || news->kind == NEWS_PRESENT)
        gossip->events->allgather(gossip->control, frame);
    else if (news->kind == NEWS_LOSS && frame->body)
        lose(gossip, *(const struct loss *)frame->body, PEER_DEAD);
    else if (news->kind == NEWS_LEFT && !own)
        lose(gossip, (struct loss){news->origin, STANDING_ENDED}, PEER_LEFT);
    else if (news->kind == NEWS_VOTE && frame->body && !own)
        agreement_hear(gossip->control->agreement, news->origin, *(const struct vote *)frame->body);
    if (is_lasting(news))
        pthread_cond_broadcast(&gossip->control->changed);
    if (!own)
        gossip->events->note(gossip->control);
}

void gossip_spread(struct gossip *gossip, enum news_kind kind, int to, const void *body, size_t size)
{
    int rank = gossip->team->rank;
    if (!gossip->control->peer_infos || gossip->control->has_left)
        return;
    if (to != EVERYONE && gossip->peers[to].via_at && now_ns() - gossip->peers[to].via_at < REPLY_TIME &&
        pass_reply(gossip, &(struct frame){FRAME_NEWS, .news = {0, rank, to, kind}, .body = body, .size = size},
                   gossip->peers[to].via))
        return;
    struct news_head news = {kind == NEWS_LEFT ? LAST_SEQUENCE : gossip->peers[rank].sequence + 1, rank, to, kind};
    hear(gossip, &(struct frame){FRAME_NEWS, .news = news, .body = body, .size = size}, rank);
}

void gossip_report_loss(struct gossip *gossip, int rank, enum standing standing)
{
    struct loss loss = {rank, standing};
    if (gossip->control->peer_infos)
        gossip_spread(gossip, NEWS_LOSS, EVERYONE, &loss, sizeof loss);
    else if (!is_gone(&gossip->peers[rank]))
        lose(gossip, loss, PEER_DEAD);
}

void team_send_note(struct team *team, int peer, const void *note, size_t size)
{
    LOOP_GUARD();
    if (control_is_served(team->control) && size && size <= TEAM_NOTE_BYTES)
        gossip_spread(team->control->gossip, NEWS_NOTE, peer, note, size);
}

void team_send_hint(struct team *team, int peer, const void *note, size_t size)
{
    struct frame frame = {FRAME_NEWS, .news = {0, team->rank, peer, NEWS_NOTE}, .body = note, .size = size};
    LOOP_GUARD();
    if (control_is_served(team->control) && size && size <= TEAM_NOTE_BYTES &&
        !pass_reply(team->control->gossip, &frame, peer))
        gossip_spread(team->control->gossip, NEWS_NOTE, peer, note, size);
}

struct kept *gossip_next_note(struct gossip *gossip)
{
    int rank = gossip->team->rank;
    gossip->has_reader = true;
    for (struct kept *kept; (kept = gossip->undelivered);) {
        gossip->undelivered = TAILQ_NEXT(kept, entry);
        /* No other rank will need a reply. */
        if (kept->news.sequence == 0 && kept->news.kind == NEWS_NOTE) {
            gossip->history_bytes -= sizeof *kept + kept->size;
            TAILQ_REMOVE(&gossip->history, kept, entry);
            return kept;
        }
        struct frame frame = frame_of(kept);
        if (frame.news.origin != rank && (frame.news.to == rank || frame.news.to == EVERYONE) &&
            (frame.news.kind == NEWS_NOTE || frame.news.kind == NEWS_LEFT))
            return control_keep(gossip->control, &frame, NULL);
    }
    return NULL;
}

static void judge_absent(struct timer *timer)
{
    struct gossip *gossip = CONTAINER_OF(timer, struct gossip, judging);
    const struct team *team = gossip->team;
    for (int rank = 0; rank < team->nranks; rank++) {
        char who[RANK_TEXT_BYTES];
        struct peer *peer = &gossip->peers[rank];
        bool was_lost = peer->presence == PEER_LOST;
        /* Beyond a partition, a rank that is not there may have gone on with others. */
        if (peer->presence == PEER_MISSING && !team->failure)
            hear(gossip, &(struct frame){FRAME_NEWS, .news = {LAST_SEQUENCE, rank, EVERYONE, NEWS_LEFT}}, team->rank);
        else if (peer->presence == PEER_MISSING || was_lost)
            gossip_report_loss(gossip, rank, gossip->ncut_off ? STANDING_SUSPECTED : STANDING_ENDED);
        if (was_lost)
            control_fail_for(gossip->control, team_describe(team, rank, who), ENDED_CLOSED, "");
    }
}

/* Even in a team that has failed: its survivors have yet to agree on who is gone. */
static bool may_heal(const struct connection *connection)
{
    const struct gossip *gossip = connection->owner;
    return !is_gone(&gossip->peers[connection->peer]);
}

/* Whichever end finds a connection cut calls the other, to learn whether it is still there. One that has no table yet
 * leaves that to the caller. */
static void heal(struct gossip *gossip, const struct connection *cut)
{
    struct team_control *control = gossip->control;
    if (!control->peer_infos || gossip_find(gossip, cut->peer, true))
        return;
    struct connection *connection = control_connect(control, &control->peer_infos[cut->peer], cut->hello.purpose, 0);
    if (!connection)
        return;
    connection_replaces(connection, cut->peer_address, cut->silent_since);
    connection->heard = cut->heard || (cut->calling && !cut->replaces && cut->hello.purpose != PURPOSE_REPAIR);
    add_neighbour(gossip, connection, cut->peer);
    gossip->events->reconnected(control, connection);
}

static void on_opened(struct connection *connection)
{
    const struct gossip *gossip = connection->owner;
    control_report_repair(gossip->control, connection);
}

static void on_ended(struct connection *connection, enum ending ending, const char *why)
{
    struct gossip *gossip = connection->owner;
    if (connection->was_cut && may_heal(connection)) {
        heal(gossip, connection);
        return;
    }
    struct peer *peer = &gossip->peers[connection->peer];
    bool repair = connection->hello.purpose == PURPOSE_REPAIR;
    /* A rank that goes in the middle of a handshake has no way to say why. */
    bool unexplained = ending == ENDED_ABSENT || (ending == ENDED_CLOSED && !connection->heard &&
                                                  (repair || !gossip->control->peer_infos || !connection->calling));
    char who[RANK_TEXT_BYTES];
    bool ran_short = ending == ENDED_LOCALLY || ending == ENDED_STARVED;
    if (!is_gone(peer) && !unexplained) {
        /* The loss goes first, so that whoever sees the failure can ask for the rank. */
        if (!ran_short)
            gossip_report_loss(gossip, connection->peer, ending == ENDED_CLOSED ? STANDING_ENDED : STANDING_SUSPECTED);
        control_fail_for(gossip->control, team_describe(gossip->team, connection->peer, who), ending, why);
    } else if (peer->presence == PEER_PRESENT || (peer->presence == PEER_MISSING && !repair)) {
        peer->presence = repair ? PEER_MISSING : PEER_LOST;
        timer_schedule(&gossip->judging, now_ns() + GRACE_TIME);
    }
    if (!ran_short)
        mend(gossip);
    pthread_cond_broadcast(&gossip->control->changed);
}

static bool on_frame(struct connection *connection, uint32_t type, const void *bytes, size_t size)
{
    struct gossip *gossip = connection->owner;
    struct frame frame;
    if (!frame_parse(type, bytes, size, gossip->team->nranks, &frame))
        return false;
    switch (frame.type) {
    case FRAME_NEWS:
        if (frame.news.sequence)
            hear(gossip, &frame, connection->peer);
        else
            hear_reply(gossip, &frame);
        return true;
    case FRAME_FAILURE:
        control_take_failure(gossip->control, &frame);
        return true;
    case FRAME_ALLGATHER:
        gossip->events->allgather(gossip->control, &frame);
        return true;
    default:
        return false;
    }
}

static void on_drained(struct connection *connection)
{
    struct gossip *gossip = connection->owner;
    pthread_cond_broadcast(&gossip->control->changed);
}

static const struct connection_events events = {on_opened, on_frame, on_drained, on_ended, .may_heal = may_heal};

int team_find_gone(const struct team *team, const int *ranks, int count)
{
    int gone = -1;
    loop_lock();
    for (int i = 0; i < (ranks ? count : team->nranks) && gone < 0; i++) {
        int rank = ranks ? ranks[i] : i;
        if (is_gone(&team->control->gossip->peers[rank]))
            gone = rank;
    }
    loop_unlock();
    return gone;
}

int team_list_failed(const struct team *team, int *ranks)
{
    int count = 0;
    loop_lock();
    for (int rank = 0; rank < team->nranks; rank++) {
        enum presence presence = team->control->gossip->peers[rank].presence;
        if (presence != PEER_DEAD && (presence != PEER_LEFT || !team->failure))
            continue;
        if (ranks)
            ranks[count] = rank;
        count++;
    }
    loop_unlock();
    return count;
}

bool gossip_has_left(const struct gossip *gossip, int peer)
{
    return gossip->peers[peer].presence == PEER_LEFT;
}

void team_tell_cause_of_leaving(struct team *team)
{
    char *cause = team->recorder->cause_of_leaving;
    if (team->failure || *cause)
        return;
    append_recent_failure(cause);
    LOOP_GUARD();
    if (*cause && team->nhosts > 1 && control_is_served(team->control))
        gossip_spread(team->control->gossip, NEWS_CAUSE_OF_LEAVING, EVERYONE, cause, strlen(cause) + 1);
}

/* On one host, the recorder may show that a rank has left before any news does. */
const char *gossip_cause_of_leaving(const struct team *team, int peer)
{
    if (!team->recorders)
        return "";
    int local_rank = local_rank_of(team, peer);
    if (local_rank >= 0) {
        const struct recorder *recorder = recorder_at(team->recorders, team->nranks, local_rank);
        return recorder->state == RANK_LEFT ? recorder->cause_of_leaving : "";
    }
    const struct kept *kept;
    TAILQ_FOREACH(kept, &team->control->gossip->history, entry)
    if (kept->news.kind == NEWS_CAUSE_OF_LEAVING && kept->news.origin == peer)
        return (const char *)kept->body;
    return "";
}

const char *team_cause_of_leaving(const struct team *team, int peer)
{
    LOOP_GUARD();
    return gossip_cause_of_leaving(team, peer);
}

static void blame(struct timer *timer)
{
    const struct suspicion *suspicion = CONTAINER_OF(timer, struct suspicion, timer);
    const struct team *team = suspicion->gossip->team;
    char who[RANK_TEXT_BYTES], self[RANK_TEXT_BYTES];
    team_describe(team, suspicion->peer, who);
    if (gossip_has_left(suspicion->gossip, suspicion->peer))
        control_fail(team->control, ncclRemoteError, "%s has left communicator \"%s\", but %s still needs it%s", who,
                     team->name, team_describe(team, team->rank, self), gossip_cause_of_leaving(team, suspicion->peer));
    else
        control_fail_for(team->control, who, suspicion->ending, suspicion->why);
}

void gossip_suspect(struct suspicion *suspicion, enum ending ending, const char *why)
{
    bool awaits_news = peer_is_gone(ending) && !gossip_has_left(suspicion->gossip, suspicion->peer);
    suspicion->ending = ending;
    snprintf(suspicion->why, sizeof suspicion->why, "%s", why);
    suspicion->timer.run = blame;
    timer_schedule(&suspicion->timer, awaits_news ? now_ns() + GRACE_TIME : 0);
}

void gossip_send_all(struct gossip *gossip, const struct frame *frame)
{
    frame_send_all(&gossip->graph, frame);
}

struct gossip *gossip_create(struct team_control *control, const struct gossip_events *gossip_events)
{
    struct gossip *gossip = calloc(1, sizeof *gossip + control->team->nranks * sizeof *gossip->peers);
    if (gossip)
        *gossip = (struct gossip){control, control->team, gossip_events,
                                  .history = TAILQ_HEAD_INITIALIZER(gossip->history), .judging.run = judge_absent};
    return gossip;
}

void gossip_start(struct gossip *gossip)
{
    const struct team *team = gossip->team;
    for (int distance = 1; distance < team->nranks; distance *= 2) {
        int peer = (team->rank + distance) % team->nranks;
        add_neighbour(gossip, control_connect(gossip->control, &gossip->control->peer_infos[peer], PURPOSE_GRAPH, 0),
                      peer);
    }
}

enum reply_status gossip_admit(struct gossip *gossip, struct connection *connection)
{
    add_neighbour(gossip, connection, connection->hello.rank);
    return REPLY_WELCOME;
}

void gossip_leave(struct gossip *gossip)
{
    gossip_spread(gossip, NEWS_LEFT, EVERYONE, NULL, 0);
    connections_close(&gossip->graph);
    timer_cancel(&gossip->judging);
}

void gossip_free(struct gossip *gossip)
{
    if (gossip)
        kept_free_all(&gossip->history);
    free(gossip);
}
