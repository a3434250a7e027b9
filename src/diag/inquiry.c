#include "diag/inquiry.h"
#include "diag/census.h"

enum { LEAST_HISTORY = 8, HISTORY_OF_TEAM = 8 * RECORDER_ENTRIES, MOST_PEERS = 1024 };
enum { FINAL_HISTORY = 4, FINAL_PEERS = 64, MOST_NAMED = 1024 };
/* The rounds of answers that no question called for. */
#define UNASKED 0
#define LEFT_FOR_GOOD UINT64_MAX

/* An answer is followed by a snapshot, and a warning by the ranks that it blames. The ranks have agreed on the
 * protocol's version. */
struct note {
    enum { NOTE_QUESTION, NOTE_ANSWER, NOTE_WARNED } type;
    uint32_t history;
    uint64_t round;
};

_Static_assert(sizeof(struct note) + sizeof(struct snapshot) + RECORDER_ENTRIES * sizeof(struct recorder_entry) +
                       MOST_PEERS * sizeof(struct snapshot_counts) <=
                   TEAM_NOTE_BYTES,
               "a snapshot fits a note");

struct inquiry {
    _Atomic uint64_t rounds, lower_rank_asked_at;
    _Atomic unsigned departures;
    struct backlog backlog;
    pthread_mutex_t lock;
    struct pulse {
        uint64_t heartbeat, silence; /* by this rank's clock */
    } *pulses;                       /* by local rank; in the same allocation */
    struct kept_snapshot {
        struct snapshot *snapshot;
        uint64_t round;
    } answers[]; /* by rank */
};

static bool is_local(const struct team *team, int rank)
{
    return team->members[rank].host == team->members[team->rank].host;
}

static const struct recorder *recorder_of(const struct team *team, int rank)
{
    return recorder_at(team->recorders, team->nranks, team->members[rank].local_rank);
}

static bool must_be_asked(const struct team *team, int rank)
{
    return rank != team->rank && (!is_local(team, rank) || recorder_has_overflowed(recorder_of(team, rank)));
}

/* EVERYONE stands for a warning that names nobody. */
static _Atomic uint64_t *named_in(const struct team *team, int rank)
{
    return rank == EVERYONE ? &team->recorders->nobody_named_in : &team->recorders->counts[rank].named_in;
}

static void hear_warning(const struct team *team, const char *ranks, size_t size)
{
    uint64_t warning = ++team->recorders->host_warnings;
    for (int32_t rank; size >= sizeof rank; size -= sizeof rank) {
        memcpy(&rank, ranks + size - sizeof rank, sizeof rank);
        if (rank >= EVERYONE && rank < team->nranks)
            *named_in(team, rank) = warning;
    }
}

static int history_for(int nranks)
{
    return MAX(LEAST_HISTORY, MIN(RECORDER_ENTRIES, HISTORY_OF_TEAM / nranks));
}

static void send_snapshot(struct team *team, int peer, uint64_t round, int history, int most_peers)
{
    struct snapshot *snapshot = snapshot_take_for(team->recorder, team->nranks,
                                                  (struct snapshot_request){history, most_peers, .reading = READ_OWN});
    struct note *note = snapshot ? malloc(sizeof *note + snapshot_bytes(snapshot)) : NULL;
    if (note) {
        *note = (struct note){.type = NOTE_ANSWER, .round = round};
        memcpy(note + 1, snapshot, snapshot_bytes(snapshot));
        team_send_hint(team, peer, note, sizeof *note + snapshot_bytes(snapshot));
    }
    free(note);
    free(snapshot);
}

/* Keeps the answer of the later round, with the newer of each milestone: an unasked answer is there only for those. */
static void keep_answer(struct inquiry *inquiry, int from, struct kept_snapshot answer)
{
    pthread_mutex_lock(&inquiry->lock);
    struct kept_snapshot *kept = &inquiry->answers[from];
    struct snapshot *other = answer.snapshot;
    if (answer.snapshot && answer.round >= kept->round) {
        other = kept->snapshot;
        *kept = answer;
    }
    for (int m = 0; other && m < RECORDER_MILESTONES; m++)
        if (other->milestones[m].sequence > kept->snapshot->milestones[m].sequence)
            kept->snapshot->milestones[m] = other->milestones[m];
    pthread_mutex_unlock(&inquiry->lock);
    free(other);
}

