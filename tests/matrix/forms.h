/* The forms of call that the matrix tries: where each one's data lies, what it must become, and how it is issued. */
#pragma once

#include "harness/harness.h"
#include "matrix/reference.h"

enum form {
    ALL_REDUCE,
    ALL_REDUCE_BIAS,
    REDUCE,
    REDUCE_SCATTER,
    REDUCE_SCATTER_V,
    ALL_GATHER, /* the first that only copies */
    ALL_GATHER_V,
    BROADCAST,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    GATHER,
    SCATTER,
    RING,  /* a group sends to the rank `root` places on, and receives likewise */
    PAIRS, /* a group sends two uneven messages to every rank, itself included */
    CHAIN, /* ungrouped: even ranks send to the next odd one, which answers */
    FORMS
};

struct trial {
    int number;
    enum form form;
    int type;
    enum operation operation;
    size_t count;
    int root;
    bool in_place, unaligned;
    bool omit_unused; /* pass NULL for a buffer that only the root needs */
    bool grouped;     /* with the next trial */
    uint64_t salt;    /* decides uneven counts and misalignments, and where in the tables the data starts */
};

/* A run of elements in a trial's region that repeats a table. */
struct span {
    size_t offset, count; /* in elements */
    const char *table;
    size_t phase;
};

/* One rank's memory for a trial. All that no span covers is poison, before the call and after. */
struct region {
    size_t elements;
    size_t send, recv, bias, factor; /* offsets */
    int ninputs, nspans;             /* the spans after the inputs are outputs, and override them */
    struct span spans[HARNESS_MAX_RANKS + 4];
};

const char *form_name(enum form form);
bool form_reduces(enum form form);
/* Whether a buffer holds a block for each rank. */
bool form_has_blocks(enum form form);
bool form_works_in_place(enum form form);

/* A size that holds the trial's region on any rank, and keeps the next one aligned. */
size_t trial_bytes(const struct trial *trial, int nranks);
/* `shift` moves all the data along the tables, so that a graph's replays differ. */
void trial_lay_out(const struct trial *trial, const struct tables *tables, int rank, int nranks, size_t shift,
                   struct region *region);
void trial_issue(const struct trial *trial, const struct tables *tables, const struct rank *rank,
                 const struct region *region, char *memory);
void trial_describe(const struct trial *trial, char *text, size_t size);
