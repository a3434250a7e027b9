/* Runs the agreement on a team's survivors over its gossip, which outlasts a failure. Any thread may call these. */
#pragma once

#include "bootstrap/agreement.h"
#include "bootstrap/control.h"

/* One rank's run of the agreement. The caller zeroes it, and gives `ranks` room for the whole team. */
struct membership {
    struct deadline deadline;
    /* The communicator to build, or that was built last. */
    int *ranks, nranks;
    uint64_t salt;
};

/* Votes, and waits a moment at most. Gives AGREEMENT_WAIT, AGREEMENT_BUILD or AGREEMENT_DONE, or else an error. */
ncclResult_t membership_advance(struct team *team, struct membership *membership, enum agreement_step *step);
/* Whether the communicator that is being built is no longer wanted. */
bool membership_has_moved(const struct team *team);
/* One of the ranks, or of all if NULL, that is in a recovery which this rank has not joined. -1 if there is none. */
int membership_find_recovering(const struct team *team, const int *ranks, int nranks);
/* Says how building went. False if it failed, and is not worth another attempt. */
bool membership_report(struct team *team, bool built);
/* Keeps the others from waiting for this rank, and from counting it as ended once it leaves. */
void membership_withdraw(struct team *team);
