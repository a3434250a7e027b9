/* Fills a rank's buffers before a checked call, and judges them after it. */
#pragma once

#include "collective.h"

/* Bytes after a result that must stay as they were. Buffers have room for them. */
enum { GUARD_BYTES = 256 };

/* Gives both buffers valid inputs throughout, for the timed calls. */
void check_fill_all(const struct rank *rank, size_t bytes);
/* Each `round` has other inputs, so a stale result is wrong. */
void check_prepare(const struct test *test, const struct rank *rank, size_t round);
size_t check_count_wrong(const struct test *test, const struct rank *rank, size_t round);
