/* How the survivors of a failure agree on who is gone. It does no I/O, so a test can run it under every schedule.
 *
 * This is the membership protocol of Totem (Amir, Moser, Melliar-Smith, Agarwal and Ciarfella, 1995), ended as flooding
 * consensus is (Cachin, Guerraoui and Rodrigues, 2011). A rank's view is the set of ranks that it knows to be gone,
 * which only grows, and the number of an attempt.
 *   1. It proposes its view to all, and again whenever that changes.
 *   2. Once every member of the view has proposed the same, it builds the view's communicator, and says so.
 *   3. Once every member has built it, or any rank that is not gone has decided, it decides, says so, and may leave.
 * A rank that has decided proposes nothing more. So no later view reaches step 2 while it counts as a member, and the
 * others still hold the communicator when its decision comes.
 *
 * Each rank's votes must arrive in order, and before the news that it has left. Every loss must reach every survivor.
 */
#pragma once

#include "base/util.h"

enum vote_stage { VOTE_NONE, VOTE_PROPOSED, VOTE_BUILT, VOTE_DECIDED, VOTE_WITHDRAWN, VOTE_STAGES };

struct vote {
    uint64_t gone; /* a hash of the set */
    uint32_t attempt, stage;
};

/* A suspected rank may be running yet, so it counts against a majority. The first news of a rank stands: one that was
 * cut off, and is later found absent, may have gone on with others. */
enum standing { STANDING_PRESENT, STANDING_SUSPECTED, STANDING_ENDED, STANDINGS };

/* It holds no pointer. */
struct agreement {
    int rank, nranks, npresent, nsuspected;
    struct vote view;
    struct vote held; /* the view whose communicator this rank has built and kept */
    bool building, decided;
    struct voter {
        struct vote vote; /* its latest */
        enum standing standing;
    } voters[];
};

enum agreement_step {
    AGREEMENT_WAIT,
    AGREEMENT_VOTE,  /* send this rank's vote to all */
    AGREEMENT_BUILD, /* drop any earlier communicator, build that of the ranks present, and say how that went */
    AGREEMENT_DONE,  /* the communicator that is held is everyone's */
    AGREEMENT_LEFT_OUT,
    AGREEMENT_NO_MAJORITY,
};

/* NULL if out of memory. The caller frees it. */
struct agreement *agreement_create(int rank, int nranks);
void agreement_hear(struct agreement *agreement, int from, struct vote vote);
void agreement_lose(struct agreement *agreement, int rank, enum standing standing);
enum agreement_step agreement_next(struct agreement *agreement);

void agreement_built(struct agreement *agreement);
/* Moves to a new attempt, unless the view has changed anyway. False if there have been more than losses explain. */
bool agreement_retry(struct agreement *agreement);
/* Gives up, unless the rank has decided or withdrawn already. True if there is a vote to send. */
bool agreement_withdraw(struct agreement *agreement);

/* Whether the view has changed since this rank last voted. */
bool agreement_has_moved(const struct agreement *agreement);
/* Whether a rank is present, and has not yet voted as far as this one. */
bool agreement_awaits(const struct agreement *agreement, int rank);
