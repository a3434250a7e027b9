#include "diag/inquiry.h"
#include <stdlib.h>
#include <string.h>

enum { LEAST_HISTORY = 8, HISTORY_OF_TEAM = 8 * JOURNAL_ENTRIES, MOST_TALLIES = 1024 };
enum { FAREWELL_HISTORY = 4, FAREWELL_TALLIES = 64 };
/* The rounds of answers that no question called for. */
#define UNASKED 0
#define LEFT_FOR_GOOD UINT64_MAX

/* An answer is followed by a snapshot. The ranks have agreed on the protocol's version. */
struct note {
    enum { NOTE_QUESTION, NOTE_ANSWER, NOTE_WARNED } type;
    uint32_t history;
    uint64_t round;
};

_Static_assert(sizeof(struct note) + sizeof(struct snapshot) + JOURNAL_ENTRIES * sizeof(struct journal_entry) +
                       MOST_TALLIES * sizeof(struct snapshot_tally) <=
                   TEAM_NOTE_BYTES,
               "a snapshot fits a note");

static bool is_local(const struct team *team, int rank)
{
    return team->members[rank].host == team->members[team->rank].host;
}

static int history_for(int nranks)
{
    return MAX(LEAST_HISTORY, MIN(JOURNAL_ENTRIES, HISTORY_OF_TEAM / nranks));
}

static void send_snapshot(struct team *team, int peer, uint64_t round, int history, int most_tallies)
{
    struct snapshot *snapshot = snapshot_take(team->journal, team->nranks, history, most_tallies, STOPPED_AFTER);
    struct note *note = snapshot ? malloc(sizeof *note + snapshot_bytes(snapshot)) : NULL;
    if (note) {
        *note = (struct note){.type = NOTE_ANSWER, .round = round};
        memcpy(note + 1, snapshot, snapshot_bytes(snapshot));
        team_send_note(team, peer, note, sizeof *note + snapshot_bytes(snapshot));
    }
    free(note);
    free(snapshot);
}

static void keep_answer(struct team *team, int from, uint64_t round, struct snapshot *snapshot)
{
    struct team_watch *watch = team->watch;
    pthread_mutex_lock(&watch->lock);
    if (!watch->answers)
        watch->answers = calloc(team->nranks, sizeof *watch->answers);
    for (int side = 0; side < NEIGHBOURS && snapshot; side++)
        for (int m = 0; m < JOURNAL_MILESTONES && from == neighbour_of(team, side); m++)
            if (snapshot->milestones[m].sequence > watch->neighbours[side][m].sequence)
                watch->neighbours[side][m] = snapshot->milestones[m];
    if (snapshot && watch->answers && round >= watch->answers[from].round) {
        free(watch->answers[from].snapshot);
        watch->answers[from] = (struct answer){snapshot, round};
    } else {
        free(snapshot);
    }
    pthread_mutex_unlock(&watch->lock);
}

static void on_note(struct team *team, int from, const void *bytes, size_t size)
{
    struct note note;
    if (size == 0)
        team->watch->departures++;
    if (size < sizeof note || is_local(team, from))
        return;
    memcpy(&note, bytes, sizeof note);
    if (note.type == NOTE_QUESTION) {
        team->journals->host_inquired_at = now_ns();
        if (from < team->rank)
            team->watch->lower_rank_asked_at = now_ns();
        send_snapshot(team, from, note.round, (int)MIN(note.history, JOURNAL_ENTRIES), MOST_TALLIES);
    } else if (note.type == NOTE_ANSWER) {
        keep_answer(team, from, note.round,
                    snapshot_copy((const char *)bytes + sizeof note, size - sizeof note, team->nranks));
    } else if (note.type == NOTE_WARNED) {
        team->journals->host_warned_at = now_ns();
    }
}

void inquiry_open(struct team_watch *watch)
{
    pthread_mutex_init(&watch->lock, NULL);
    team_on_note(watch->team, on_note);
}

