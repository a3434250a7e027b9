/* What `tutti status` knows of the jobs that have a rank on this machine. */
#pragma once

#include "diag/census.h"
#include "stragglers.h"

struct seen_rank {
    struct rank_report report; /* its texts end with a zero, and are UTF-8 */
    struct snapshot *snapshot; /* NULL unless it has answered */
    struct seen_comm *comm;
    bool is_dead;

    /* status_judge sets these. */
    struct seen_rank *sibling; /* a ring of the process's ranks, unless it has two in one communicator */
    int global_rank;           /* as labelled, or in the job's largest communicator, or -1 */
    bool visited, is_suspect;
};

struct seen_comm {
    struct recorder_label label; /* of any of its ranks */
    struct seen_rank *ranks;     /* all of them */
    int nanswered;
    struct findings findings;
    struct seen_comm *world; /* the largest communicator of its job, which holds the job's verdict */

    enum job_state { JOB_RUNNING, JOB_SLOW, JOB_STALLED, JOB_FAILED } state;
    const struct seen_rank *culprit;
    char verdict[ERROR_TEXT_BYTES];
};

struct status {
    struct seen_comm **comms; /* after status_judge, the largest first */
    size_t ncomms;
};

#define FOR_COMMS(comm, status)                                   \
    for (struct seen_comm **at_##comm = (status)->comms, *(comm); \
         at_##comm && at_##comm < (status)->comms + (status)->ncomms && ((comm) = *at_##comm); at_##comm++)
#define FOR_RANKS(rank, comm) \
    for (struct seen_rank * (rank) = (comm)->ranks; (rank) < (comm)->ranks + (comm)->label.nranks; (rank)++)

/* status_model.c */
/* Takes in a report of `size` bytes from anywhere. NULL if it is not sound, or says nothing new. */
struct seen_rank *status_add(struct status *status, const void *report, size_t size);
void status_free(struct status *status);
const char *rank_state(const struct seen_rank *rank);
/* Whether `other`, of the same communicator, has yet to reach a call that `rank` is in. */
bool rank_waits_for(const struct seen_rank *rank, const struct seen_rank *other);

/* status_gather.c: `pids` are patterns under /proc. */
void status_gather(struct status *status, char *const *pids, size_t npids);

/* status_verdict.c: groups the communicators into jobs, and gives each job its verdict. */
void status_judge(struct status *status, uint64_t stalled_after);
extern const char *const job_state_names[];

/* status_text.c, status_export.c */
void status_print_verdicts(const struct status *status, FILE *out);
void status_print_ranks(const struct status *status, bool all, FILE *out);
void status_print_json(const struct status *status, FILE *out);
void status_print_prometheus(const struct status *status, FILE *out);
