/* Sequences of radices, such as 4x4x6 for 96 ranks. */
#pragma once

#include <stdbool.h>

/* 17 phases of radix 2 reach the most ranks that a job may have. */
enum { MAX_PHASES = 17, RADICES_TEXT_BYTES = 7 * MAX_PHASES };

struct radices {
    int count;
    int at[MAX_PHASES];
};

static inline struct radices radices_one(int radix)
{
    return (struct radices){1, {radix}};
}

/* The product of the radices before a phase. */
static inline int radices_stride(const struct radices *radices, int phase)
{
    int stride = 1;
    for (int i = 0; i < phase; i++)
        stride *= radices->at[i];
    return stride;
}

/* Whether the radices multiply to exactly `size`. */
bool radices_fit(const struct radices *radices, int size);

/* These two fail if `size` has a prime factor above 7. The first takes radices from 2 to 9: the fewest phases, then the
 * fewest peers. The second takes the prime factors, ascending. */
bool radices_fewest(int size, struct radices *radices);
bool radices_prime(int size, struct radices *radices);

/* How many phases of one radix it takes to reach `size`. */
int phases_to_reach(int size, int radix);
int radix_power(int radix, int exponent);

const char *radices_text(const struct radices *radices, char text[RADICES_TEXT_BYTES]);
