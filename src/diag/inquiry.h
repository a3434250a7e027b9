/* Gathers the ranks' snapshots: from shared memory on this host, and by notes from the others. A rank whose recorder
 * has overflowed is asked by note too. */
#pragma once

#include "diag/verdict.h"

/* Sets the team's `inquiry`, and starts to answer the other hosts' questions. */
ncclResult_t inquiry_open(struct team *team);
/* Tells the other hosts how far this rank got. It comes before the news that the rank has left. */
void inquiry_send_final(struct team *team);
void inquiry_close(struct team *team);

/* Notes which of this host's watchdogs have run in the time since the last tick. */
void inquiry_tick(struct team *team, uint64_t elapsed);

/* Asks one rank for its whole recorder, or EVERYONE for a share that shrinks as the team grows. Gives the round. */
uint64_t inquiry_ask(struct team *team, int peer);
bool inquiry_answered(struct team *team, int peer, uint64_t round);
/* False if the deadline passes, or the team fails, first. */
bool inquiry_await(struct team *team, int peer, uint64_t round, uint64_t deadline);
/* This host's ranks, those that have left, and those that have answered that round or a later one.
 * False if out of memory. */
bool inquiry_survey(struct team *team, uint64_t round, struct survey *survey);
void survey_free(struct survey *survey);

/* Tells a rank this one's milestones, unless it can read them. */
void inquiry_send_milestones(struct team *team, int peer);
/* As they are, if the peer is on this host, or else as it last told them. */
void inquiry_milestones(struct team *team, int peer, struct recorder_entry milestones[RECORDER_MILESTONES]);

/* How many ranks are known to have left, and when a lower rank of another host last asked this one. */
unsigned inquiry_departures(const struct team *team);
uint64_t inquiry_lower_rank_asked_at(const struct team *team);
/* Whether a warning about the survey's late ranks would name one that none has since the host's `since`th. */
bool inquiry_is_news(const struct survey *survey, uint64_t since);
/* The same, but it counts the warning as given, on all hosts. */
bool inquiry_claim_warning(struct team *team, const struct survey *survey, uint64_t since);
