/* Tries every form of call, type and operator at many sizes, against the reference. */
#pragma once

#include "matrix/forms.h"

enum sweep {
    SWEEP_SMOKE, /* each form at one size an octave, with types and operators at random */
    SWEEP_QUICK, /* each form at every size, and each form, type and operator once */
    SWEEP_FULL,  /* each form at every size in and out of place, and each form, type and operator at each octave */
    SWEEP_ALL,   /* the whole product */
    SWEEP_HUGE,  /* a count above 2^31 */
};

enum memory { MEMORY_AS_ALLOCATED, MEMORY_REGISTERED, MEMORY_IN_WINDOW };

enum path { PATH_SPIN, PATH_TIME_SLICED, PATH_PROXY };

struct matrix {
    enum sweep sweep;
    size_t min_bytes, max_bytes;       /* of a rank's largest buffer */
    unsigned forms, types, operations; /* a bit for each */
    int first_trial, last_trial;
    uint64_t seed;
    enum inputs inputs;
    enum buffer_kind buffers;
    enum memory memory;
    bool graph, verbose;
    bool checks_path;
    enum path paths[AS_GROUP + 1]; /* by layout */
    const char *logged;            /* in each GPU rank's line about its path */

    struct trial *trials;
    int ntrials;
};

/* Fills in `trials`, which the caller frees. */
void matrix_list_trials(struct matrix *matrix, int nranks);
/* A job's body, whose context is the matrix. */
void matrix_run(struct rank *ranks, int nranks);
/* Like job_run, and also fails unless every GPU rank took the matrix's path. */
int matrix_run_on_path(struct job *job);