void inquiry_farewell(struct team *team)
{
    if (team->nhosts > 1)
        send_snapshot(team, EVERYONE, LEFT_FOR_GOOD, FAREWELL_HISTORY, FAREWELL_TALLIES);
}

void inquiry_close(struct team_watch *watch)
{
    team_on_note(watch->team, NULL);
    for (int rank = 0; watch->answers && rank < watch->team->nranks; rank++)
        free(watch->answers[rank].snapshot);
    free(watch->answers);
    pthread_mutex_destroy(&watch->lock);
}

uint64_t inquiry_ask(struct team *team, int peer)
{
    struct note note = {NOTE_QUESTION, peer == EVERYONE ? history_for(team->nranks) : JOURNAL_ENTRIES};
    pthread_mutex_lock(&team->watch->lock);
    note.round = ++team->watch->rounds;
    pthread_mutex_unlock(&team->watch->lock);
    if (peer == EVERYONE ? team->nhosts > 1 : !is_local(team, peer))
        team_send_note(team, peer, &note, sizeof note);
    return note.round;
}

bool inquiry_answered(struct team *team, int peer, uint64_t round)
{
    struct team_watch *watch = team->watch;
    bool answered = true;
    pthread_mutex_lock(&watch->lock);
    for (int rank = MAX(peer, 0); rank < (peer == EVERYONE ? team->nranks : peer + 1) && answered; rank++)
        answered = is_local(team, rank) || (watch->answers && watch->answers[rank].round >= round);
    pthread_mutex_unlock(&watch->lock);
    return answered;
}

bool inquiry_survey(struct team *team, uint64_t round, struct survey *survey)
{
    struct team_watch *watch = team->watch;
    *survey = (struct survey){team, calloc(team->nranks, sizeof(struct snapshot *))};
    if (!survey->of)
        return false;
    /* A rank that was stopped as this stall began must be named even if the timeout is short. */
    uint64_t stopped_after = MIN(STOPPED_AFTER, MAX(3 * WATCH_TICK / 2, team->journal->stalled_ns * 3 / 4));
    for (int local = 0; local < team->nlocal; local++) {
        const struct journal *journal = journal_at(team->journals, team->nranks, local);
        survey->of[team->local_ranks[local]] =
            journal == team->journal
                ? snapshot_take(journal, team->nranks, JOURNAL_ENTRIES, team->nranks, UINT64_MAX)
                : snapshot_take(journal, team->nranks, history_for(team->nlocal), team->nranks, stopped_after);
    }
    pthread_mutex_lock(&watch->lock);
    for (int rank = 0; watch->answers && rank < team->nranks; rank++) {
        const struct answer *answer = &watch->answers[rank];
        if (answer->snapshot && answer->round >= round)
            survey->of[rank] = snapshot_copy(answer->snapshot, snapshot_bytes(answer->snapshot), team->nranks);
    }
    pthread_mutex_unlock(&watch->lock);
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

void inquiry_publish(struct team_watch *watch)
{
    struct team *team = watch->team;
    uint64_t collectives = team->journal->collectives;
    if (collectives != watch->published && !is_local(team, neighbour_of(team, 1)))
        send_snapshot(team, neighbour_of(team, 1), UNASKED, 0, 0);
    watch->published = collectives;
}

void inquiry_milestones(struct team *team, int side, struct journal_entry milestones[JOURNAL_MILESTONES])
{
    int peer = neighbour_of(team, side);
    if (is_local(team, peer)) {
        journal_read_milestones(journal_at(team->journals, team->nranks, team->members[peer].local_rank), milestones);
        return;
    }
    pthread_mutex_lock(&team->watch->lock);
    memcpy(milestones, team->watch->neighbours[side], sizeof team->watch->neighbours[side]);
    pthread_mutex_unlock(&team->watch->lock);
}

void inquiry_tell_warned(struct team *team)
{
    if (team->nhosts > 1)
        team_send_note(team, EVERYONE, &(struct note){.type = NOTE_WARNED}, sizeof(struct note));
}
