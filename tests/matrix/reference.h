/* Inputs, and the results that they must give, worked out with none of the library's code. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A buffer repeats a table of this many elements. It is prime, so that no likely error in an offset goes unseen. */
enum { PERIOD = 1021, NTYPES = 12 };

enum operation { SUM, PROD, MAX, MIN, AVG, PREMULSUM, AND, OR, XOR, OPERATIONS, COPY = OPERATIONS };

/* How much a result's bits may depend on the way it was computed. */
enum inputs {
    INPUTS_EXACT,      /* every partial result fits the type */
    INPUTS_ROUND_ONCE, /* every partial result of a narrow type fits float32 */
    INPUTS_ORDERED,    /* any values, folded in rank order */
};

struct type {
    const char *name;
    size_t bytes;
    bool is_signed;
    int exponent_bits, fraction_bits; /* 0 for an integer */
    enum { SPECIALS_IEEE, SPECIALS_ONE_NAN, SPECIALS_FNUZ } specials;
};

struct tables {
    const struct type *type;
    char *inputs;      /* a table for each rank */
    char *result;      /* one table */
    char *biased;      /* for each rank, the result plus that rank's input */
    uint64_t *factors; /* each rank's premultiplier */
};

/* By ncclDataType_t. */
const struct type *type_at(int index, bool fnuz);
const char *operation_name(enum operation operation);
bool operation_applies(enum operation operation, const struct type *type);

struct tables tables_make(const struct type *type, enum operation operation, enum inputs inputs, int nranks,
                          uint64_t seed);
void tables_free(struct tables *tables);
/* For messages. */
double element_value(const struct type *type, uint64_t bits);
