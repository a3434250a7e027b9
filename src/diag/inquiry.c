#include "diag/inquiry.h"
#include <stdlib.h>
#include <string.h>

enum { LEAST_HISTORY = 8, HISTORY_OF_TEAM = 8 * RECORDER_ENTRIES, MOST_PEERS = 1024 };
enum { FINAL_HISTORY = 4, FINAL_PEERS = 64 };
/* The rounds of answers that no question called for. */
#define UNASKED 0
#define LEFT_FOR_GOOD UINT64_MAX

/* An answer is followed by a snapshot. The ranks have agreed on the protocol's version. */
struct note {
    enum { NOTE_QUESTION, NOTE_ANSWER, NOTE_WARNED } type;
    uint32_t history;
    uint64_t round;
};

_Static_assert(sizeof(struct note) + sizeof(struct snapshot) + RECORDER_ENTRIES * sizeof(struct recorder_entry) +
                       MOST_PEERS * sizeof(struct snapshot_counts) <=
                   TEAM_NOTE_BYTES,
               "a snapshot fits a note");

static bool is_local(const struct team *team, int rank)
{
    return team->members[rank].host == team->members[team->rank].host;
}

static int history_for(int nranks)
{
    return MAX(LEAST_HISTORY, MIN(RECORDER_ENTRIES, HISTORY_OF_TEAM / nranks));
}

static void send_snapshot(struct team *team, int peer, uint64_t round, int history, int most_peers)
{
    struct snapshot *snapshot = snapshot_take(team->recorder, team->nranks, history, most_peers, STOPPED_AFTER);
    struct note *note = snapshot ? malloc(sizeof *note + snapshot_bytes(snapshot)) : NULL;
    if (note) {
        *note = (struct note){.type = NOTE_ANSWER, .round = round};
        memcpy(note + 1, snapshot, snapshot_bytes(snapshot));
        team_send_hint(team, peer, note, sizeof *note + snapshot_bytes(snapshot));
    }
    free(note);
    free(snapshot);
}

static void keep_answer(struct team *team, int from, uint64_t round, struct snapshot *snapshot)
{
    struct watchdog *watchdog = team->watchdog;
    pthread_mutex_lock(&watchdog->lock);
    if (!watchdog->answers)
        watchdog->answers = calloc(team->nranks, sizeof *watchdog->answers);
    for (int side = 0; side < NEIGHBOURS && snapshot; side++)
        for (int m = 0; m < RECORDER_MILESTONES && from == neighbour_of(team, side); m++)
            if (snapshot->milestones[m].sequence > watchdog->neighbours[side][m].sequence)
                watchdog->neighbours[side][m] = snapshot->milestones[m];
    if (snapshot && watchdog->answers && round >= watchdog->answers[from].round) {
        free(watchdog->answers[from].snapshot);
        watchdog->answers[from] = (struct answer){snapshot, round};
    } else {
        free(snapshot);
    }
    pthread_mutex_unlock(&watchdog->lock);
}

static void on_note(struct team *team, int from, const void *bytes, size_t size)
{
    struct note note;
    if (size == 0)
        team->watchdog->departures++;
    if (size < sizeof note || is_local(team, from))
        return;
    memcpy(&note, bytes, sizeof note);
    if (note.type == NOTE_QUESTION) {
        team->recorders->host_inquired_at = now_ns();
        if (from < team->rank)
            team->watchdog->lower_rank_asked_at = now_ns();
        send_snapshot(team, from, note.round, (int)MIN(note.history, RECORDER_ENTRIES), MOST_PEERS);
    } else if (note.type == NOTE_ANSWER) {
        keep_answer(team, from, note.round,
                    snapshot_copy((const char *)bytes + sizeof note, size - sizeof note, team->nranks));
    } else if (note.type == NOTE_WARNED) {
        team->recorders->host_warned_at = now_ns();
    }
}

void inquiry_open(struct watchdog *watchdog)
{
    pthread_mutex_init(&watchdog->lock, NULL);
    team_on_note(watchdog->team, on_note);
}

