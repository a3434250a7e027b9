/* Random valid programs of groups, splits, transfers and collectives, and a sequential model of what they do.
 * Each step reads one bank of a rank's memory and writes the other, so that results feed the steps after them. */
#pragma once

#include "harness/harness.h"

enum { PROGRAM_RANKS = 8, SLOTS = 4, SLOT_WORDS = 1 << 16, LAYOUTS = 3, MESSAGES = 6 };

enum action_kind {
    DO_ALL_REDUCE,
    DO_REDUCE,
    DO_REDUCE_SCATTER,
    DO_ALL_GATHER,
    DO_BROADCAST,
    DO_GATHER,
    DO_SCATTER,
    DO_ALL_TO_ALL,
    DO_BARRIER,
    DO_TRANSFERS
};

/* All the communicators of a layout do it at once. A step's nth action writes slot n. */
struct action {
    enum action_kind kind;
    int layout;
    int source; /* a slot */
    size_t count;
    ncclRedOp_t op;
    unsigned root; /* like a message's ends, modulo the communicator's size */
    int nmessages;
    struct message {
        unsigned from, to;
        size_t count;
    } messages[MESSAGES];
};

/* How the ranks divide into communicators. Layout 0 is the whole job. */
struct division {
    int color[PROGRAM_RANKS]; /* NCCL_SPLIT_NOCOLOR for a rank with none */
    int index[PROGRAM_RANKS];
};

struct step {
    /* First, if `split` is not 0, that layout is replaced by a split of `parent`. */
    int split, parent;
    int color[PROGRAM_RANKS], key[PROGRAM_RANKS];

    bool grouped;
    bool checked;    /* the ranks wait for their streams, and compare their memory with the model's */
    int sleeper;     /* a rank that dawdles first, or -1 */
    double dawdling; /* seconds */
    int nactions;
    struct action actions[SLOTS];
};

typedef uint32_t memory_words[2][SLOTS][SLOT_WORDS];

struct model {
    int nranks, steps_done;
    uint64_t random;
    struct division layouts[LAYOUTS];
    memory_words *memory; /* by rank */
};

void model_open(struct model *model, int nranks, uint64_t seed);
void model_close(struct model *model);
struct step model_invent(struct model *model);
void model_apply(struct model *model, const struct step *step);
/* The size of a rank's communicator in a layout, or 0, and its members by index. */
int model_members(const struct model *model, int layout, int rank, int members[PROGRAM_RANKS]);
/* Where in its slot a rank's input starts: it differs by rank, so that their data stay different after a broadcast. */
static inline size_t input_offset(int rank)
{
    return (size_t)rank * 3;
}
static inline size_t message_offset(int message)
{
    return (size_t)message * (SLOT_WORDS / 8);
}

/* One rank's run of a program. */
struct player {
    struct rank *rank;
    struct model model;
    struct buffer buffer;
    _Atomic(ncclComm_t) comms[LAYOUTS];
    bool dawdles;
    bool cautious; /* it checks every step */
    bool deviates; /* in its next action that can: it then differs from the others in some argument */
    ncclComm_t deviated_on;
};

void player_open(struct player *player, struct rank *rank, uint64_t seed);
/* Runs the next step. Wrong data with no error fails the test. */
ncclResult_t player_step(struct player *player, bool last);
/* Destroys the communicators, or aborts them. */
void player_close(struct player *player, bool abort);