static void on_note(struct team *team, int from, const void *bytes, size_t size)
{
    struct note note;
    if (census_hear(team, from, bytes, size))
        return;
    if (size == 0)
        team->inquiry->departures++;
    if (size < sizeof note)
        return;
    memcpy(&note, bytes, sizeof note);
    if (note.type == NOTE_QUESTION && is_local(team, from)) {
        if (recorder_has_overflowed(team->recorder))
            send_snapshot(team, from, note.round, 0, MOST_PEERS);
    } else if (note.type == NOTE_QUESTION) {
        team->recorders->host_inquiries++;
        if (from < team->rank)
            team->inquiry->lower_rank_asked_at = now_ns();
        send_snapshot(team, from, note.round, (int)MIN(note.history, RECORDER_ENTRIES), MOST_PEERS);
    } else if (note.type == NOTE_ANSWER) {
        struct snapshot *snapshot = snapshot_copy((const char *)bytes + sizeof note, size - sizeof note, team->nranks);
        keep_answer(team->inquiry, from, (struct kept_snapshot){snapshot, note.round});
    } else if (note.type == NOTE_WARNED && !is_local(team, from)) {
        hear_warning(team, (const char *)bytes + sizeof note, size - sizeof note);
    }
}

ncclResult_t inquiry_open(struct team *team)
{
    team->inquiry = TRY_ALLOC(calloc(1, sizeof *team->inquiry + team->nranks * sizeof(struct kept_snapshot) +
                                            team->nlocal * sizeof(struct pulse)),
                              "room for the snapshots of %d ranks", team->nranks);
    pthread_mutex_init(&team->inquiry->lock, NULL);
    pthread_mutex_init(&team->inquiry->backlog.lock, NULL);
    team->inquiry->pulses = (struct pulse *)(team->inquiry->answers + team->nranks);
    team->recorder->backlog = &team->inquiry->backlog;
    team_on_note(team, on_note);
    return ncclSuccess;
}

void inquiry_send_final(struct team *team)
{
    if (team->nhosts > 1 || recorder_has_overflowed(team->recorder))
        send_snapshot(team, EVERYONE, LEFT_FOR_GOOD, FINAL_HISTORY, FINAL_PEERS);
}

void inquiry_close(struct team *team)
{
    team_on_note(team, NULL);
    for (int rank = 0; rank < team->nranks; rank++)
        free(team->inquiry->answers[rank].snapshot);
    pthread_mutex_destroy(&team->inquiry->lock);
    pthread_mutex_destroy(&team->inquiry->backlog.lock);
    team->recorder->backlog = NULL;
    free(team->inquiry->backlog.entries);
    free(team->inquiry);
    team->inquiry = NULL;
}

void inquiry_tick(struct team *team, uint64_t elapsed)
{
    LOCK_GUARD(&team->inquiry->lock);
    for (int local = 0; local < team->nlocal; local++) {
        struct pulse *pulse = &team->inquiry->pulses[local];
        uint64_t heartbeat = recorder_at(team->recorders, team->nranks, local)->heartbeat;
        *pulse = (struct pulse){heartbeat, heartbeat == pulse->heartbeat ? pulse->silence + elapsed : 0};
    }
}

uint64_t inquiry_ask(struct team *team, int peer)
{
    struct note note = {NOTE_QUESTION, peer == EVERYONE ? history_for(team->nranks) : RECORDER_ENTRIES};
    note.round = ++team->inquiry->rounds;
    if (!inquiry_answered(team, peer, note.round))
        team_send_hint(team, peer, &note, sizeof note);
    return note.round;
}

bool inquiry_answered(struct team *team, int peer, uint64_t round)
{
    bool answered = true;
    LOCK_GUARD(&team->inquiry->lock);
    for (int rank = MAX(peer, 0); rank < (peer == EVERYONE ? team->nranks : peer + 1) && answered; rank++)
        answered = !must_be_asked(team, rank) || team->inquiry->answers[rank].round >= round;
    return answered;
}

bool inquiry_await(struct team *team, int peer, uint64_t round, uint64_t deadline)
{
    for (; !inquiry_answered(team, peer, round); usleep(1000))
        if (team->failure || now_ns() >= deadline)
            return false;
    return true;
}

