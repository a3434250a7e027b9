/* Runs a plan on symbols for all ranks at once, from the generators that the library itself runs, or from the
 * programs that its kernels run. */
#pragma once

#include "kernels/program.h"
#include "plan/algorithms.h"

enum verdict {
    PLAN_IS_SOUND,
    /* A transfer has no counterpart in its round. When all do, the earliest unfinished round can always finish, so the
     * plan cannot deadlock even if links buffer nothing. */
    PLAN_UNMATCHED,
    PLAN_OUT_OF_BOUNDS, /* it touches memory that the rank lacks, or writes the input */
    PLAN_HAZARD,        /* a receive writes what another transfer of its round uses, or a move another of its step */
    PLAN_WRONG_CHUNK,   /* it reads a chunk that was never written, or takes one chunk for another */
    PLAN_WRONG_RESULT,  /* a contribution is missing or repeated, or an average is not divided exactly once */
    PLAN_BITS_DIFFER,   /* ranks reduce in different orders, or not in rank order as promised */
    PLAN_DEADLOCK,      /* of a program */
};

enum placing { OUT_OF_PLACE, IN_PLACE, ODD_RANKS_IN_PLACE };

struct check {
    const struct plan *plan;
    int root;
    enum placing placing;
    void (*tamper)(int rank, int k, struct round *round); /* to break a plan on purpose */

    /* For check_program. */
    bool packed, scaled, biased;
    int nsegments, fifo_slots;
    void (*tamper_step)(int rank, int number, struct program_step *step);

    /* Results. */
    int rank, k;        /* where it went wrong: in which round, or at which byte of a program */
    long most_sent;     /* chunks, by one rank */
    long between_hosts; /* chunks, in all */
};

enum verdict check_plan(struct check *check);
/* For one block of each rank, since blocks share nothing. */
enum verdict check_program(struct check *check);
enum { MOST_PROGRAM_RANKS = 128 };

/* Each chunk of each rank's input has a random 64-bit label. A sum of labels stands for a multiset of contributions, so
 * a wrong one passes with probability 2^-64. */
struct symbol {
    uint64_t labels;
    uint64_t shape; /* a hash of the order in which they were reduced */
    int chunk;
    bool defined, divided;
};

/* A user's buffers are indexed by the rank that a chunk belongs to, or by slice. */
struct symbol input_symbol(int rank, int index);
bool has_chunk(const struct check *check, int rank, enum buffer buffer, int index);
bool is_in_place(const struct check *check, int rank);
/* Judges one chunk of all ranks' outputs, of which rank r's is `step` bytes after rank r - 1's. */
enum verdict judge_outputs(struct check *check, int index, const struct symbol *of_rank_0, size_t step);

enum distribution { HOST_EACH, EVEN_HOSTS, UNEVEN_HOSTS, SCATTERED_HOSTS, ONE_LONE_RANK, ONE_HOST, DISTRIBUTIONS };

/* Writes hosts[rank]. */
void distribute_ranks(enum distribution distribution, int nranks, int *hosts);
