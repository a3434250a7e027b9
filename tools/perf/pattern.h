/* Inputs, and the results that any correct library must give for them.
 *
 * Buffers repeat a table whose length is prime, so filling and checking run at the speed of memory while a shift by any
 * size of chunk still shows. Floating-point inputs keep every partial result exact, so the order of a reduction and the
 * width of its accumulator do not matter. The one exception is an average that divides inexactly. */
#pragma once

#include "base/element.h"
#include <stdint.h>

enum { NO_REDUCTION = -1 };

/* Each table holds two periods, so that one can be read from any start. */
struct pattern {
    size_t element_bytes, period;
    size_t rank_shift;  /* where nothing is reduced, ranks read the same table from different starts */
    unsigned tolerance; /* in units of the last place */
    char *input, *result;
    char *poison;                           /* the result with every bit flipped */
    char *residual, *new_residual, *weight; /* for OP_RMS_NORM */
};

/* `op` is a reduce_op up to OP_AVG, one of the suite's own, or NO_REDUCTION. */
void pattern_create(struct pattern *pattern, enum element type, int op, int rank, int nranks);
void pattern_destroy(struct pattern *pattern);

/* A rank's factor in OP_MULSUM, as an element in the low bytes. */
uint64_t pattern_factor(enum element type, int rank);

/* How many of `count` elements differ from a table's, read from `start` on. */
size_t pattern_count_wrong(const struct pattern *pattern, const char *table, size_t start, const char *data,
                           size_t count);