bool inquiry_survey(struct team *team, uint64_t round, struct survey *survey)
{
    *survey = (struct survey){team, calloc(team->nranks, sizeof(struct snapshot *) + sizeof(bool))};
    if (!survey->of)
        return false;
    survey->late = (bool *)(survey->of + team->nranks);
    /* A rank that was stopped as this stall began must be named even if the timeout is short. */
    uint64_t stopped_after = MIN(STALL_TIME, MAX(3 * WATCHDOG_TICK / 2, team->recorder->stalled_ns * 3 / 4));
    LOCK_GUARD(&team->inquiry->lock);
    for (int rank = 0; rank < team->nranks; rank++) {
        const struct kept_snapshot *answer = &team->inquiry->answers[rank];
        if (rank == team->rank) {
            struct snapshot_request own = {RECORDER_ENTRIES, team->nranks, .reading = READ_OWN_WHOLE_GROUP};
            survey->of[rank] = snapshot_take_for(team->recorder, team->nranks, own);
        } else if (must_be_asked(team, rank) && answer->snapshot && answer->round >= round) {
            survey->of[rank] = snapshot_copy(answer->snapshot, snapshot_bytes(answer->snapshot), team->nranks);
        } else if (is_local(team, rank)) {
            const struct pulse *pulse = &team->inquiry->pulses[team->members[rank].local_rank];
            uint64_t silence = recorder_of(team, rank)->heartbeat == pulse->heartbeat ? pulse->silence : 0;
            struct snapshot_request request = {history_for(team->nlocal), team->nranks, silence, stopped_after};
            survey->of[rank] = snapshot_take_for(recorder_of(team, rank), team->nranks, request);
        }
    }
    if (survey->of[team->rank])
        return true;
    survey_free(survey);
    return false;
}

void survey_free(struct survey *survey)
{
    for (int rank = 0; rank < survey->team->nranks; rank++)
        free(survey->of[rank]);
    free(survey->of);
}

void inquiry_send_milestones(struct team *team, int peer)
{
    if (!is_local(team, peer))
        send_snapshot(team, peer, UNASKED, 0, 0);
}

void inquiry_milestones(struct team *team, int peer, struct recorder_entry milestones[RECORDER_MILESTONES])
{
    if (is_local(team, peer)) {
        recorder_read_milestones(recorder_of(team, peer), milestones);
        return;
    }
    static const struct snapshot none;
    LOCK_GUARD(&team->inquiry->lock);
    memcpy(milestones, (team->inquiry->answers[peer].snapshot ?: &none)->milestones, sizeof none.milestones);
}

unsigned inquiry_departures(const struct team *team)
{
    return team->inquiry->departures;
}

uint64_t inquiry_lower_rank_asked_at(const struct team *team)
{
    return team->inquiry->lower_rank_asked_at;
}

static int list_late(const struct survey *survey, int32_t ranks[MOST_NAMED])
{
    int count = 0;
    for (int rank = 0; rank < survey->team->nranks && count < MOST_NAMED; rank++)
        if (survey->late[rank])
            ranks[count++] = rank;
    if (!count)
        ranks[count++] = EVERYONE;
    return count;
}

bool inquiry_is_news(const struct survey *survey, uint64_t since)
{
    int32_t ranks[MOST_NAMED];
    bool is_news = false;
    for (int i = list_late(survey, ranks); i-- > 0;)
        is_news |= *named_in(survey->team, ranks[i]) <= since;
    return is_news;
}

bool inquiry_claim_warning(struct team *team, const struct survey *survey, uint64_t since)
{
    struct {
        struct note note;
        int32_t ranks[MOST_NAMED];
    } message = {{NOTE_WARNED}};
    int count = list_late(survey, message.ranks);
    uint64_t warning = ++team->recorders->host_warnings;
    bool is_news = false;
    for (int i = 0; i < count; i++)
        is_news |= atomic_exchange(named_in(team, message.ranks[i]), warning) <= since;
    if (is_news && team->nhosts > 1)
        team_send_note(team, EVERYONE, &message, sizeof message.note + count * sizeof *message.ranks);
    return is_news;
}
