/* What checked kernels call. The compiler adds a call for each plain access. */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum scope { SCOPE_none, SCOPE_device, SCOPE_system, SCOPES };
enum operation { LOAD, STORE, FETCH_ADD, COMPARE_SWAP };
enum { ACQUIRES = 1, RELEASES = 2, INVALIDATES = 4 };

/* Gives the word's old value. */
uint64_t ordering_atomic(enum operation operation, void *word, size_t bytes, uint64_t value, uint64_t expected,
                         enum scope scope);
/* Moves 16 bytes that hold their own flag, and order nothing else. */
void ordering_line(enum operation operation, void *line, void *value);
void ordering_fence(int directions, enum scope scope, const char *file, int line);
