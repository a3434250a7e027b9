/* Gathers the ranks' snapshots: from shared memory on this host, and by notes from the others. */
#pragma once

#include "diag/verdict.h"

#define WATCHDOG_TICK (200 * MILLISECOND)
/* How long to wait for answers. */
#define INQUIRY_PATIENCE (800 * MILLISECOND)

/* A rank's neighbours are the one before it and the one after it, in a ring. */
enum { NEIGHBOURS = 2 };

static inline int neighbour_of(const struct team *team, int side)
{
    return (team->rank + (side ? 1 : team->nranks - 1)) % team->nranks;
}

struct watchdog {
    struct team *team;

    /* What notes have told. */
    pthread_mutex_t lock;
    struct answer {
        struct snapshot *snapshot;
        uint64_t round; /* UINT64_MAX once its rank has left */
    } *answers;         /* by rank; allocated with the first */
    uint64_t rounds;
    struct recorder_entry neighbours[NEIGHBOURS][RECORDER_MILESTONES];
    _Atomic bool audit_failed;
    _Atomic unsigned departures;
    _Atomic uint64_t lower_rank_asked_at;

    /* The watchdog thread's. */
    struct watchdog *next;
    pid_t pid;
    uint64_t ticked_at;
    uint64_t published; /* collectives, when the next rank was last told the milestones */
    struct stall {
        uint64_t began;  /* 0 while nothing is pending */
        uint64_t looked; /* how long it had lasted at the last inquiry */
        int turns_missed;
        unsigned departures;
        uint64_t round, asked_at; /* of the inquiry under way, or 0 */
    } stall;
};

void inquiry_open(struct watchdog *watchdog);
/* Tells the other hosts how far this rank got. It comes before the news that the rank has left. */
void inquiry_send_final(struct team *team);
void inquiry_close(struct watchdog *watchdog);

/* Asks one rank for its whole recorder, or EVERYONE for a share that shrinks as the team grows. Gives the round. */
uint64_t inquiry_ask(struct team *team, int peer);
bool inquiry_answered(struct team *team, int peer, uint64_t round);
/* This host's ranks, those that have left, and those that have answered that round or a later one.
 * False if out of memory. */
bool inquiry_survey(struct team *team, uint64_t round, struct survey *survey);
void survey_free(struct survey *survey);

/* Tells the next rank this one's milestones, if they have changed and it cannot read them. */
void inquiry_publish(struct watchdog *watchdog);
/* As they are, if the neighbour is on this host, or else as it last told them. */
void inquiry_milestones(struct team *team, int side, struct recorder_entry milestones[RECORDER_MILESTONES]);

/* Keeps the other hosts from repeating a warning. */
void inquiry_tell_warned(struct team *team);