void inquiry_send_final(struct team *team)
{
    if (team->nhosts > 1)
        send_snapshot(team, EVERYONE, LEFT_FOR_GOOD, FINAL_HISTORY, FINAL_PEERS);
}

void inquiry_close(struct watchdog *watchdog)
{
    team_on_note(watchdog->team, NULL);
    for (int rank = 0; watchdog->answers && rank < watchdog->team->nranks; rank++)
        free(watchdog->answers[rank].snapshot);
    free(watchdog->answers);
    pthread_mutex_destroy(&watchdog->lock);
}

uint64_t inquiry_ask(struct team *team, int peer)
{
    struct note note = {NOTE_QUESTION, peer == EVERYONE ? history_for(team->nranks) : RECORDER_ENTRIES};
    pthread_mutex_lock(&team->watchdog->lock);
    note.round = ++team->watchdog->rounds;
    pthread_mutex_unlock(&team->watchdog->lock);
    if (peer == EVERYONE ? team->nhosts > 1 : !is_local(team, peer))
        team_send_hint(team, peer, &note, sizeof note);
    return note.round;
}

bool inquiry_answered(struct team *team, int peer, uint64_t round)
{
    struct watchdog *watchdog = team->watchdog;
    bool answered = true;
    pthread_mutex_lock(&watchdog->lock);
    for (int rank = MAX(peer, 0); rank < (peer == EVERYONE ? team->nranks : peer + 1) && answered; rank++)
        answered = is_local(team, rank) || (watchdog->answers && watchdog->answers[rank].round >= round);
    pthread_mutex_unlock(&watchdog->lock);
    return answered;
}

bool inquiry_survey(struct team *team, uint64_t round, struct survey *survey)
{
    struct watchdog *watchdog = team->watchdog;
    *survey = (struct survey){team, calloc(team->nranks, sizeof(struct snapshot *))};
    if (!survey->of)
        return false;
    /* A rank that was stopped as this stall began must be named even if the timeout is short. */
    uint64_t stopped_after = MIN(STOPPED_AFTER, MAX(3 * WATCHDOG_TICK / 2, team->recorder->stalled_ns * 3 / 4));
    for (int local = 0; local < team->nlocal; local++) {
        const struct recorder *recorder = recorder_at(team->recorders, team->nranks, local);
        survey->of[team->local_ranks[local]] =
            recorder == team->recorder
                ? snapshot_take(recorder, team->nranks, RECORDER_ENTRIES, team->nranks, UINT64_MAX)
                : snapshot_take(recorder, team->nranks, history_for(team->nlocal), team->nranks, stopped_after);
    }
    pthread_mutex_lock(&watchdog->lock);
    for (int rank = 0; watchdog->answers && rank < team->nranks; rank++) {
        const struct answer *answer = &watchdog->answers[rank];
        if (answer->snapshot && answer->round >= round)
            survey->of[rank] = snapshot_copy(answer->snapshot, snapshot_bytes(answer->snapshot), team->nranks);
    }
    pthread_mutex_unlock(&watchdog->lock);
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

void inquiry_publish(struct watchdog *watchdog)
{
    struct team *team = watchdog->team;
    uint64_t collectives = team->recorder->collectives;
    if (collectives != watchdog->published && !is_local(team, neighbour_of(team, 1)))
        send_snapshot(team, neighbour_of(team, 1), UNASKED, 0, 0);
    watchdog->published = collectives;
}

void inquiry_milestones(struct team *team, int side, struct recorder_entry milestones[RECORDER_MILESTONES])
{
    int peer = neighbour_of(team, side);
    if (is_local(team, peer)) {
        recorder_read_milestones(recorder_at(team->recorders, team->nranks, team->members[peer].local_rank),
                                 milestones);
        return;
    }
    pthread_mutex_lock(&team->watchdog->lock);
    memcpy(milestones, team->watchdog->neighbours[side], sizeof team->watchdog->neighbours[side]);
    pthread_mutex_unlock(&team->watchdog->lock);
}

void inquiry_tell_warned(struct team *team)
{
    if (team->nhosts > 1)
        team_send_note(team, EVERYONE, &(struct note){.type = NOTE_WARNED}, sizeof(struct note));
}
